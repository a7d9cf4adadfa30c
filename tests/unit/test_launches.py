"""Budgets for the launches, host syncs and bytes of the path that a GPU takes."""

import functools

import pytest
import torch

triton = pytest.importorskip("triton")

from benchmarks.counting import counting  # noqa: E402
from benchmarks.launches import CALLS, meta  # noqa: E402

EVERY_CALL = [(op, name) for op, calls in CALLS.items() for name in calls]


@functools.cache
def counted(op, name):
    return CALLS[op][name]()


def each_way(op, name):
    passes = counted(op, name)
    return [counts for counts in (passes.forward, passes.backward) if counts is not None]


@triton.jit
def _never_runs(source, out, size):
    pass


@pytest.mark.parametrize(
    ("program", "launches", "syncs", "bytes_moved"),
    [
        (lambda x, ids: (x.T[1:].unsqueeze(0), x.view(-1), torch.empty_like(x), x[:0] + 1), 0, 0, 0),
        (lambda x, ids: torch.ones(3).sum().item(), 0, 0, 0),
        (lambda x, ids: (x + 1).float(), 2, 0, (160 + 160) + (160 + 320)),
        (lambda x, ids: x[:, :5] * x[:1, :5].expand(8, 5), 1, 0, 80 + 10 + 80),
        (lambda x, ids: (x.zero_(), x.add_(1)), 2, 0, 160 + 320),
        (lambda x, ids: x[ids], 1, 0, 16 + 40 + 40),
        (lambda x, ids: x.index_copy_(0, ids, x[:2]), 1, 0, 16 + 40 + 40),
        (lambda x, ids: x.index_add_(0, ids, x[:2]), 1, 0, 16 + 40 + 80),
        (lambda x, ids: torch.mm(x, x.T, out=meta(8, 8)), 1, 0, 320 + 128),
        (lambda x, ids: torch.mm(x, x.T, out_dtype=torch.float32), 1, 0, 320 + 256),
        (lambda x, ids: ids.nonzero(), 1, 1, 16 + 16),
        (lambda x, ids: x[meta(8, dtype=torch.bool)], 1, 1, 8 + 160 + 160),
        (lambda x, ids: (ids[0].item(), ids.tolist()), 0, 2, 0),
        (lambda x, ids: _never_runs[(8,)](x[:4], out=x, size=10), 1, 0, 80 + 160),
    ],
)
def test_the_counter_on_known_programs(program, launches, syncs, bytes_moved):
    x, ids = meta(8, 10), meta(2, dtype=torch.int64)  # 160 and 16 bytes
    with counting() as counts:
        assert x.is_cuda and not x.is_cpu
        program(x, ids)
    assert (counts.launches, counts.syncs, counts.bytes_moved) == (launches, syncs, bytes_moved)
    assert not x.is_cuda


@pytest.mark.parametrize("op", CALLS)
def test_the_counted_path_is_tritons(op):
    assert all(counts.triton_launches for counts in each_way(op, "default"))


@pytest.mark.parametrize(("name", "most"), [("default", 12), ("mask and entropy", 12), ("top_k=50", 40)])
def test_launches_from_logits(name, most):
    for counts in each_way("token_logprobs", name):
        assert counts.launches <= most, counts.by_name


@pytest.mark.parametrize(
    ("op", "name", "most"),
    [("linear_logprobs", "default", 200), ("linear_logprobs", "chunk_size=256", 400), ("linear_kl", "default", 250)],
)
def test_launches_of_the_head_over_both_passes(op, name, most):
    passes = counted(op, name)
    by_name = passes.forward.by_name + passes.backward.by_name
    assert by_name.total() <= most, by_name


@pytest.mark.parametrize(
    ("op", "name", "most"),
    [("token_logprobs", "top_k=50", 3), *(("sampling", name, 4) for name in ("default", "greedy", "top_k=50"))],
)
def test_bytes_moved_as_a_multiple_of_the_logits(op, name, most):
    for counts in each_way(op, name):
        assert 1 <= counts.bytes_moved / counted(op, name).logits_bytes <= most, counts.by_name


@pytest.mark.parametrize(("op", "name"), EVERY_CALL)
def test_only_the_head_waits_for_the_device(op, name):
    """It does so to find the rows that need work, however many tiles follow."""
    for counts in each_way(op, name):
        assert counts.syncs <= (2 if op in ("linear_logprobs", "linear_kl") else 0), counts.by_name
