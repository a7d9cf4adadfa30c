"""A tensor's memory: large buffers, its bytes, and whether it has been offloaded."""

import ctypes
import functools
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def empty_large(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On a CPU, faulting in small pages costs more than the math, so this asks for huge ones."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -tensor.data_ptr() % _HUGE_PAGE
        length = (tensor.nbytes - skip) // _HUGE_PAGE * _HUGE_PAGE
        _libc().madvise(
            ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE
        )
    return tensor


def owns_storage(tensor: Tensor) -> bool:
    """Wrapper subclasses, such as Transformer Engine's FP8 tensors, keep their data in other
    tensors.
    """
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def is_offloaded(tensor: Tensor) -> bool:
    """By rlcore, or by a framework that empties storages in the same way."""
    return owns_storage(tensor) and tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat uint8 view, of a copy unless `tensor` is contiguous.

    Every back end moves bytes; not so every dtype.
    """
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)
