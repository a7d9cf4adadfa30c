"""Moves storages to the host and back.

Tensors keep their identity, so every view of a flat buffer stays valid.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .._memory import owns_storage

_SMALLEST_PIECE = 1 << 20


@dataclass
class _HostCopy:
    size: int
    # They are kept for reuse, since pinning is slow.
    pieces: list[Tensor] = field(default_factory=list)
    away: bool = False
    zero: bool = False  # comes back as zeros, whatever the host copy holds


class HostBytes(NamedTuple):
    used: int
    reserved: int


_host_copies: weakref.WeakKeyDictionary[UntypedStorage, _HostCopy] = weakref.WeakKeyDictionary()


def storages_of(tensors: Iterable[Tensor | None]) -> dict[UntypedStorage, torch.dtype]:
    """Leaves out tensors that have no data of their own, which so stay on the device."""
    plain = (
        tensor
        for tensor in tensors
        if tensor is not None and tensor.numel() and owns_storage(tensor)
    )
    return {tensor.untyped_storage(): tensor.dtype for tensor in plain}


def is_away(storage: UntypedStorage) -> bool:
    return storage in _host_copies and _host_copies[storage].away


def host_bytes(storage: UntypedStorage) -> HostBytes:
    record = _host_copies.get(storage)
    if record is None or not record.pieces:
        return HostBytes(used=0, reserved=0)
    if record.away and not record.zero:
        return HostBytes(used=record.size, reserved=0)
    return HostBytes(used=0, reserved=record.size)


def all_zero(storage: UntypedStorage, dtype: torch.dtype) -> bool:
    return not torch.stack(_view(storage, dtype).aminmax()).any()


def release_storage(storage: UntypedStorage, *, keep: bool = True) -> None:
    if not storage.resizable():
        warnings.warn(
            "a tensor that shares memory with numpy or a file cannot be offloaded, and stays",
            stacklevel=1,
        )
        return
    record = _host_copies.setdefault(storage, _HostCopy(storage.nbytes()))
    if record.away:
        record.zero |= not keep
        return
    if record.size != storage.nbytes():
        record.size, record.pieces = storage.nbytes(), []
    if keep:
        record.pieces = record.pieces or [
            torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=storage.is_cuda)
            for size in piece_sizes(record.size)
        ]
        for on_host, on_device in _pairs(storage, record):
            on_host.copy_(on_device, non_blocking=True)  # the allocator frees in stream order
    record.away, record.zero = True, not keep
    storage.resize_(0)


def restore_storage(storage: UntypedStorage) -> None:
    if not is_away(storage):
        return
    record = _host_copies[storage]
    storage.resize_(record.size)
    if record.zero:
        _view(storage).zero_()
    else:
        for on_host, on_device in _pairs(storage, record):
            on_device.copy_(on_host, non_blocking=True)
    record.away = False


def piece_sizes(total: int) -> list[int]:
    """Torch rounds each pinned allocation up to a power of two.

    So all pieces but a small last one are such powers.
    """
    sizes, rest = [], total
    while rest > max(_SMALLEST_PIECE, total // 64):
        sizes.append(1 << (rest.bit_length() - 1))
        rest -= sizes[-1]
    return [*sizes, rest] if rest else sizes


def return_memory(device: torch.device) -> None:
    """Waits for the copies, and hands freed memory back to the driver, where another engine can
    have it.
    """
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()


def _view(storage: UntypedStorage, dtype: torch.dtype = torch.uint8) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def _pairs(storage: UntypedStorage, record: _HostCopy) -> Iterable[tuple[Tensor, Tensor]]:
    return zip(record.pieces, _view(storage).split([len(piece) for piece in record.pieces]))
