"""Attention over runs, against a dense mask in float64."""

import gc
import itertools
import types
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from rlcore._attention import Runs, Segment, _varlen, attend
from rlcore.batching import Alignment, MicrobatchLayout, Work, read_batch
from tests import trees
from tests.unit.dense_attention import dense
from tests.watch import Watch


def layout_of(batch, cp=1, rank=0, device="cpu", work=Work.shared):
    rows, group = read_batch(batch), types.SimpleNamespace(size=lambda: cp, rank=lambda: rank)
    options = {"packed": True, "alignment": Alignment.of(cp, 1), "cp_group": group, "device": torch.device(device)}
    return MicrobatchLayout(rows, work(rows), np.arange(len(rows)), **options)


def visible(layout):
    """[places, places], from the rows' paths alone. Padding sees itself here, and is not compared."""
    mask = torch.eye(len(layout._placement.column), dtype=torch.bool)
    for path in map(torch.from_numpy, layout._placement.paths):
        mask[path[:, None], path] |= torch.ones(len(path), len(path), dtype=torch.bool).tril()
    return mask


def inputs(places, value_size=8, dtype=torch.float64, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    shapes = [(places, 1, 4, 8), (places, 1, 2, 8), (places, 1, 2, value_size)]
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def compare_with_dense(batch, cp, tolerance=1e-10, work=Work.shared, device="cpu", window=None, sinks=False, **options):
    for rank in range(cp):
        layout = layout_of(batch, cp, rank, device, work)
        runs = layout.runs()
        own, real = runs.cp_places[rank], torch.from_numpy(~layout.padding[0])
        query, key, value = tensors = inputs(runs.pack_length, device=device, **options)
        extra = {"window": window, "sinks": query.new_tensor([-1, 0, 0.5, 2], requires_grad=True) if sinks else None}
        tensors += [extra["sinks"]] * sinks
        wanted = dense(query[:, 0], key[:, 0], value[:, 0], visible(layout).to(device), 0.3, **extra)[own][real]
        got = attend(query[own], key, value, runs, scale=0.3, **extra)[real, 0].double()
        assert_close(got, wanted, atol=tolerance, rtol=tolerance)
        upstream = torch.randn(got.shape, generator=torch.Generator().manual_seed(1)).to(got)
        gradients = [torch.autograd.grad(output, tensors, upstream) for output in (got, wanted)]
        assert_close(*gradients, atol=4 * tolerance, rtol=tolerance)


@pytest.mark.parametrize("work", [Work.shared, Work.trimmed], ids=["trees", "packs"])
@pytest.mark.parametrize("cp", [1, 2, 3])
def test_runs_give_a_dense_masks_outputs_and_gradients(cp, work):
    for seed in range(12):
        compare_with_dense(trees.random_tree(seed), cp, work=work, value_size=[8, 12][seed % 2])


@pytest.mark.parametrize(("cp", "sinks"), [(1, False), (2, True)])
def test_short_branches_of_a_long_prefix_share_a_call(cp, sinks):
    batch = trees.groups(2, 50, 200, 3, system_length=9)
    compare_with_dense(batch, cp, sinks=sinks)
    runs = layout_of(batch).runs()
    with Watch() as watch:
        attend(*inputs(runs.pack_length), runs)
    assert 2 < sum("scaled_dot_product" in name for name in watch.ops) <= 10  # of 100 runs


def test_long_segments_with_a_short_prefix():
    compare_with_dense(trees.groups(1, 2, 3, 530), cp=2)


@pytest.mark.parametrize(("window", "sinks"), [(1, False), (4, False), (None, True), (1, True), (7, True)])
def test_windows_and_sinks(window, sinks):
    for seed, cp in itertools.product(range(3), (1, 2)):
        compare_with_dense(trees.random_tree(seed), cp, window=window, sinks=sinks, value_size=[8, 4, 12][seed])


@pytest.mark.parametrize("window", [9, 300])
def test_a_window_over_several_blocks_of_queries(window):
    compare_with_dense(trees.groups(1, 2, 30, 620), cp=1, window=window, sinks=window == 9)


@pytest.mark.parametrize("window", [None, 16])
def test_windows_sinks_and_narrow_values_make_no_quadratic_tensor(window):
    runs = layout_of(trees.groups(1, 1, 1, 2048)).runs()
    with Watch() as watch:
        tensors = inputs(runs.pack_length, value_size=4, dtype=torch.float32)
        attend(*tensors, runs, window=window, sinks=torch.zeros(4, requires_grad=True)).sum().backward()
    assert watch.largest() <= 3 * tensors[0].numel()


class PlainVarlen:
    """What torch documents `varlen_attn` to compute, with FlashAttention's demands on its arguments."""

    def __init__(self):
        self.calls = 0

    def __call__(self, query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size, enable_gqa):
        self.calls += 1
        assert (
            window_size[1] == 0 and query.shape[2] == value.shape[2] and enable_gqa == (query.shape[1] != key.shape[1])
        )
        for x in (query, key, value):
            assert x.ndim == 3 and x.stride(2) == 1 and x.dtype == torch.bfloat16
        for edges, longest, x in ((cu_seq_q, max_q, query), (cu_seq_k, max_k, key)):
            assert edges.dtype == torch.int32 and edges.is_contiguous() and type(longest) is int
            assert edges[0] == 0 and edges[-1] == len(x) and edges.diff().min() > 0 and edges.diff().max() == longest
        outputs = []
        for (a, b), (c, d) in zip(itertools.pairwise(cu_seq_q), itertools.pairwise(cu_seq_k), strict=True):
            lower_right = torch.ones(b - a, d - c, dtype=torch.bool).tril((d - c) - (b - a))
            window = None if window_size[0] < 0 else window_size[0] + 1
            outputs.append(dense(query[a:b], key[c:d], value[c:d], lower_right, scale, window))
        return torch.cat(outputs).to(query.dtype)


@pytest.fixture
def varlen():
    kernel = PlainVarlen()
    with mock.patch.multiple(_varlen, _kernel=lambda: kernel, _has_flash_attention=lambda _: True):
        yield kernel


@pytest.mark.parametrize("work", [Work.shared, Work.trimmed], ids=["trees", "packs"])
@pytest.mark.parametrize("cp", [1, 2])
def test_one_varlen_call_serves_all_runs(varlen, cp, work):
    for seed in range(4):
        compare_with_dense(trees.random_tree(seed, 30), cp, 0.02, work, dtype=torch.bfloat16)
    assert varlen.calls == 4 * cp


def test_varlen_gathers_a_bounded_number_of_bytes(varlen):
    with mock.patch("rlcore._attention._attend._VARLEN_BYTES", 10 * 104 * 64):  # ten runs' keys and values
        compare_with_dense(trees.groups(1, 30, 101, 4), 1, 0.02, dtype=torch.bfloat16)
    assert varlen.calls == 3


@pytest.mark.parametrize("lengths", [[5], [2, 3]], ids=["chain", "branches"])
def test_varlen_reads_carried_keys(varlen, lengths):
    places = np.split(np.arange(20, 25), np.cumsum(lengths)[:-1])
    segments = [Segment(len(own), np.append(np.arange(20), own)) for own in places]
    runs = Runs(segments, np.arange(5)[None], 0, torch.device("cpu"), carried=20)
    query, key, value = inputs(25, dtype=torch.bfloat16)
    mask = torch.ones(25, 25, dtype=torch.bool).tril()
    mask[20 + lengths[0] :, 20 : 20 + lengths[0]] = False
    wanted = dense(query[:, 0], key[:, 0], value[:, 0], mask, 0.3)[20:]
    assert_close(attend(query[20:], key, value, runs, scale=0.3)[:, 0].double(), wanted, atol=0.02, rtol=0.02)
    assert varlen.calls == 1


@pytest.mark.parametrize("options", [{"window": 3}, {"sinks": True}, {"value_size": 4}], ids=str)
def test_varlen_also_serves(varlen, options):
    compare_with_dense(trees.random_tree(0, 30), 2, 0.02, dtype=torch.bfloat16, **options)
    assert varlen.calls == 2


def test_varlen_is_left_out_where_flash_attention_cannot_serve(varlen):
    runs = layout_of(trees.random_tree(0)).runs()
    attend(*inputs(runs.pack_length, dtype=torch.float32), runs)
    attend(*inputs(runs.pack_length, value_size=256, dtype=torch.bfloat16), runs)
    attend(*inputs(runs.pack_length, dtype=torch.bfloat16), runs, window=3, sinks=torch.zeros(4))
    attend(*inputs(runs.pack_length, dtype=torch.bfloat16), runs, dropout=0.1)
    assert varlen.calls == 0


def test_torchs_own_varlen_takes_the_arguments_on_meta_tensors():
    runs = layout_of(trees.random_tree(0), device="meta").runs()
    tensors = inputs(runs.pack_length, dtype=torch.bfloat16, device="meta")
    with mock.patch.object(_varlen, "_has_flash_attention", lambda _: True), Watch() as watch:
        gradients = torch.autograd.grad(attend(*tensors, runs).sum(), tensors)
    assert [x.shape for x in gradients] == [x.shape for x in tensors]
    assert [name for name in watch.ops if "varlen" in name] == ["_varlen_attn.default", "_varlen_attn_backward.default"]


@pytest.mark.parametrize("options", [{}, {"window": 3, "sinks": torch.zeros(4, device="meta")}], ids=["plain", "sinks"])
def test_sdpa_off_the_cpu_takes_the_arguments_on_meta_tensors(options):
    runs = layout_of(trees.random_tree(0), device="meta").runs()
    tensors = inputs(runs.pack_length, dtype=torch.float32, device="meta")
    gradients = torch.autograd.grad(attend(*tensors, runs, **options).sum(), tensors)
    assert [x.shape for x in gradients] == [x.shape for x in tensors]


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize("cp", [1, 2])
@pytest.mark.parametrize(("window", "sinks"), [(None, False), (37, False), (None, True), (37, True)])
def test_on_a_gpu(cp, dtype, tolerance, window, sinks):
    for seed in range(6):
        options = {"window": window, "sinks": sinks, "value_size": [8, 4][seed % 2], "dtype": dtype}
        compare_with_dense(trees.random_tree(seed, 20, 300), cp, tolerance, device="cuda", **options)


def test_memory_is_linear_in_a_pack_of_many_branches():
    runs = layout_of(trees.groups(1, 100, 401, 4)).runs()
    query, key, value = inputs(800, dtype=torch.float32)
    with Watch() as watch:
        output = attend(query, key, value, runs)
        gc.collect()
        kept = watch.live_bytes()
        output.sum().backward()
    assert watch.largest() <= 2 * query.numel()
    assert kept <= 5 * query.nbytes  # with each branch's copy of the prompt's keys and values, it would be 50
