"""The passes over a tile, one program per row."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import _torch as tensor_code
from .._types import LogitsGradient, Scan, Tile
from ._launch import kernel, launch
from ._select import encode, finish_selection, select_from_block, start_selection

# Triton reads annotations as types of its own, so kernel parameters carry only those.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

_BLOCK = 4096
_WARPS = 8
_LEAST_ROOM, _MOST_ROOM = 512, 1024  # for selection; a program holds that many keys in registers

_LAYOUT = ("logits", "width", "outer_stride", "inner_stride", "column_stride")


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


@triton.jit
def _load_block(logits, columns, width, column_stride):
    return tl.load(
        logits + columns.to(tl.int64) * column_stride, columns < width, -float("inf")
    ).to(tl.float32)


@kernel(*_LAYOUT)
def _scan_kernel(
    logits, mask, inner, width, outer_stride, inner_stride, column_stride, first_id, scale, softcap,
    thresholds, stats, targets, target_logits, num_targets, top_keys, spills, k, room,
    ENTROPY: tl.constexpr, ROOM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Without `targets` it gathers nothing, and without `room` it selects nothing."""
    row = tl.program_id(0).to(tl.int64)
    if _is_scored(mask, row):
        logits = _row_start(logits, row, inner, outer_stride, inner_stride)
        # The fields of `RowStats`.
        max_logit = tl.load(stats + 3 * row).to(tl.float32)
        sum_exp = tl.load(stats + 3 * row + 1)
        if ENTROPY:
            sum_exp_shifted = tl.load(stats + 3 * row + 2)
        if room is not None:
            held, floor = start_selection(top_keys + row * k, k, room + row * ROOM, ROOM)
            spilled = tl.load(spills + row).to(tl.int32)

        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            x = _load_block(logits, columns, width, column_stride)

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

            # 3. Pick its candidates while it is still in registers.
            if room is not None:
                held, floor, spilled = select_from_block(
                    x,
                    first_id + columns,
                    columns < width,
                    room + row * ROOM,
                    held,
                    k,
                    floor,
                    spilled,
                    ROOM,
                )

        tl.debug_barrier()  # every warp has read the old statistics
        tl.store(stats + 3 * row, max_logit.to(tl.float64))
        tl.store(stats + 3 * row + 1, sum_exp)
        if ENTROPY:
            tl.store(stats + 3 * row + 2, sum_exp_shifted)
        if room is not None:
            spilled = finish_selection(
                top_keys + row * k, k, room + row * ROOM, held, floor, spilled, ROOM
            )
            tl.store(spills + row, spilled.to(tl.int64))
        if targets is not None:
            for first in range(0, num_targets, 128):
                slots = first + tl.arange(0, 128)
                column = (
                    tl.load(targets + row * num_targets + slots, slots < num_targets, -1) - first_id
                )
                found = (column >= 0) & (column < width)
                value = tl.load(logits + tl.where(found, column, 0) * column_stride, found)
                tl.store(target_logits + row * num_targets + slots, value.to(tl.float32), found)


@triton.jit
def _kept_exps(logits, columns, width, column_stride, scale, softcap, capped_max, threshold):
    x = _load_block(logits, columns, width, column_stride)
    exps = tl.exp(_shifted(_cap(x, softcap), capped_max, scale))
    return tl.where((columns < width) & (x >= threshold), exps, 0.0)


@triton.jit
def _invert(weights, fraction):
    """The first index whose running sum reaches a fraction of the whole, and how far into its
    weight that is.
    """
    indices = tl.arange(0, weights.shape[0])
    # A parallel sum may creep up across zeros, and an index of weight 0 must never be drawn.
    so_far = tl.where(weights > 0, tl.cumsum(weights, 0), 0.0)
    point = fraction * tl.max(so_far)
    index = tl.min(tl.where((weights > 0) & (so_far >= point), indices, weights.shape[0] - 1))
    beyond = tl.sum(tl.where(indices == index, (so_far - point) / weights, 0.0))
    return index, 1 - beyond


@kernel(*_LAYOUT)
def _draw_kernel(
    logits, mask, inner, width, outer_stride, inner_stride, column_stride, first_id, scale, softcap,
    max_logits, thresholds, fractions, drawn, BLOCKS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits = _row_start(logits, row, inner, outer_stride, inner_stride)
    capped_max = _cap(tl.load(max_logits + row), softcap)
    threshold = -float("inf") if thresholds is None else tl.load(thresholds + row)

    # 1. Draw a block by its sum.
    sums = tl.zeros([BLOCKS], tl.float64)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        exps = _kept_exps(
            logits, columns, width, column_stride, scale, softcap, capped_max, threshold
        )
        sums = tl.where(tl.arange(0, BLOCKS) * BLOCK == start, tl.sum(exps).to(tl.float64), sums)
    block, fraction = _invert(sums, tl.load(fractions + row))

    # 2. Read it again, and draw a column.
    columns = block * BLOCK + tl.arange(0, BLOCK)
    exps = _kept_exps(logits, columns, width, column_stride, scale, softcap, capped_max, threshold)
    column, _ = _invert(exps.to(tl.float64), fraction)
    # A broken row finds none.
    tl.store(drawn + row, tl.minimum(block * BLOCK + column, width - 1).to(tl.int64))


@kernel(*_LAYOUT, "out", "out_outer_stride", "out_inner_stride")
def _gradient_kernel(
    logits, mask, inner, width, outer_stride, inner_stride, column_stride, first_id, scale, softcap,
    out, out_outer_stride, out_inner_stride, coefficients, num_targets, targets, target_grads,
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
        factor = (
            softmax
            if SOFTMAX_ONLY
            else softmax + tl.where(x < threshold, 0.0, kept + entropy * shifted)
        )
        gradient = tl.exp(shifted) * factor
        if softcap is not None:
            gradient *= 1 - capped * capped
        gradient = tl.where(columns < readable, gradient, 0.0)
        tl.store(out + columns, gradient.to(out.dtype.element_ty), columns < width)

    # 2. Overwrite the targets, once the other warps have stored theirs.
    tl.debug_barrier()
    for first in range(0, num_targets, 128):
        slots = first + tl.arange(0, 128)
        column = tl.load(targets + row * num_targets + slots, slots < num_targets, -1) - first_id
        value = tl.load(target_grads + row * num_targets + slots, slots < num_targets, 0.0)
        tl.store(out + column, value.to(out.dtype.element_ty), (column >= 0) & (column < readable))


@kernel(*_LAYOUT)
def _histogram_kernel(
    logits, mask, inner, width, outer_stride, inner_stride, column_stride, first_id, scale, softcap,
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
            x = _load_block(logits, columns, width, column_stride)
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
            digits = ((encode(x) ^ -2147483648) >> bit_shift) & 255  # as `_ordering.digit`
            tl.atomic_add(bins + 256 * row + digits, amounts, inside, sem="relaxed")
        tl.atomic_add(bins + 256 * row, tl.sum(negligible_sums), sem="relaxed")


def _launch(jitted: Any, tile: Tile, *arguments: Any, **constants: Any) -> None:
    """Passes the first line of each kernel's parameters, which describes the tile, then
    `arguments`.
    """
    logits, transform = tile.logits, tile.transform
    outer, inner, width = logits.shape
    scale = transform.scale * (transform.softcap or 1.0)
    common = (
        logits,
        tile.mask,
        inner,
        width,
        *logits.stride(),
        tile.first_id,
        scale,
        transform.softcap,
    )
    launch(jitted, (outer * inner,), *common, *arguments, warps=_WARPS, **constants)


def accumulate_scan(tile: Tile, targets: Tensor, entropy: bool, scan: Scan) -> None:
    rows, k = scan.top_keys.shape
    room, room_size = None, min(_MOST_ROOM, max(_LEAST_ROOM, 4 * triton.next_power_of_2(k)))
    if 2 * k > room_size:
        tensor_code.accumulate_candidates(tile, scan)
    elif k:
        room = scan.top_keys.new_empty(rows, room_size)
    _launch(
        _scan_kernel,
        tile,
        *(None, scan.stats),
        *(targets, scan.target_logits, targets.shape[1]),
        *(scan.top_keys, scan.spilled, k, room),
        ENTROPY=entropy,
        ROOM=room_size,
        # Selection needs registers of its own for each column.
        BLOCK=_BLOCK if room is None else _BLOCK // 2,
    )


def accumulate_kept(tile: Tile, thresholds: Tensor, entropy: bool, stats: Tensor) -> None:
    no_targets, no_selection = (None, None, 0), (None, None, 0, None)
    _launch(
        _scan_kernel,
        tile,
        thresholds,
        stats,
        *no_targets,
        *no_selection,
        ENTROPY=entropy,
        ROOM=0,
        BLOCK=_BLOCK,
    )


def write_gradient(tile: Tile, gradient: LogitsGradient, out: Tensor) -> None:
    outer_stride, inner_stride, _ = out.stride()
    _launch(
        _gradient_kernel,
        tile,
        *(out, outer_stride, inner_stride, gradient.coefficients),
        *(gradient.targets.shape[1], gradient.targets, gradient.target_grads),
        SOFTMAX_ONLY=gradient.softmax_only,
        BLOCK=_BLOCK,
    )


def draw_columns(
    tile: Tile, max_logits: Tensor, thresholds: Tensor | None, fractions: Tensor
) -> Tensor:
    drawn = torch.empty_like(fractions, dtype=torch.int64)
    block = _BLOCK // 2  # it is summed in float64
    blocks = max(32, triton.next_power_of_2(triton.cdiv(tile.logits.shape[2], block)))
    _launch(
        _draw_kernel,
        tile,
        max_logits,
        thresholds,
        fractions.contiguous(),
        drawn,
        BLOCKS=blocks,
        BLOCK=block,
    )
    return drawn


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
    _launch(_histogram_kernel, tile, *arguments, BLOCK=_BLOCK // 4)
