import collections
import dataclasses
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import rlcore
from rlcore import broadcast_object_across_pp, broadcast_rollouts, broadcast_tensor, scatter_rollouts
from tests.ranks import run_ranks, same_error
from tests.watch import GpuRules


def assert_same(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, torch.Tensor):
        assert (got.dtype, got.shape, got.tolist()) == (wanted.dtype, wanted.shape, wanted.tolist())
    elif isinstance(wanted, np.ndarray):
        assert got.dtype == wanted.dtype and np.array_equal(got, wanted) and got.flags.writeable
    elif isinstance(wanted, list | tuple):
        assert len(got) == len(wanted)
        for pair in zip(got, wanted):
            assert_same(*pair)
    elif isinstance(wanted, dict):
        assert_same(list(got.items()), list(wanted.items()))
    elif hasattr(wanted, "__dict__"):
        assert_same(vars(got), vars(wanted))
    else:
        assert got == wanted


def sample_tensors():
    grid = torch.arange(12).view(3, 4)
    dtypes = (
        torch.bool,
        torch.int16,
        torch.uint32,
        torch.bfloat16,
        torch.float8_e4m3fn,
        torch.float64,
        torch.complex64,
    )
    views = [grid.T, grid[:, 1], grid[:1, 1], grid[0, 0], grid[:0], grid[0].expand(2, 4), (grid * 1j).conj()]
    return [*(grid.to(dtype) for dtype in dtypes), *views]


def without_rank_zero(check):
    group = dist.new_group([1, 2, 3])
    if dist.get_rank():
        check(group, dist.get_rank())
    else:
        with pytest.raises(TypeError, match="holds this rank"):
            broadcast_tensor(None, 1, group)


def check_tensors(group, rank):
    for tensor in sample_tensors():
        with GpuRules() as rules, mock.patch.object(pickle, "dumps", None), mock.patch.object(pickle, "Pickler", None):
            received = broadcast_tensor(tensor if rank == 2 else None, 2, group)
        assert_same(received, tensor)
        assert len(rules.watch.collectives) <= 2
    buffer = torch.full((3, 2), float(rank)).T
    assert broadcast_tensor(buffer, 3, group) is buffer and (buffer == 3).all()

    for kind, pattern, tensor, source in [
        (ValueError, "rank 2: the source passed None", None, 2),
        (ValueError, r"rank 3: the buffer is torch.float32 \[3\]", torch.zeros(3 if rank == 3 else 2), 1),
        (ValueError, "rank 2: the buffer is torch.int64", torch.tensor(0 if rank == 2 else 0.0), 1),
        (ValueError, "not among", torch.zeros(1), 0),
        (ValueError, "rank 2: src_rank is 2", torch.zeros(1), rank),
        (TypeError, "rank 3: tensor must be", [1] if rank == 3 else torch.zeros(1), 1),
        (TypeError, "rank 1: sparse", torch.eye(2).to_sparse() if rank == 1 else None, 1),
    ]:
        same_error(kind, pattern, lambda tensor=tensor, source=source: broadcast_tensor(tensor, source, group), group)


class FailsToLoadOnRankThree:
    def __reduce__(self):
        return load_unless_rank_three, ()


def load_unless_rank_three():
    if dist.get_rank() == 3:
        raise ValueError("cannot load")


def check_pipeline(group, rank):
    def across(*objects, **options):
        return broadcast_object_across_pp(objects[rank - 1], group=group, **options)

    assert across(0, None, None) == 0
    assert across(32, None, 32, allow_replicas=True) == 32
    same_error(ValueError, "None on all", lambda: across(None, None, None), group)
    same_error(ValueError, r"ranks \[1, 3\] all own", lambda: across(32, None, 32), group)
    same_error(TypeError, "rank 2: an object cannot be pickled", lambda: across(None, lambda: 0, None), group)
    same_error(ValueError, "rank 3: cannot load", lambda: across(FailsToLoadOnRankThree(), None, None), group)

    def from_last(tensors):
        return rlcore.broadcast_tensors_from_last_stage(
            tensors if rank == 3 else [None, torch.ones(2)][rank - 1], group=group
        )

    tensors = {str(index): tensor for index, tensor in enumerate([None, *sample_tensors()])}
    assert_same(from_last(tensors), tensors)
    assert from_last({}) == {}
    same_error(ValueError, "rank 3: the last stage passed None", lambda: from_last(None), group)
    same_error(TypeError, r"rank 3: tensors\['a'\]", lambda: from_last({"a": 1}), group)
    for metrics in (None, [{"loss": 0.5}], {"loss": torch.tensor(0.5)}):
        assert_same(
            rlcore.broadcast_loss_metrics_from_last_stage(metrics if rank == 3 else "other", group=group), metrics
        )


@dataclasses.dataclass
class ReadsItsTensorOnLoad:
    tensor: torch.Tensor
    total: int

    def __setstate__(self, state):
        self.tensor, self.total = state["tensor"], int(state["tensor"].sum())


Pair = collections.namedtuple("Pair", "left right")


def check_rollouts(group, rank):
    def send(items, max_bytes):
        with GpuRules() as rules:
            received = broadcast_rollouts(items if rank == 2 else None, 2, group, max_bytes=max_bytes)
        assert_same(received, items)
        assert all(x.nbytes <= max_bytes for name, xs in rules.watch.collectives if "broadcast" in name for x in xs)
        return received

    torch.manual_seed(0)
    send(
        [*(torch.randn(16384) for _ in range(16)), torch.randn(512, 512).T, None, b"x" * 2**20, "y" * 2**19], 128 << 10
    )
    send([], 128 << 10)
    arrays = [
        np.arange(12).reshape(3, 4).T,
        np.array(2.5),
        np.zeros((0, 2)),
        np.array(["a", "bc"]),
        np.array([{}, 1]),
        np.zeros(3, "i2,f8"),
    ]
    nested = [{"a": Pair(sample_tensors(), arrays), "b": {1, 2}}, ReadsItsTensorOnLoad(torch.arange(4), 6)]
    send(nested, 200)
    tagged = torch.arange(10**5)[:3]
    tagged.tag = 1
    received = send([tagged, torch.nn.Parameter(torch.ones(2))], 200)
    assert received[0].tag == 1 and (rank == 2 or received[0].untyped_storage().nbytes() == 24)
    send([{"index": index, "ids": torch.arange(index % 5)} for index in range(700)], 4096)
    rollout = rlcore.Rollout(0, [1], [2], torch.tensor([-10.03]), [0], "stop")
    assert send([rollout], 1000)[0].logprobs.item() == np.float32(-10.03)

    parts = [[torch.ones(5000)], [], nested]
    with GpuRules() as rules:
        assert_same(scatter_rollouts(parts if rank == 2 else None, 2, group, max_bytes=4096), parts[rank - 1])
    assert rank != 3 or sum(x.nbytes for name, xs in rules.watch.collectives if "recv" in name for x in xs) < 20000

    broken = [torch.ones(5000), *range(600), lambda: 0, 1]
    same_error(
        TypeError,
        "rank 1: an object cannot be pickled",
        lambda: broadcast_rollouts(broken, 1, group, max_bytes=512),
        group,
    )
    same_error(
        TypeError,
        "rank 1: an object cannot",
        lambda: scatter_rollouts([[], broken, [1]], 1, group, max_bytes=512),
        group,
    )
    unloadable = [FailsToLoadOnRankThree(), *range(600), torch.ones(5000)]
    same_error(
        ValueError, "rank 3: cannot load", lambda: broadcast_rollouts(unloadable, 1, group, max_bytes=512), group
    )
    same_error(ValueError, "2 lists for 3 ranks", lambda: scatter_rollouts([[], []], 1, group), group)
    same_error(ValueError, "source passed None", lambda: broadcast_rollouts(None, 1, group), group)
    same_error(ValueError, "disagree on src_rank", lambda: broadcast_rollouts([], rank, group), group)
    same_error(
        ValueError, "rank 3: max_bytes", lambda: broadcast_rollouts([], 1, group, max_bytes=30 - 10 * rank), group
    )


@pytest.mark.parametrize("check", [check_tensors, check_pipeline, check_rollouts])
def test_in_a_group_without_rank_zero(check):
    run_ranks(4, without_rank_zero, check)


def check_default_group():
    with pytest.raises(RuntimeError, match="pipeline group is not set up"):
        broadcast_object_across_pp(1)
    rlcore.init_distributed(pp=2)
    assert broadcast_object_across_pp(dist.get_rank() if dist.get_rank() >= 2 else None) == 2 + dist.get_rank() % 2


def test_pipeline_helpers_default_to_megatrons_group():
    run_ranks(4, check_default_group)
