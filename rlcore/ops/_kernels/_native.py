"""The primitives in C++, for CPUs.

The libraries have a plain C interface, so they do not depend on torch's version.
"""

import ctypes
import importlib.util

import torch
from torch import Tensor

from . import Tile

NAME = "native"
DEVICE_TYPES = ("cpu",)
_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


class _CTile(ctypes.Structure):
    """`Tile` in csrc/kernels.cpp."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("shape", ctypes.c_int64 * 3),
        ("strides", ctypes.c_int64 * 3),
        ("format", ctypes.c_int64),
        ("threads", ctypes.c_int64),
        ("mask", ctypes.c_void_p),
        ("scale", ctypes.c_double),
        ("softcap", ctypes.c_double),
    )


def _open(variant: str) -> ctypes.CDLL | None:
    spec = importlib.util.find_spec(f"{__package__}._lib_{variant}")
    try:
        return ctypes.CDLL(spec.origin) if spec else None
    except OSError as error:
        message = f"the native kernel does not load ({error}); reinstall rlcore on this machine"
        raise ImportError(message) from error


def _best_library() -> ctypes.CDLL:
    portable = _open("portable")
    if portable is None:
        raise ImportError("the native kernel was not built; reinstall rlcore where there is a C++17 compiler")
    level = portable.cpu_level()
    for variant, needed_level in (("avx512", 2), ("avx2", 1)):
        if level >= needed_level and (library := _open(variant)) is not None:
            return library
    return portable


_library = _best_library()


def _describe(tile: Tile, data: Tensor) -> _CTile:
    """`data` is the tile's logits, or their gradient."""
    return _CTile(
        data=data.data_ptr(),
        shape=tuple(data.shape),
        strides=data.stride(),
        format=_FORMATS[data.dtype],
        threads=torch.get_num_threads(),
        mask=None if tile.mask is None else tile.mask.data_ptr(),
        scale=tile.transform.scale,
        softcap=tile.transform.softcap or 0,
    )


def _to_c(argument: Tensor | _CTile | int | None) -> object:
    if isinstance(argument, Tensor):
        assert argument.is_contiguous()
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, _CTile):
        return ctypes.byref(argument)
    return None if argument is None else ctypes.c_int64(argument)


def _call(name: str, tile: Tile, *arguments: Tensor | _CTile | int | None) -> None:
    function = getattr(_library, name)
    function(_to_c(_describe(tile, tile.logits)), *map(_to_c, arguments))


def accumulate_stats(tile: Tile, thresholds: Tensor | None, entropy: bool, stats: Tensor) -> None:
    _call("accumulate_stats", tile, thresholds, entropy, stats)


def write_gradient(
    tile: Tile,
    out: Tensor,
    coefficients: Tensor,
    softmax_only: bool,
    target_columns: Tensor,
    target_grads: Tensor,
) -> None:
    targets = (target_columns.shape[1], target_columns, target_grads)
    _call("write_gradient", tile, _describe(tile, out), coefficients, softmax_only, *targets)


def accumulate_top(tile: Tile, first_id: int, keys: Tensor) -> None:
    _call("accumulate_top", tile, first_id, keys.shape[1], keys)


def accumulate_histogram(
    tile: Tile,
    max_logits: Tensor | None,
    lows: Tensor,
    highs: Tensor,
    bit_shift: int,
    negligible: float,
    bins: Tensor,
) -> None:
    # `negligible` saves atomics, and here each row belongs to one thread.
    _call("accumulate_histogram", tile, max_logits, lows, highs, bit_shift, bins)
