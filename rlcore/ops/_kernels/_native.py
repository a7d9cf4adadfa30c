"""The primitives in C++, for CPUs. The libraries have a plain C interface, so they do not depend on torch's version."""

import ctypes
import importlib.util

import torch
from torch import Tensor

from . import Tile

DEVICE_TYPES = ("cpu",)
_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


class _CTile(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("shape", ctypes.c_int64 * 3),
        ("strides", ctypes.c_int64 * 3),
        ("format", ctypes.c_int64),
        ("threads", ctypes.c_int64),
        ("live", ctypes.c_void_p),
        ("scale", ctypes.c_double),
        ("softcap", ctypes.c_double),
    )


def _open(variant: str) -> ctypes.CDLL | None:
    spec = importlib.util.find_spec(f"{__package__}._lib_{variant}")
    try:
        return ctypes.CDLL(spec.origin) if spec else None
    except OSError as error:
        raise ImportError(f"the native kernel does not load ({error}); reinstall rlcore on this machine") from error


def _best_library() -> ctypes.CDLL:
    portable = _open("portable")
    if portable is None:
        raise ImportError("the native kernel was not built; reinstall rlcore where there is a C++17 compiler")
    level = portable.cpu_level()
    return (level >= 2 and _open("avx512")) or (level >= 1 and _open("avx2")) or portable


_library = _best_library()


def _describe(tile: Tile, data: Tensor) -> _CTile:
    live = None if tile.live is None else tile.live.data_ptr()
    layout = (data.data_ptr(), tuple(data.shape), data.stride(), _FORMATS[data.dtype])
    return _CTile(*layout, torch.get_num_threads(), live, tile.transform.scale, tile.transform.softcap or 0)


def _call(name: str, tile: Tile, *arguments: Tensor | _CTile | int | None) -> None:
    def convert(argument: Tensor | _CTile | int | None) -> object:
        if isinstance(argument, Tensor):
            assert argument.is_contiguous()
            return ctypes.c_void_p(argument.data_ptr())
        if isinstance(argument, _CTile):
            return ctypes.byref(argument)
        return None if argument is None else ctypes.c_int64(argument)

    getattr(_library, name)(*map(convert, (_describe(tile, tile.logits), *arguments)))


def accumulate_stats(tile: Tile, floors: Tensor | None, entropy: bool, stats: Tensor) -> None:
    _call("accumulate_stats", tile, floors, entropy, stats)


def write_gradient(tile: Tile, out: Tensor, slopes: Tensor, plain: bool, columns: Tensor, values: Tensor) -> None:
    _call("write_gradient", tile, _describe(tile, out), slopes, plain, columns.shape[1], columns, values)


def accumulate_top(tile: Tile, first_id: int, keys: Tensor) -> None:
    _call("accumulate_top", tile, first_id, keys.shape[1], keys)


def accumulate_histogram(
    tile: Tile, maxes: Tensor | None, lows: Tensor, highs: Tensor, shift: int, negligible: float, bins: Tensor
) -> None:
    _call("accumulate_histogram", tile, maxes, lows, highs, shift, bins)
