"""The passes over a tile from each of two models, one program per row.

../_divergence.py derives them.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .._types import DivergenceGradient, Tile
from ._launch import kernel, launch
from ._tiles import _cap, _load_block

# Triton reads annotations as types of its own, so kernel parameters carry only those.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

_BLOCK = 2048
_WARPS = 8


@triton.jit
def _shift(capped, capped_max, scale):
    """z - max z with no lower bound, since the KL weighs it by the other model's probability."""
    return (capped - tl.where(capped_max == -float("inf"), 0.0, capped_max)) * scale


@triton.jit
def _log_ratio(a, b):
    """Exactly 0 for equal logits, -inf included, even if a product is fused into the difference."""
    return tl.where(a == b, 0.0, a - b)


@triton.jit
def _exp_gap(exp_a, exp_b, d):
    """exp_b - exp_a, where d = a - b. The series is that of expm1(-d)."""
    series = ((d * (1 / 720) - 1 / 120) * d + 1 / 24) * d - 1 / 6
    series = ((series * d + 0.5) * d - 1) * d
    return tl.where(tl.abs(d) < 0.25, exp_a * series, exp_b - exp_a)


@triton.jit
def _max_shift(old_max, capped_max, total, scale, softcap):
    """How far a new max moves the terms of a sum. While that is empty, its max may be -inf."""
    shift = (_cap(old_max, softcap).to(tl.float64) - capped_max.to(tl.float64)) * scale
    return tl.where(total == 0, 0.0, shift)


@triton.jit
def _sum(terms):
    return tl.sum(terms).to(tl.float64)


@kernel("p", "p_stride", "q", "q_stride", "width")
def _divergence_kernel(
    p, p_stride, p_scale, p_softcap, q, q_stride, q_scale, q_softcap, width, stats,
    BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    p += row * p_stride
    q += row * q_stride
    # The fields of `DivergenceStats`.
    stats += 8 * row
    p_max, q_max = tl.load(stats).to(tl.float32), tl.load(stats + 1).to(tl.float32)
    peak, tail = tl.load(stats + 2), tl.load(stats + 3)
    peak_ratio, tail_ratio = tl.load(stats + 4), tl.load(stats + 5)
    q_sum, gap = tl.load(stats + 6), tl.load(stats + 7)

    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x, y = _load_block(p, columns, width, 1), _load_block(q, columns, width, 1)

        # 1. Move the sums so far to the new maxima, as `move_to` does. Most blocks raise neither.
        new_p_max, new_q_max = tl.maximum(p_max, tl.max(x)), tl.maximum(q_max, tl.max(y))
        p_top, q_top = _cap(new_p_max, p_softcap), _cap(new_q_max, q_softcap)
        if (new_p_max > p_max) | (new_q_max > q_max):
            p_sum = peak + tail
            p_shift = _max_shift(p_max, p_top, p_sum, p_scale, p_softcap)
            q_shift = _max_shift(q_max, q_top, q_sum, q_scale, q_softcap)
            p_rescale, q_rescale = tl.exp(p_shift), tl.exp(q_shift)
            gap *= tl.minimum(p_rescale, q_rescale)
            gap += (q_rescale - p_rescale) * tl.where(p_shift < q_shift, q_sum, p_sum)
            peak_ratio += (p_shift - q_shift) * peak
            tail_ratio += (p_shift - q_shift) * tail
            if new_p_max > p_max:
                tail, tail_ratio = p_sum * p_rescale, (tail_ratio + peak_ratio) * p_rescale
                peak, peak_ratio = tl.zeros_like(peak), tl.zeros_like(peak_ratio)
            q_sum *= q_rescale
        p_max, q_max = new_p_max, new_q_max

        # 2. Add this block's terms.
        a = _shift(_cap(x, p_softcap), p_top, p_scale)
        b = _shift(_cap(y, q_softcap), q_top, q_scale)
        exp_a = tl.where(columns < width, tl.exp(a), 0.0)
        exp_b = tl.where(columns < width, tl.exp(b), 0.0)
        d = _log_ratio(a, b)
        ratio = tl.where(exp_a == 0, 0.0, exp_a * d)
        at_peak = x == p_max
        peak += _sum(tl.where(at_peak, exp_a, 0.0))
        tail += _sum(tl.where(at_peak, 0.0, exp_a))
        peak_ratio += _sum(tl.where(at_peak, ratio, 0.0))
        tail_ratio += _sum(tl.where(at_peak, 0.0, ratio))
        q_sum += _sum(exp_b)
        gap += _sum(_exp_gap(exp_a, exp_b, d))

    tl.debug_barrier()  # every warp has read the old statistics
    tl.store(stats, p_max.to(tl.float64))
    tl.store(stats + 1, q_max.to(tl.float64))
    tl.store(stats + 2, peak)
    tl.store(stats + 3, tail)
    tl.store(stats + 4, peak_ratio)
    tl.store(stats + 5, tail_ratio)
    tl.store(stats + 6, q_sum)
    tl.store(stats + 7, gap)


@kernel("student", "student_stride", "teacher", "teacher_stride", "width", "out", "out_stride")
def _divergence_gradient_kernel(
    student, student_stride, student_scale, student_softcap,
    teacher, teacher_stride, teacher_scale, teacher_softcap, width, coefficients, out, out_stride,
    REVERSE: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    student += row * student_stride
    teacher += row * teacher_stride
    out += row * out_stride
    # The fields of `DivergenceCoefficients`.
    coefficients += 6 * row
    student_top = _cap(tl.load(coefficients), student_softcap)
    teacher_top = _cap(tl.load(coefficients + 1), teacher_softcap)
    weight, centre = tl.load(coefficients + 2), tl.load(coefficients + 3)
    peak_floor, peak_centred = tl.load(coefficients + 4), tl.load(coefficients + 5)

    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        capped = _cap(_load_block(student, columns, width, 1), student_softcap)
        a = _shift(capped, student_top, student_scale)
        teacher_capped = _cap(_load_block(teacher, columns, width, 1), teacher_softcap)
        b = _shift(teacher_capped, teacher_top, teacher_scale)
        exp_a, centred = tl.exp(a), _log_ratio(a, b) - centre
        if REVERSE:
            gradient = exp_a * tl.where(exp_a > peak_floor, peak_centred, centred)
            gradient = tl.where(exp_a == 0, 0.0, gradient)
        else:
            gradient = -_exp_gap(exp_a, tl.exp(b + centre), centred)
        if student_softcap is not None:
            gradient *= 1 - capped * capped
        gradient = tl.where(weight == 0, 0.0, gradient * weight)
        if ADD:
            gradient += tl.load(out + columns, columns < width).to(tl.float32)
        tl.store(out + columns, gradient.to(out.dtype.element_ty), columns < width)


def _launch(jitted: Any, tiles: tuple[Tile, Tile], *arguments: Any, **constants: Any) -> None:
    """Passes what describes each tile, then their width, then `arguments`."""
    described: list[Any] = []
    for tile in tiles:
        scale, softcap = tile.transform.scale, tile.transform.softcap
        described += [tile.logits, tile.logits.stride(1), scale * (softcap or 1.0), softcap]
    _, rows, width = tiles[0].logits.shape
    launch(jitted, (rows,), *described, width, *arguments, warps=_WARPS, BLOCK=_BLOCK, **constants)


def accumulate_divergence(p: Tile, q: Tile, stats: Tensor) -> None:
    _launch(_divergence_kernel, (p, q), stats)


def write_divergence_gradient(
    student: Tile, teacher: Tile, gradient: DivergenceGradient, out: Tensor, add: bool
) -> None:
    _launch(
        _divergence_gradient_kernel,
        (student, teacher),
        *(gradient.coefficients, out, out.stride(0)),
        REVERSE=gradient.reverse,
        ADD=add,
    )
