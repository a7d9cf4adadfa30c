"""Attention over runs, against a dense mask in float64."""

import gc
import itertools

import pytest
import torch

from rlcore._attention import attend
from rlcore.batching import Work
from tests import trees
from tests.unit.dense_attention import compare_with_dense, inputs, layout_of
from tests.watch import Watch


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
