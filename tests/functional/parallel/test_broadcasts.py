"""Broadcasts in a group of ranks 1 to 3, where a global rank differs from its rank in the group."""

import collections
import dataclasses
import functools
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import rlcore
from rlcore import broadcast_object_across_pp, broadcast_rollouts, broadcast_tensor, scatter_rollouts
from tests.checks import Checks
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
    dtypes = [torch.bool, torch.int16, torch.uint32]
    dtypes += [torch.bfloat16, torch.float8_e4m3fn, torch.float64, torch.complex64]
    views = [grid.T, grid[:, 1], grid[:1, 1], grid[0, 0], grid[:0], grid[0].expand(2, 4), (grid * 1j).conj()]
    return [*(grid.to(dtype) for dtype in dtypes), *views]


checks = Checks()


def make_group():
    torch.manual_seed(0)
    return dist.new_group([1, 2, 3])


def in_the_group(check):
    """Adds a check that takes the group and the global rank, and that rank 0 sits out."""

    @functools.wraps(check)
    def on_members(group):
        if dist.get_rank() > 0:
            check(group, dist.get_rank())

    return checks.add(on_members)


@checks.add
def a_rank_outside_the_group_is_refused(group):
    if dist.get_rank() == 0:
        with pytest.raises(TypeError, match="holds this rank"):
            broadcast_tensor(None, 1, group)


# broadcast_tensor


def tensor_refused(group, kind, pattern, tensor, source=1):
    same_error(kind, pattern, lambda: broadcast_tensor(tensor, source, group), group)


@in_the_group
def a_tensor_of_any_dtype_and_strides_arrives_in_two_collectives_without_pickle(group, rank):
    for tensor in sample_tensors():
        with GpuRules() as rules, mock.patch.multiple(pickle, dumps=None, Pickler=None):
            received = broadcast_tensor(tensor if rank == 2 else None, 2, group)
        assert_same(received, tensor)
        assert len(rules.watch.collectives) <= 2


@in_the_group
def a_strided_buffer_is_filled_in_place(group, rank):
    buffer = torch.full((3, 2), float(rank)).T
    assert broadcast_tensor(buffer, 3, group) is buffer
    assert (buffer == 3).all()


@in_the_group
def a_source_without_a_tensor_is_refused(group, rank):
    tensor_refused(group, ValueError, "rank 2: the source passed None", None, source=2)


@in_the_group
def a_buffer_of_another_shape_is_refused(group, rank):
    buffer = torch.zeros(3 if rank == 3 else 2)
    tensor_refused(group, ValueError, r"rank 3: the buffer is torch.float32 \[3\]", buffer)


@in_the_group
def a_buffer_of_another_dtype_is_refused(group, rank):
    buffer = torch.tensor(0 if rank == 2 else 0.0)
    tensor_refused(group, ValueError, "rank 2: the buffer is torch.int64", buffer)


@in_the_group
def a_source_outside_the_group_is_refused(group, rank):
    tensor_refused(group, ValueError, "not among", torch.zeros(1), source=0)


@in_the_group
def disagreeing_on_a_tensors_source_is_refused(group, rank):
    tensor_refused(group, ValueError, "rank 2: src_rank is 2", torch.zeros(1), source=rank)


@in_the_group
def a_list_in_place_of_a_tensor_is_refused(group, rank):
    tensor_refused(group, TypeError, "rank 3: tensor must be", [1] if rank == 3 else torch.zeros(1))


@in_the_group
def a_sparse_tensor_is_refused(group, rank):
    tensor_refused(group, TypeError, "rank 1: sparse", torch.eye(2).to_sparse() if rank == 1 else None)


def weight_offloaded_on(rank):
    layer = torch.nn.Linear(2, 2)
    if dist.get_rank() == rank:
        rlcore.offload_after_refit(layer)
    return layer.weight


@in_the_group
def an_offloaded_source_or_buffer_is_refused(group, rank):
    for offloaded in (1, 2):
        tensor_refused(group, RuntimeError, f"rank {offloaded}: .*prepare_for_training", weight_offloaded_on(offloaded))


@in_the_group
def a_dtensor_is_refused(group, rank):
    from torch.distributed.tensor import DeviceMesh, DTensor

    tensor = DTensor.from_local(torch.ones(2), DeviceMesh.from_group(group, "cpu"))
    tensor_refused(group, TypeError, "rank 1: a DTensor", tensor if rank == 1 else None)


@in_the_group
def a_buffer_from_inference_mode_is_filled(group, rank):
    with torch.inference_mode():
        buffers = [torch.full((3, 2), rank), torch.full((3, 2), rank).T]
    for buffer in buffers:
        assert (broadcast_tensor(buffer, 3, group) == 3).all()


# The pipeline helpers


class FailsToLoadOnRankThree:
    def __reduce__(self):
        return load_unless_rank_three, ()


def load_unless_rank_three():
    if dist.get_rank() == 3:
        raise ValueError("cannot load")


def across(group, objects_by_stage, **options):
    return broadcast_object_across_pp(objects_by_stage[group.rank()], group=group, **options)


def from_last(group, tensors):
    """What the earlier stages pass is ignored."""
    own = [None, torch.ones(2), tensors][group.rank()]
    return rlcore.broadcast_tensors_from_last_stage(own, group=group)


@checks.add
def without_megatrons_groups_a_group_is_needed(_):
    with pytest.raises(RuntimeError, match="pipeline group is not set up"):
        broadcast_object_across_pp(1)


@in_the_group
def an_object_comes_from_its_one_owner_even_if_falsy(group, rank):
    assert across(group, [0, None, None]) == 0


@in_the_group
def several_stages_may_own_an_object_if_allowed(group, rank):
    assert across(group, [32, None, 32], allow_replicas=True) == 32


@in_the_group
def an_object_with_no_owner_is_refused(group, rank):
    same_error(ValueError, "None on all", lambda: across(group, [None, None, None]), group)


@in_the_group
def an_object_with_two_owners_is_refused(group, rank):
    same_error(ValueError, r"ranks \[1, 3\] all own", lambda: across(group, [32, None, 32]), group)


@in_the_group
def an_object_that_cannot_be_pickled_raises_on_all(group, rank):
    objects = [None, lambda: 0, None]
    same_error(TypeError, "rank 2: an object cannot be pickled", lambda: across(group, objects), group)


@in_the_group
def an_object_that_one_rank_cannot_load_raises_on_all(group, rank):
    objects = [FailsToLoadOnRankThree(), None, None]
    same_error(ValueError, "rank 3: cannot load", lambda: across(group, objects), group)


@in_the_group
def the_last_stages_tensors_arrive(group, rank):
    tensors = {str(index): tensor for index, tensor in enumerate([None, *sample_tensors()])}
    assert_same(from_last(group, tensors), tensors)


@in_the_group
def the_last_stage_may_have_no_tensors(group, rank):
    assert from_last(group, {}) == {}


@in_the_group
def none_from_the_last_stage_is_refused(group, rank):
    same_error(ValueError, "rank 3: the last stage passed None", lambda: from_last(group, None), group)


@in_the_group
def a_number_among_the_last_stages_tensors_is_refused(group, rank):
    same_error(TypeError, r"rank 3: tensors\['a'\]", lambda: from_last(group, {"a": 1}), group)


@in_the_group
def the_last_stages_metrics_arrive(group, rank):
    for metrics in (None, [{"loss": 0.5}], {"loss": torch.tensor(0.5)}):
        own = metrics if rank == 3 else "other"
        assert_same(rlcore.broadcast_loss_metrics_from_last_stage(own, group=group), metrics)


# broadcast_rollouts and scatter_rollouts


@dataclasses.dataclass
class ReadsItsTensorOnLoad:
    tensor: torch.Tensor
    total: int

    def __setstate__(self, state):
        self.tensor, self.total = state["tensor"], int(state["tensor"].sum())


Pair = collections.namedtuple("Pair", "left right")


def nested_items():
    arrays = [
        np.arange(12).reshape(3, 4).T,
        np.array(2.5),
        np.zeros((0, 2)),
        np.array(["a", "bc"]),
        np.array([{}, 1]),
        np.zeros(3, "i2,f8"),
    ]
    return [{"a": Pair(sample_tensors(), arrays), "b": {1, 2}}, ReadsItsTensorOnLoad(torch.arange(4), 6)]


def message_sizes(rules, collective):
    return [x.nbytes for name, tensors in rules.watch.collectives if collective in name for x in tensors]


def send(group, items, max_bytes):
    """From rank 2. Checks that the items arrive, and that no message is larger than `max_bytes`."""
    with GpuRules() as rules:
        received = broadcast_rollouts(items if dist.get_rank() == 2 else None, 2, group, max_bytes=max_bytes)
    assert_same(received, items)
    assert all(size <= max_bytes for size in message_sizes(rules, "broadcast"))
    return received


def rollouts_refused(group, kind, pattern, items, source=1, **options):
    same_error(kind, pattern, lambda: broadcast_rollouts(items, source, group, **options), group)


def unpicklable_items():
    """The failure comes after several messages."""
    return [torch.ones(5000), *range(600), lambda: 0, 1]


@in_the_group
def items_larger_than_a_message_arrive(group, rank):
    tensors = [torch.randn(16384) for _ in range(16)]
    send(group, [*tensors, torch.randn(512, 512).T, None, b"x" * 2**20, "y" * 2**19], 128 << 10)


@in_the_group
def an_empty_list_arrives(group, rank):
    send(group, [], 128 << 10)


@in_the_group
def tensors_and_arrays_inside_objects_arrive(group, rank):
    send(group, nested_items(), 200)


@in_the_group
def a_view_keeps_its_attributes_and_leaves_its_base_behind(group, rank):
    tagged = torch.arange(10**5)[:3]
    tagged.tag = 1
    (received,) = send(group, [tagged], 200)
    assert received.tag == 1
    assert rank == 2 or received.untyped_storage().nbytes() == 24


@in_the_group
def a_parameter_stays_one(group, rank):
    send(group, [torch.nn.Parameter(torch.ones(2))], 200)


@in_the_group
def many_small_items_arrive(group, rank):
    send(group, [{"index": index, "ids": torch.arange(index % 5)} for index in range(700)], 4096)


@in_the_group
def a_rollouts_logprobs_keep_their_bits(group, rank):
    (received,) = send(group, [rlcore.Rollout(0, [1], [2], torch.tensor([-10.03]), [0], "stop")], 1000)
    assert received.logprobs.item() == np.float32(-10.03)


@in_the_group
def a_scatter_sends_each_rank_its_part_and_no_other(group, rank):
    parts = [[torch.ones(5000)], [], nested_items()]
    with GpuRules() as rules:
        received = scatter_rollouts(parts if rank == 2 else None, 2, group, max_bytes=4096)
    assert_same(received, parts[group.rank()])
    assert rank != 3 or sum(message_sizes(rules, "recv")) < 20000


@in_the_group
def a_broadcast_item_that_cannot_be_pickled_raises_on_all(group, rank):
    rollouts_refused(group, TypeError, "rank 1: an object cannot be pickled", unpicklable_items(), max_bytes=512)


@in_the_group
def a_scattered_item_that_cannot_be_pickled_raises_on_all(group, rank):
    parts = [[], unpicklable_items(), [1]]
    same_error(TypeError, "rank 1: an object cannot", lambda: scatter_rollouts(parts, 1, group, max_bytes=512), group)


@in_the_group
def an_item_that_one_rank_cannot_load_raises_on_all(group, rank):
    items = [FailsToLoadOnRankThree(), *range(600), torch.ones(5000)]
    rollouts_refused(group, ValueError, "rank 3: cannot load", items, max_bytes=512)


@in_the_group
def a_scatter_with_too_few_parts_is_refused(group, rank):
    same_error(ValueError, "2 lists for 3 ranks", lambda: scatter_rollouts([[], []], 1, group), group)


@in_the_group
def a_source_without_rollouts_is_refused(group, rank):
    rollouts_refused(group, ValueError, "source passed None", None)


@in_the_group
def disagreeing_on_the_rollouts_source_is_refused(group, rank):
    rollouts_refused(group, ValueError, "disagree on src_rank", [], source=rank)


@in_the_group
def a_broadcast_that_meets_a_scatter_is_refused(group, rank):
    call = scatter_rollouts if rank == 3 else broadcast_rollouts
    same_error(ValueError, "different calls", lambda: call([], 1, group), group)


@in_the_group
def an_offloaded_item_is_refused(group, rank):
    emptied = torch.ones(3)
    emptied.untyped_storage().resize_(0)
    for item in (weight_offloaded_on(1), emptied):
        rollouts_refused(group, RuntimeError, "rank 1: .*prepare_for_training", [item])


@in_the_group
def max_bytes_of_zero_on_one_rank_is_refused(group, rank):
    rollouts_refused(group, ValueError, "rank 3: max_bytes", [], max_bytes=30 - 10 * rank)


@pytest.fixture(scope="module")
def outcomes():
    return checks.run(4, make_group)


@pytest.mark.parametrize("check", checks)
def test_in_a_group_without_rank_zero(outcomes, check):
    outcomes.assert_passed(check)


def broadcast_from_the_second_stage():
    rlcore.init_distributed(pp=2)
    rank = dist.get_rank()
    return broadcast_object_across_pp(rank if rank >= 2 else None)


def test_pipeline_helpers_default_to_megatrons_group():
    assert run_ranks(4, broadcast_from_the_second_stage) == [2, 3, 2, 3]
