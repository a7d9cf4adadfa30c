"""The primitives in C++, for CPUs. Those that cost little there are tensor code.

The libraries have a plain C interface, so they do not depend on torch's version.
"""

import ctypes
import importlib.util

import torch
from torch import Tensor

from . import _torch
from ._rows import finish_softmax as finish_softmax
from ._rows import logits_gradient as logits_gradient
from ._rows import truncate_candidates as truncate_candidates
from ._torch import draw_columns as draw_columns
from ._types import DivergenceGradient, LogitsGradient, Scan, SparseMatrix, Tile

NAME = "native"
DEVICE_TYPES = ("cpu",)
_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


class _CTile(ctypes.Structure):
    """`Tile` in csrc/kernels.cpp."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("shape", ctypes.c_int64 * 3),
        ("strides", ctypes.c_int64 * 3),
        ("first_id", ctypes.c_int64),
        ("format", ctypes.c_int64),
        ("threads", ctypes.c_int64),
        ("mask", ctypes.c_void_p),
        ("scale", ctypes.c_double),
        ("softcap", ctypes.c_double),
    )


class _CMatrix(ctypes.Structure):
    """`Matrix` in csrc/sparse.h."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("shape", ctypes.c_int64 * 2),
        ("row_stride", ctypes.c_int64),
        ("format", ctypes.c_int64),
    )


_Argument = Tensor | ctypes.Structure | int | None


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
        raise ImportError(
            "the native kernel was not built; reinstall rlcore where there is a C++17 compiler"
        )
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
        first_id=tile.first_id,
        format=_FORMATS[data.dtype],
        threads=torch.get_num_threads(),
        mask=None if tile.mask is None else tile.mask.data_ptr(),
        scale=tile.transform.scale,
        softcap=tile.transform.softcap or 0,
    )


def _matrix(data: Tensor) -> _CMatrix:
    return _CMatrix(data.data_ptr(), tuple(data.shape), data.stride(0), _FORMATS[data.dtype])


def _to_c(argument: _Argument) -> object:
    if isinstance(argument, Tensor):
        assert argument.is_contiguous()
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, ctypes.Structure):
        return ctypes.byref(argument)
    return None if argument is None else ctypes.c_int64(argument)


def _call(name: str, *arguments: _Argument) -> None:
    getattr(_library, name)(*map(_to_c, arguments))


def accumulate_scan(tile: Tile, targets: Tensor, entropy: bool, scan: Scan) -> None:
    wanted = (targets.shape[1], targets, scan.target_logits)
    candidates = (scan.top_keys.shape[1], scan.top_keys, scan.spilled)
    _call(
        "accumulate_scan", _describe(tile, tile.logits), entropy, scan.stats, *wanted, *candidates
    )


def accumulate_kept(tile: Tile, thresholds: Tensor, entropy: bool, stats: Tensor) -> None:
    _call("accumulate_kept", _describe(tile, tile.logits), thresholds, stats)


def write_gradient(tile: Tile, gradient: LogitsGradient, out: Tensor) -> None:
    written = (
        out if out.dtype == tile.logits.dtype else torch.empty_like(out, dtype=tile.logits.dtype)
    )
    tiles = (_describe(tile, tile.logits), _describe(tile, written))
    targets = (gradient.targets.shape[1], gradient.targets, gradient.target_grads)
    _call("write_gradient", *tiles, gradient.coefficients, gradient.softmax_only, *targets)
    if written is not out:
        out.copy_(written)


def accumulate_divergence(p: Tile, q: Tile, stats: Tensor) -> None:
    _call("accumulate_divergence", _describe(p, p.logits), _describe(q, q.logits), stats)


def write_divergence_gradient(
    student: Tile, teacher: Tile, gradient: DivergenceGradient, out: Tensor, add: bool
) -> None:
    tiles = (_describe(student, student.logits), _describe(teacher, teacher.logits))
    _call("write_divergence_gradient", *tiles, *gradient, _matrix(out), add)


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
    _call(
        "accumulate_histogram",
        _describe(tile, tile.logits),
        max_logits,
        lows,
        highs,
        bit_shift,
        bins,
    )


def sampled_product(hidden: Tensor, weight: Tensor, columns: Tensor) -> Tensor:
    if hidden.stride(1) != 1 or weight.stride(1) != 1:
        return _torch.sampled_product(hidden, weight, columns)
    products = torch.empty_like(columns, dtype=torch.float32)
    threads = torch.get_num_threads()
    _call(
        "sampled_product",
        _matrix(hidden),
        _matrix(weight),
        columns.shape[1],
        columns,
        products,
        threads,
    )
    return products


def add_sparse_product(total: Tensor, left: SparseMatrix, right: Tensor) -> None:
    if right.stride(1) != 1:
        return _torch.add_sparse_product(total, left, right)
    _call(
        "add_sparse_product",
        _matrix(total),
        len(left.values),
        *left,
        _matrix(right),
        torch.get_num_threads(),
    )


def few_rows_product(input: Tensor, weight: Tensor) -> Tensor:
    """input @ weight.T for contiguous float32. Only this back end has it."""
    outputs, width = weight.shape
    out = input.new_empty(*input.shape[:-1], outputs)
    # Decoding calls this four times a layer, so it goes without `_call`'s conversions.
    _library.few_rows_product(
        ctypes.c_void_p(input.data_ptr()),
        ctypes.c_int64(input.numel() // width),
        ctypes.c_void_p(weight.data_ptr()),
        ctypes.c_int64(outputs),
        ctypes.c_int64(width),
        ctypes.c_void_p(out.data_ptr()),
        ctypes.c_int64(torch.get_num_threads()),
    )
    return out


def write_transpose(out: Tensor, matrix: Tensor) -> Tensor:
    """out = matrix.T, for contiguous 16-bit values. Only this back end has it."""
    _call("transpose", matrix, *matrix.shape, out, torch.get_num_threads())
    return out


def rms_norm(input: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Over the last dimension of contiguous float32, on one thread. Only this back end has it."""
    out, width = torch.empty_like(input), weight.numel()
    _library.rms_norm(
        ctypes.c_void_p(input.data_ptr()),
        ctypes.c_int64(input.numel() // width),
        ctypes.c_void_p(weight.data_ptr()),
        ctypes.c_int64(width),
        ctypes.c_double(eps),
        ctypes.c_void_p(out.data_ptr()),
    )
    return out
