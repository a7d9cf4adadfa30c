"""The primitives in Triton, one program per row. Selection has no kernel of its own and uses torch's top-k."""

import contextlib
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import Tile
from ._torch import accumulate_top as accumulate_top

DEVICE_TYPES = ("cuda", "cpu") if triton.knobs.runtime.interpret else ("cuda",)
BLOCK = 4096
WARPS = 8
MAX_REGISTERS = 128  # left to itself, the assembler spills a few to fit more programs on a multiprocessor

# Triton reads annotations as types of its own, so kernel parameters carry only `tl.constexpr`.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

# `inner` follows the token count, and specialising on it would recompile. Strides stay specialised for wide loads.
_kernel = triton.jit(do_not_specialize=["inner"], do_not_specialize_on_alignment=["live"])


@triton.jit
def _row_start(base, row, inner, outer_stride, inner_stride):
    return base + (row // inner) * outer_stride + (row % inner) * inner_stride


@triton.jit
def _is_live(live, row):
    if live is None:
        return row >= 0
    else:
        return tl.load(live + row) != 0


@triton.jit
def _squash(x, softcap):
    """tanh(x / softcap), or x. The series keeps the relative precision of small arguments."""
    if softcap is None:
        return x
    else:
        u = x / softcap
        s = tl.minimum(u * u, 1.0)
        series = ((-5.704933962e-03 * s + 2.063904187e-02) * s - 5.373970187e-02) * s + 1.333144205e-01
        series = (series * s - 3.333328194e-01) * s * u + u
        decay = tl.exp(-2 * tl.abs(u))
        size = 1 - 2 * decay / (1 + decay)
        return tl.where(tl.abs(u) < 0.625, series, tl.where(u < 0, -size, size))


@triton.jit
def _gap(squashed, peak, unit):
    gap = (squashed - tl.where(peak == -float("inf"), 0.0, peak)) * unit
    return tl.where(gap < -200.0, -200.0, gap)  # finite, and still NaN for NaN


@_kernel
def _stats_kernel(
    logits, live, inner, width, outer_stride, inner_stride, column_stride, unit, softcap,
    floors, stats, ENTROPY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if _is_live(live, row):
        logits = _row_start(logits, row, inner, outer_stride, inner_stride)
        top = tl.load(stats + 3 * row).to(tl.float32)
        mass = tl.load(stats + 3 * row + 1)
        moment = tl.load(stats + 3 * row + 2)
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            x = tl.load(logits + columns.to(tl.int64) * column_stride, columns < width, -float("inf")).to(tl.float32)
            new_top = tl.maximum(top, tl.max(x))
            peak = _squash(new_top, softcap)
            shift = _gap(_squash(top, softcap), peak, unit)
            decay = tl.exp(shift).to(tl.float64)
            gap = _gap(_squash(x, softcap), peak, unit)
            weight = tl.where(columns < width, tl.exp(gap), 0.0)
            if floors is not None:
                weight = tl.where(x < tl.load(floors + row), 0.0, weight)
            if ENTROPY:
                moment = (moment + shift.to(tl.float64) * mass) * decay + tl.sum(weight * gap).to(tl.float64)
            mass = mass * decay + tl.sum(weight).to(tl.float64)
            top = new_top
        tl.debug_barrier()  # every warp has read the old statistics
        tl.store(stats + 3 * row, top.to(tl.float64))
        tl.store(stats + 3 * row + 1, mass)
        tl.store(stats + 3 * row + 2, moment)


@_kernel
def _gradient_kernel(
    logits, live, inner, width, outer_stride, inner_stride, column_stride, unit, softcap,
    out, out_outer_stride, out_inner_stride, slopes, picks, pick_columns, pick_values,
    PLAIN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    readable = tl.where(_is_live(live, row), width, 0)
    logits = _row_start(logits, row, inner, outer_stride, inner_stride)
    out = _row_start(out, row, inner, out_outer_stride, out_inner_stride)
    slopes += 5 * row
    peak = _squash(tl.load(slopes), softcap)
    floor, everywhere = tl.load(slopes + 1), tl.load(slopes + 2)
    kept, kept_per_gap = tl.load(slopes + 3), tl.load(slopes + 4)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(logits + columns.to(tl.int64) * column_stride, columns < readable, 0.0).to(tl.float32)
        squashed = _squash(x, softcap)
        gap = _gap(squashed, peak, unit)
        slope = everywhere if PLAIN else everywhere + tl.where(x < floor, 0.0, kept + kept_per_gap * gap)
        gradient = tl.exp(gap) * slope
        if softcap is not None:
            gradient *= 1 - squashed * squashed
        tl.store(out + columns, tl.where(columns < readable, gradient, 0.0).to(out.dtype.element_ty), columns < width)
    tl.debug_barrier()  # the picks overwrite what other warps stored
    for first in range(0, picks, 128):
        slots = first + tl.arange(0, 128)
        column = tl.load(pick_columns + row * picks + slots, slots < picks, -1)
        value = tl.load(pick_values + row * picks + slots, slots < picks, 0.0)
        tl.store(out + column, value.to(out.dtype.element_ty), (column >= 0) & (column < readable))


@_kernel
def _histogram_kernel(
    logits, live, inner, width, outer_stride, inner_stride, column_stride, unit, softcap,
    maxes, lows, highs, shift, negligible, bins, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if _is_live(live, row):
        logits = _row_start(logits, row, inner, outer_stride, inner_stride)
        low, high = tl.load(lows + row), tl.load(highs + row)
        lumped = tl.zeros([BLOCK], tl.int64)  # most of a real vocabulary, which so needs no atomics
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            x = tl.load(logits + columns.to(tl.int64) * column_stride, columns < width, 0.0).to(tl.float32)
            inside = (columns < width) & (x >= low) & (x <= high)
            if maxes is None:
                mass = tl.full([BLOCK], 1, tl.int64)
            else:
                weight = tl.exp(_gap(_squash(x, softcap), _squash(tl.load(maxes + row), softcap), unit))
                mass = (tl.where(weight <= 2.0, weight, 0.0) * 1099511627776.0).to(tl.int64)  # MASS_UNIT
                lumped += tl.where(inside & (weight < negligible), mass, 0)
                inside &= weight >= negligible
            words = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
            digits = ((words ^ ((words >> 31) | -2147483648)) >> shift) & 255
            tl.atomic_add(bins + 256 * row + digits, mass, inside, sem="relaxed")
        tl.atomic_add(bins + 256 * row, tl.sum(lumped), sem="relaxed")


def _launch(kernel: Any, tile: Tile, *arguments: Any, block: int = BLOCK) -> None:
    logits, transform = tile.logits, tile.transform
    outer, inner, width = logits.shape
    unit = transform.scale * (transform.softcap or 1.0)
    common = (logits, tile.live, inner, width, *logits.stride(), unit, transform.softcap)
    with torch.cuda.device(logits.device) if logits.is_cuda else contextlib.nullcontext():
        kernel[(outer * inner,)](
            *common, *arguments, BLOCK=block, num_warps=WARPS, maxnreg=MAX_REGISTERS, enable_fp_fusion=True
        )


def accumulate_stats(tile: Tile, floors: Tensor | None, entropy: bool, stats: Tensor) -> None:
    _launch(_stats_kernel, tile, floors, stats, entropy)


def write_gradient(tile: Tile, out: Tensor, slopes: Tensor, plain: bool, columns: Tensor, values: Tensor) -> None:
    _launch(_gradient_kernel, tile, out, *out.stride()[:2], slopes, columns.shape[1], columns, values, plain)


def accumulate_histogram(
    tile: Tile, maxes: Tensor | None, lows: Tensor, highs: Tensor, shift: int, negligible: float, bins: Tensor
) -> None:
    _launch(_histogram_kernel, tile, maxes, lows, highs, shift, negligible, bins, block=BLOCK // 4)
