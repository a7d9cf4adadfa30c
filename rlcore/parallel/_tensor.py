"""Broadcast of one tensor that the receivers know nothing about."""

from __future__ import annotations

import numbers
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._checks import is_dtensor
from .._distributed import Group, all_gather, or_world, own_device, wire_device
from .._entry import entry_point
from .._memory import as_bytes, is_offloaded

DTYPES = sorted(
    {value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str
)
DEVICE_TYPES = ("cpu", "cuda", "xpu")
OFFLOADED = "a tensor is offloaded; call rlcore.prepare_for_training(model, optimizer) first"
_MAX_DIMENSIONS = 64
_TENSOR, _NONE, _NOT_A_TENSOR, _NOT_DENSE, _BAD_SOURCE, _OVERLAPS, _OFFLOADED, _SHARDED = range(8)


class _Header(NamedTuple):
    state: int
    source: int = -1
    dtype: int = 0
    device_type: int = 0
    shape: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{DTYPES[self.dtype]} {list(self.shape)}"


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor is no more than its shape, dtype and bytes."""
    plain = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return plain and tensor.device.type in DEVICE_TYPES and tensor.ndim <= _MAX_DIMENSIONS


@entry_point
def broadcast_tensor(tensor: Tensor | None, src_rank: int, group: Group = None) -> Tensor:
    """`dist.broadcast`, where receivers may pass None instead of a buffer of the source's shape and
    dtype.

    `src_rank` is a global rank, and `group` defaults to the world. The source gets its own tensor
    back; a receiver gets its buffer, or a new tensor on its own device of the source's type. Two
    collectives and no pickle.
    """
    group = or_world(group)
    ranks = dist.get_process_group_ranks(group)
    source = _check(_exchange(_describe(tensor, src_rank), group), ranks)
    sending = dist.get_rank() == src_rank
    device = own_device(DEVICE_TYPES[source.device_type])
    if tensor is None:
        tensor = torch.empty(source.shape, dtype=DTYPES[source.dtype], device=device)
    if tensor.numel() == 0 or len(ranks) == 1:
        return tensor
    # Chosen by the source's device type, so that in a group with two back ends all ranks use the
    # same.
    wire = wire_device(group, device)
    direct = (
        tensor.device == wire
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    )
    if sending or direct:
        data = as_bytes(tensor).to(wire)
    else:
        data = torch.empty(tensor.nbytes, dtype=torch.uint8, device=wire)
    dist.broadcast(data, int(src_rank), group)
    if not sending and not direct:
        # An inference tensor can be written only in inference mode.
        with torch.inference_mode(tensor.is_inference()):
            tensor.detach().copy_(data.view(tensor.dtype).view(tensor.shape))
    return tensor


def _describe(tensor: object, src_rank: object) -> _Header:
    if not isinstance(src_rank, numbers.Integral):
        return _Header(_BAD_SOURCE)
    source = max(-(2**31), min(int(src_rank), 2**31))
    if not isinstance(tensor, Tensor):
        return _Header(_NONE if tensor is None else _NOT_A_TENSOR, source)
    if not is_dense(tensor):
        return _Header(_NOT_DENSE, source)
    if is_dtensor(tensor):
        return _Header(_SHARDED, source)
    if is_offloaded(tensor):
        return _Header(_OFFLOADED, source)
    expanded = any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride()))
    if expanded and tensor.numel() and dist.get_rank() != source:
        return _Header(_OVERLAPS, source)
    return _Header(
        _TENSOR,
        source,
        DTYPES.index(tensor.dtype),
        DEVICE_TYPES.index(tensor.device.type),
        tensor.shape,
    )


def _exchange(header: _Header, group: Group) -> list[_Header]:
    unused = [-1] * (_MAX_DIMENSIONS - len(header.shape))
    numbers = [
        header.state,
        header.source,
        header.dtype,
        header.device_type,
        *header.shape,
        *unused,
    ]
    (rows,) = all_gather([torch.tensor(numbers, device=wire_device(group))], group)
    return [
        _Header(state, source, dtype, device_type, tuple(size for size in shape if size >= 0))
        for state, source, dtype, device_type, *shape in rows.tolist()
    ]


def _check(headers: list[_Header], ranks: list[int]) -> _Header:
    """Returns the source's header. All ranks hold the same headers, so all raise the same error."""
    for rank, header in zip(ranks, headers):
        if header.state == _BAD_SOURCE:
            raise TypeError(f"rank {rank}: src_rank must be an integer")
        if header.state == _NOT_A_TENSOR:
            raise TypeError(f"rank {rank}: tensor must be a Tensor or None")
        if header.state == _NOT_DENSE:
            raise TypeError(
                f"rank {rank}: sparse, quantized, nested and meta tensors cannot be broadcast"
            )
        if header.state == _SHARDED:
            raise TypeError(
                f"rank {rank}: a DTensor cannot be broadcast; pass its to_local() or full_tensor()"
            )
        if header.state == _OFFLOADED:
            raise RuntimeError(f"rank {rank}: {OFFLOADED}")
        if header.state == _OVERLAPS:
            raise ValueError(f"rank {rank}: the buffer is expanded, so it cannot be written")
        if header.source != headers[0].source:
            raise ValueError(
                f"rank {rank}: src_rank is {header.source}, "
                f"but {headers[0].source} on rank {ranks[0]}"
            )
    if headers[0].source not in ranks:
        raise ValueError(
            f"src_rank {headers[0].source} is not among the group's global ranks {ranks}"
        )
    source = headers[ranks.index(headers[0].source)]
    if source.state == _NONE:
        raise ValueError(f"rank {source.source}: the source passed None instead of a tensor")
    for rank, header in zip(ranks, headers):
        if header.state == _TENSOR and (header.dtype, header.shape) != (source.dtype, source.shape):
            raise ValueError(f"rank {rank}: the buffer is {header}, but the source sends {source}")
    return source
