"""Moves storages to the host and back. Tensors keep their identity, so every view of a flat buffer stays valid."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage


@dataclass
class _Record:
    size: int
    copy: Tensor | None = None  # kept for reuse, since pinning memory is slow
    away: bool = False
    zero: bool = False  # comes back as zeros, whatever `copy` holds


_records: weakref.WeakKeyDictionary[UntypedStorage, _Record] = weakref.WeakKeyDictionary()


def storages_of(tensors: Iterable[Tensor | None]) -> dict[UntypedStorage, torch.dtype]:
    return {tensor.untyped_storage(): tensor.dtype for tensor in tensors if tensor is not None and tensor.numel()}


def _view(storage: UntypedStorage, dtype: torch.dtype = torch.uint8) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def is_away(storage: UntypedStorage) -> bool:
    return storage in _records and _records[storage].away


def host_bytes(storage: UntypedStorage) -> tuple[int, int]:
    """The bytes that live on the host, and those only reserved there."""
    record = _records.get(storage)
    if record is None or record.copy is None:
        return 0, 0
    return (record.size, 0) if record.away and not record.zero else (0, record.size)


def all_zero(storage: UntypedStorage, dtype: torch.dtype) -> bool:
    return not torch.stack(_view(storage, dtype).aminmax()).any()


def release(storage: UntypedStorage, *, keep: bool = True) -> None:
    if not storage.resizable():
        warnings.warn("a tensor that shares memory with numpy or a file cannot be offloaded, and stays", stacklevel=1)
        return
    record = _records.setdefault(storage, _Record(storage.nbytes()))
    if record.away:
        record.zero |= not keep
        return
    if record.size != storage.nbytes():
        record.size, record.copy = storage.nbytes(), None
    if keep:
        if record.copy is None:
            record.copy = torch.empty(record.size, dtype=torch.uint8, device="cpu", pin_memory=storage.is_cuda)
        record.copy.copy_(_view(storage), non_blocking=True)  # the allocator frees in stream order
    record.away, record.zero = True, not keep
    storage.resize_(0)


def restore(storage: UntypedStorage) -> None:
    if not is_away(storage):
        return
    record = _records[storage]
    storage.resize_(record.size)
    if record.zero or record.copy is None:
        _view(storage).zero_()
    else:
        _view(storage).copy_(record.copy, non_blocking=True)
    record.away = False


def return_memory(device: torch.device) -> None:
    """Waits for the copies, and hands freed memory back to the driver, where another engine can have it."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
