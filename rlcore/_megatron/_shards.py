"""Which block of which whole tensor each local weight is. Megatron's `sharded_state_dict` tells."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ._versions import patch
from ._view import ModelView

Index = tuple[int, ...]


@dataclass(frozen=True)
class Shard:
    key: str  # the whole tensor's name, on any layout
    data: Tensor  # shares the memory of what it describes, and has as many axes as the whole
    offset: Index
    whole_shape: Index
    replica: Index = (0, 0, 0)  # which copy it is, along PP, TP and DP
    padded: bool = False  # the first axis is a vocabulary, which TP pads
    start: int = 0  # where it begins in its flattened parameter


@patch
def weight_shards(view: ModelView, *, megatrons_keys: bool = False) -> dict[int, list[Shard]]:
    """The shards of all parameters and persistent buffers, by the address of each one's data.

    `dist_checkpointing.save` and `load` would use these too, but they wait for the whole world,
    unpickle without limits, and leave the other ranks waiting if one fails. `megatrons_keys` gives
    the names that they use by default.
    """
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

    shards: dict[int, list[Shard]] = {}
    for core in view.cores:
        metadata = {"non_homogeneous_layers": not megatrons_keys}
        if (group := getattr(view.groups, "dp_cp", None)) is not None:
            metadata["dp_cp_group"] = group
        for name, entry in core.sharded_state_dict(metadata=metadata).items():
            if not isinstance(entry, ShardedTensor | ShardedTensorFactory):
                _check_empty(name, entry)
            elif entry.data.numel():
                parts = (
                    nested_values([entry.build()])
                    if isinstance(entry, ShardedTensorFactory)
                    else [entry]
                )
                found = [_shard(name, part, entry.data, megatrons_keys) for part in parts]
                shards.setdefault(entry.data.data_ptr(), []).extend(found)
        for name, parameter in core.named_parameters():
            if parameter.numel() and parameter.data_ptr() not in shards:
                raise ValueError(
                    f"{name} is not in the model's sharded_state_dict, so no checkpoint can hold it"
                )
    return shards


def _check_empty(name: str, entry: Any) -> None:
    data = getattr(entry, "data", entry)
    if data is not None and not (isinstance(data, Tensor) and data.numel() == 0):
        raise ValueError(
            f"checkpoints hold no pickled extra state, such as FP8's scales, and {name} has some"
        )


def _shard(name: str, part: Any, owner: Tensor, megatrons_keys: bool) -> Shard:
    data = getattr(part, "data", None)
    is_view = (
        isinstance(data, Tensor)
        and data.untyped_storage().data_ptr() == owner.untyped_storage().data_ptr()
    )
    if not (is_view and part.data.is_contiguous() and owner.is_contiguous()):
        raise ValueError(
            "checkpoints need shards that are contiguous views of their weight, "
            f"and {name} has others"
        )
    # Before experts, this norm has one name among Megatron's layers and another among Transformer
    # Engine's.
    key = (
        part.key
        if megatrons_keys
        else part.key.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
    )
    return Shard(
        key,
        part.data.detach().view((1,) * part.prepend_axis_num + tuple(part.data.shape)),
        tuple(part.global_offset),
        tuple(part.global_shape),
        replica=(0, 0, part.replica_id)
        if isinstance(part.replica_id, int)
        else tuple(part.replica_id),
        padded=part.allow_shape_mismatch,
        start=part.data.storage_offset() - owner.storage_offset(),
    )


def shards_of_range(shards: list[Shard], flat: Tensor, start: int) -> Iterator[Shard]:
    """`flat` has a number for each element of a flattened parameter, from `start` on.

    `shards` are that one's.
    """
    for shard in shards:
        first = max(start, shard.start)
        last = min(start + len(flat), shard.start + shard.data.numel())
        for corner, shape in _blocks(
            tuple(shard.data.shape), first - shard.start, last - shard.start
        ):
            size = math.prod(shape)
            offset = tuple(a + b for a, b in zip(shard.offset, corner))
            yield replace(shard, data=flat[first - start :][:size].view(shape), offset=offset)
            first += size


def _blocks(shape: Index, start: int, stop: int) -> Iterator[tuple[Index, Index]]:
    """Cuts a range of a flattened tensor into corners and shapes: the end of a row, whole rows, the
    start of a row.
    """
    if start < stop and not shape:
        yield (), ()
        return
    row_size = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, row_size)
        if column == 0 and (rows := (stop - start) // row_size):
            yield (row, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row_size
        else:
            end = min(row_size, column + stop - start)
            for corner, inner in _blocks(shape[1:], column, end):
                yield (row, *corner), (1, *inner)
            start += end - column
