"""Attention through FlashAttention's operators. Tests that take `device` also run on a GPU's real kernels."""

import itertools
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from rlcore._attention import Runs, Segment, _varlen, attend, separate_segments, why_runs_are_slow
from rlcore.batching import Work
from tests import trees
from tests.flash import flash_on_cpu
from tests.unit.dense_attention import compare_with_dense, dense, inputs, layout_of
from tests.watch import Watch

BF16 = torch.bfloat16
GIB = 1 << 30


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu":
        with flash_on_cpu():
            yield "cpu"
    elif torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a GPU that has FlashAttention")
    else:
        yield "cuda"


@pytest.fixture
def calls():
    """Lists rlcore's calls of the two operators, as they come."""
    found = []

    def noting(name):
        kernel = getattr(_varlen, f"flash_{name}")
        return lambda *args: found.append(name) or kernel(*args)

    with mock.patch.multiple(_varlen, flash_forward=noting("forward"), flash_backward=noting("backward")):
        yield found


def compare(batch, device, cp=1, dtype=BF16, **options):
    compare_with_dense(batch, cp, 0.02 if device == "cpu" else 0.03, device=device, dtype=dtype, **options)


def bound(size):
    return mock.patch.object(_varlen, "_VARLEN_BYTES", size)


def samples(prompt, answers, device, carried=False):
    """The runs of a prompt and its answers, which have these lengths."""
    edges = np.cumsum([prompt, *answers])
    segments = [Segment(b - a, np.r_[:prompt, a:b]) for a, b in itertools.pairwise(edges.tolist())]
    if carried:
        return Runs(segments, np.arange(sum(answers))[None], 0, torch.device(device), carried=prompt)
    return Runs(separate_segments([prompt]) + segments, np.arange(edges[-1])[None], 0, torch.device(device))


@pytest.mark.parametrize("work", [Work.shared, Work.trimmed], ids=["trees", "packs"])
@pytest.mark.parametrize("cp", [1, 2])
def test_one_call_serves_all_runs(device, calls, cp, work):
    for seed in range(4):
        compare(trees.random_tree(seed, 30), device, cp, work=work)
    assert calls == ["forward", "backward"] * 4 * cp


@pytest.mark.parametrize(
    "options",
    [
        {"window": 1},
        {"window": 3},
        {"sinks": True},
        {"window": 3, "sinks": True},
        {"window": 3, "sinks": True, "dtype": torch.float16},
        {"value_size": 4},
        {"size": 12, "value_size": 12},
        {"size": 192, "value_size": 128},
        {"size": 200, "value_size": 200},
        {"size": 256, "value_size": 256},
        {"size": 256, "value_size": 256, "window": 3, "sinks": True},
    ],
    ids=str,
)
def test_one_call_also_serves(device, calls, options):
    compare(trees.random_tree(0, 30), device, 2, **options)
    assert calls == ["forward", "backward"] * 2


@pytest.mark.parametrize(("size", "window"), [(64, 128), (128, None), (256, None)])
def test_runs_that_span_several_of_the_kernels_blocks(device, size, window):
    compare(trees.groups(1, 2, 140, 135), device, size=size, value_size=size, window=window, sinks=bool(window))


@pytest.mark.parametrize("work", [Work.shared, Work.trimmed], ids=["trees", "packs"])
def test_calls_that_take_some_of_the_runs_and_heads(device, calls, work):
    for size in (1, 400_000):
        with bound(size):
            compare(trees.random_tree(1, 12), device, work=work, window=5, sinks=True)
    assert calls.count("backward") > calls.count("forward") > 4


def test_a_pack_that_needs_no_gathering_can_take_a_call_for_each_head(device, calls):
    with bound(1):
        compare(trees.groups(1, 1, 1, 40), device, sinks=True)
    assert calls == ["forward"] * 2 + ["backward"] * 2


@pytest.mark.parametrize("size", [1, 400_000, GIB])
def test_sinks_and_split_calls_are_exact_in_float64(calls, size):
    """16 bits could hide a small term that is missing."""
    with flash_on_cpu(), bound(size), mock.patch.object(_varlen, "why_no_flash", return_value=None):
        for seed, window in enumerate([None, 1, 4]):
            compare_with_dense(trees.random_tree(seed), 2, window=window, sinks=True)
    assert "backward" in calls


@pytest.mark.parametrize("answers", [[5], [2, 3], [1] * 5], ids=["chain", "branches", "single-queries"])
def test_carried_keys(device, calls, answers):
    query, key, value = tensors = inputs(25, dtype=BF16, device=device)
    sinks = query.new_tensor([-1, 0, 0.5, 2])
    owner = torch.tensor(np.repeat(np.arange(len(answers) + 1), [20, *answers]), device=device)
    mask = ((owner[:, None] == owner) | (owner == 0)).tril()
    wanted = dense(query[:, 0], key[:, 0], value[:, 0], mask, 0.3, sinks=sinks)[20:]
    got = attend(query[20:], key, value, samples(20, answers, device, True), scale=0.3, sinks=sinks)[:, 0].double()
    results = [(x, *torch.autograd.grad(x.sum(), tensors)) for x in (got, wanted)]
    assert_close(*results, atol=0.02, rtol=0.02)
    assert calls == ["forward", "backward"]


@pytest.mark.parametrize("offset", [0, 3], ids=["aligned", "unaligned"])
def test_padded_rows_that_are_views_of_one_projection(device, calls, offset):
    generator = torch.Generator().manual_seed(0)
    mixed = torch.randn(9, 3, 2, offset + 32, generator=generator).to(device, BF16).requires_grad_()
    sinks = mixed.new_tensor([-1, 0, 0.5, 2], requires_grad=True)
    query, key, value = mixed[..., offset:].split([16, 8, 8], 3)
    query, mask = query.reshape(9, 3, 4, 8), torch.ones(9, 9, dtype=torch.bool, device=device).tril()
    rows = [dense(query[:, b], key[:, b], value[:, b], mask, 0.3, 4, sinks) for b in range(3)]
    got = attend(query, key, value, samples(9, [], device), scale=0.3, window=4, sinks=sinks)
    results = [
        (x, *torch.autograd.grad(x.square().sum() / 8, [mixed, sinks], retain_graph=True))
        for x in (got.double(), torch.stack(rows, 1))
    ]
    assert_close(*results, atol=0.02, rtol=0.02)
    assert calls == ["forward", "backward"]


def test_it_is_left_out_where_flash_attention_cannot_serve(device, calls):
    runs = layout_of(trees.random_tree(0), device=device).runs()
    attend(*inputs(runs.pack_length, dtype=torch.float32, device=device), runs)
    attend(*inputs(runs.pack_length, value_size=264, dtype=BF16, device=device), runs)
    attend(*inputs(runs.pack_length, dtype=BF16, device=device), runs, dropout=0.1)
    assert not calls


def test_the_reason_for_a_call_per_run():
    gpu = torch.device("cuda")
    assert why_runs_are_slow(torch.device("cpu"), torch.float32, 512) is None
    with mock.patch("torch.backends.cuda.is_flash_attention_available", return_value=True):
        with mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)):
            assert why_runs_are_slow(gpu, BF16, 256) is None
            assert "float32" in why_runs_are_slow(gpu, torch.float32, 128)
            assert "size 512" in why_runs_are_slow(gpu, BF16, 512)
            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
                assert "turned off" in why_runs_are_slow(gpu, BF16, 128)
            with mock.patch("torch.version.hip", "7.0"):
                assert "does not run" in why_runs_are_slow(gpu, BF16, 128)
        with mock.patch("torch.cuda.get_device_capability", return_value=(7, 5)):
            assert "does not run" in why_runs_are_slow(gpu, torch.float16, 128)


class Peak(Watch):
    """The most bytes that are held at once. It adds what `mha_varlen_bwd`, in torch's C++, allocates for itself."""

    most = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, inside = super().__torch_dispatch__(func, types, args, kwargs), 0
        if func is torch.ops.aten._flash_attention_backward.default:
            grad, query, key, _, output, _, cu_seqlens, *_ = args
            queries, heads, size = query.shape
            inside = 4 * (queries + 128 * (len(cu_seqlens) - 1)) * heads * (size + 1)
            inside += 2 * len(key) * heads * size * key.element_size() * (heads != key.shape[1])
            inside += sum(x.nbytes for x in (grad, output) if not x.is_contiguous())
        self.most = max(self.most, self.live_bytes() + inside)
        return result


def peak_bytes(device, function):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with mock.patch("rlcore._attention._flash._has_flash_attention", lambda _: True), Peak() as peak:
        function()
    return peak.most


real_sizes = pytest.mark.parametrize("where", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])


def layer_inputs(runs, heads, size, device):
    """Queries, keys and values with 8 key heads, and the output's gradient."""
    queries = runs.cp_places.numel()
    shapes = [(queries, heads), (runs.pack_length, 8), (runs.pack_length, 8), (queries, heads)]
    return [torch.ones(n, 1, count, size, dtype=BF16, device=device, requires_grad=True) for n, count in shapes]


@real_sizes
@pytest.mark.parametrize(
    ("prompt", "answers", "carried"),
    [(8192, [256] * 64, False), (28000, [256] * 16, False), (16, [2] * 2000, False), (128000, [1024], True)],
    ids=["8k-prompt", "28k-prompt", "2000-branches", "128k-chain"],
)
def test_a_layer_of_qwen3_8b_takes_a_bounded_number_of_bytes(where, prompt, answers, carried):
    runs = samples(prompt, answers, where, carried)
    query, key, value, grad = layer_inputs(runs, 32, 128, where)
    peak = peak_bytes(where, lambda: torch.autograd.grad(attend(query, key, value, runs), (query, key, value), grad))
    results = 2 * query.nbytes + 2 * (key.nbytes + value.nbytes)  # the latter's gradients are summed in float32
    indices_and_logsumexp = 32 << 20
    assert results < peak <= results + indices_and_logsumexp + GIB


@real_sizes
def test_a_sliding_layer_of_gpt_oss_at_32k_tokens(where, calls):
    runs = samples(32768, [], where)
    query, key, value, grad = layer_inputs(runs, 64, 64, where)
    sinks = query.new_zeros(64, requires_grad=True)

    def both_passes():
        torch.autograd.grad(attend(query, key, value, runs, window=128, sinks=sinks), (query, key, value, sinks), grad)

    assert peak_bytes(where, both_passes) <= 2 * query.nbytes + key.nbytes + value.nbytes + (32 << 20) + GIB
    assert calls == ["forward", "backward", "backward"]
