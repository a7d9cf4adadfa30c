"""The primitives in Triton, one program per row. Selection has no kernel and uses torch's top-k."""

import contextlib
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import Tile
from ._torch import accumulate_top as accumulate_top

NAME = "triton"
DEVICE_TYPES = ("cuda", "cpu") if triton.knobs.runtime.interpret else ("cuda",)
BLOCK = 4096
WARPS = 8
# Left to itself, the assembler spills a few registers to fit more programs on a multiprocessor.
MAX_REGISTERS = 128

# Triton reads annotations as types of its own, so kernel parameters carry only `tl.constexpr`.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

# `inner` follows the token count, and specialising on it would recompile.
# Strides stay specialised, for wide loads.
_kernel = triton.jit(do_not_specialize=["inner"], do_not_specialize_on_alignment=["mask"])


@triton.jit
def _row_start(base, row, inner, outer_stride, inner_stride):
    return base + (row // inner) * outer_stride + (row % inner) * inner_stride


@triton.jit
def _is_scored(mask, row):
    if mask is None:
        return row >= 0  # always true, with the type of the other branch
    else:
        return tl.load(mask + row) != 0


@triton.jit
def _cap(x, softcap):
    """tanh(x / softcap), or x. Times the kernels' `scale`, that is the scaled logit."""
    if softcap is None:
        return x
    else:
        u = x / softcap
        # The series keeps the relative precision of small arguments.
        s = tl.minimum(u * u, 1.0)
        series = (-5.704933962e-03 * s + 2.063904187e-02) * s - 5.373970187e-02
        series = series * s + 1.333144205e-01
        series = (series * s - 3.333328194e-01) * s * u + u
        decay = tl.exp(-2 * tl.abs(u))
        size = 1 - 2 * decay / (1 + decay)
        return tl.where(tl.abs(u) < 0.625, series, tl.where(u < 0, -size, size))


@triton.jit
def _shifted(capped, capped_max, scale):
    """z - max z, kept finite so that exp(shifted) * shifted is 0 at -inf. NaN stays NaN."""
    # While a row is all -inf, subtracting its max would give NaN.
    shifted = (capped - tl.where(capped_max == -float("inf"), 0.0, capped_max)) * scale
    return tl.where(shifted < -200.0, -200.0, shifted)


@_kernel
def _stats_kernel(
    logits, mask, inner, width, outer_stride, inner_stride, column_stride, scale, softcap,
    thresholds, stats, ENTROPY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if _is_scored(mask, row):
        logits = _row_start(logits, row, inner, outer_stride, inner_stride)
        # The fields of `RowStats`.
        max_logit = tl.load(stats + 3 * row).to(tl.float32)
        sum_exp = tl.load(stats + 3 * row + 1)
        sum_exp_shifted = tl.load(stats + 3 * row + 2)
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            addresses = logits + columns.to(tl.int64) * column_stride
            x = tl.load(addresses, columns < width, -float("inf")).to(tl.float32)

            # 1. Find the new max, and how far it moves the sums so far.
            new_max = tl.maximum(max_logit, tl.max(x))
            capped_max = _cap(new_max, softcap)
            shift = _shifted(_cap(max_logit, softcap), capped_max, scale)
            rescale = tl.exp(shift).to(tl.float64)

            # 2. Add this block's terms.
            shifted = _shifted(_cap(x, softcap), capped_max, scale)
            exps = tl.where(columns < width, tl.exp(shifted), 0.0)
            if thresholds is not None:
                exps = tl.where(x < tl.load(thresholds + row), 0.0, exps)
            if ENTROPY:
                moved = (sum_exp_shifted + shift.to(tl.float64) * sum_exp) * rescale
                sum_exp_shifted = moved + tl.sum(exps * shifted).to(tl.float64)
            sum_exp = sum_exp * rescale + tl.sum(exps).to(tl.float64)
            max_logit = new_max
        tl.debug_barrier()  # every warp has read the old statistics
        tl.store(stats + 3 * row, max_logit.to(tl.float64))
        tl.store(stats + 3 * row + 1, sum_exp)
        tl.store(stats + 3 * row + 2, sum_exp_shifted)


@_kernel
def _gradient_kernel(
    logits, mask, inner, width, outer_stride, inner_stride, column_stride, scale, softcap,
    out, out_outer_stride, out_inner_stride, coefficients, num_targets, target_columns, target_grads,
    SOFTMAX_ONLY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    readable = tl.where(_is_scored(mask, row), width, 0)  # a masked row is only written, with zeros
    logits = _row_start(logits, row, inner, outer_stride, inner_stride)
    out = _row_start(out, row, inner, out_outer_stride, out_inner_stride)
    # The fields of `Coefficients`.
    coefficients += 5 * row
    capped_max = _cap(tl.load(coefficients), softcap)
    threshold = tl.load(coefficients + 1)
    softmax = tl.load(coefficients + 2)
    kept = tl.load(coefficients + 3)
    entropy = tl.load(coefficients + 4)

    # 1. Write every column as if it were no target.
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        addresses = logits + columns.to(tl.int64) * column_stride
        x = tl.load(addresses, columns < readable, 0.0).to(tl.float32)
        capped = _cap(x, softcap)
        shifted = _shifted(capped, capped_max, scale)
        factor = softmax if SOFTMAX_ONLY else softmax + tl.where(x < threshold, 0.0, kept + entropy * shifted)
        gradient = tl.exp(shifted) * factor
        if softcap is not None:
            gradient *= 1 - capped * capped
        gradient = tl.where(columns < readable, gradient, 0.0)
        tl.store(out + columns, gradient.to(out.dtype.element_ty), columns < width)

    # 2. Overwrite the targets, once the other warps have stored theirs.
    tl.debug_barrier()
    for first in range(0, num_targets, 128):
        slots = first + tl.arange(0, 128)
        column = tl.load(target_columns + row * num_targets + slots, slots < num_targets, -1)
        value = tl.load(target_grads + row * num_targets + slots, slots < num_targets, 0.0)
        tl.store(out + column, value.to(out.dtype.element_ty), (column >= 0) & (column < readable))


@_kernel
def _histogram_kernel(
    logits, mask, inner, width, outer_stride, inner_stride, column_stride, scale, softcap,
    max_logits, lows, highs, bit_shift, negligible, bins, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if _is_scored(mask, row):
        logits = _row_start(logits, row, inner, outer_stride, inner_stride)
        low, high = tl.load(lows + row), tl.load(highs + row)
        # Most of a real vocabulary is negligible. Summed here, it needs no atomics.
        negligible_sums = tl.zeros([BLOCK], tl.int64)
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            addresses = logits + columns.to(tl.int64) * column_stride
            x = tl.load(addresses, columns < width, 0.0).to(tl.float32)
            inside = (columns < width) & (x >= low) & (x <= high)
            if max_logits is None:
                amounts = tl.full([BLOCK], 1, tl.int64)
            else:
                capped = _cap(x, softcap)
                capped_max = _cap(tl.load(max_logits + row), softcap)
                exps = tl.exp(_shifted(capped, capped_max, scale))
                finite = tl.where(exps <= 2.0, exps, 0.0)  # NaN has no integer
                amounts = (finite * 1099511627776.0).to(tl.int64)  # FIXED_POINT_ONE
                negligible_sums += tl.where(inside & (exps < negligible), amounts, 0)
                inside &= exps >= negligible
            # As `_ordering.digit`.
            words = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
            digits = ((words ^ ((words >> 31) | -2147483648)) >> bit_shift) & 255
            tl.atomic_add(bins + 256 * row + digits, amounts, inside, sem="relaxed")
        tl.atomic_add(bins + 256 * row, tl.sum(negligible_sums), sem="relaxed")


def _launch(kernel: Any, tile: Tile, *arguments: Any, block: int = BLOCK) -> None:
    """Passes the first line of each kernel's parameters, which describes the tile, then `arguments`."""
    logits, transform = tile.logits, tile.transform
    outer, inner, width = logits.shape
    scale = transform.scale * (transform.softcap or 1.0)
    common = (logits, tile.mask, inner, width, *logits.stride(), scale, transform.softcap)
    # Triton launches on the current device, whichever one holds the tensors.
    with torch.cuda.device(logits.device) if logits.is_cuda else contextlib.nullcontext():
        kernel[(outer * inner,)](
            *common,
            *arguments,
            BLOCK=block,
            num_warps=WARPS,
            maxnreg=MAX_REGISTERS,
            enable_fp_fusion=True,
        )


def accumulate_stats(tile: Tile, thresholds: Tensor | None, entropy: bool, stats: Tensor) -> None:
    _launch(_stats_kernel, tile, thresholds, stats, entropy)


def write_gradient(
    tile: Tile,
    out: Tensor,
    coefficients: Tensor,
    softmax_only: bool,
    target_columns: Tensor,
    target_grads: Tensor,
) -> None:
    outer_stride, inner_stride, _ = out.stride()
    targets = (target_columns.shape[1], target_columns, target_grads)
    _launch(_gradient_kernel, tile, out, outer_stride, inner_stride, coefficients, *targets, softmax_only)


def accumulate_histogram(
    tile: Tile,
    max_logits: Tensor | None,
    lows: Tensor,
    highs: Tensor,
    bit_shift: int,
    negligible: float,
    bins: Tensor,
) -> None:
    arguments = (max_logits, lows, highs, bit_shift, negligible, bins)
    _launch(_histogram_kernel, tile, *arguments, block=BLOCK // 4)
