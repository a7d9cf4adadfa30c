"""The primitives as chunked tensor code, for any device."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from . import _divergence, _ordering
from ._rows import finish_softmax as finish_softmax
from ._rows import logits_gradient as logits_gradient
from ._rows import truncate_candidates as truncate_candidates
from ._types import (
    FIXED_POINT_ONE,
    Coefficients,
    DivergenceCoefficients,
    DivergenceGradient,
    DivergenceStats,
    LogitsGradient,
    RowStats,
    Scan,
    SparseMatrix,
    Tile,
)

NAME = "torch"
DEVICE_TYPES = None
_CPU_CHUNK_ELEMENTS = 1 << 20
_GPU_CHUNK_ELEMENTS = 1 << 24


def _slices(rows: Tensor, width: int, most_elements: int | None = None) -> Iterator[slice]:
    """Cuts `rows` into chunks, where each row makes `width` elements of a temporary."""
    elements = _CPU_CHUNK_ELEMENTS if rows.is_cpu else _GPU_CHUNK_ELEMENTS
    size = max(1, min(elements, most_elements or elements) // max(width, 1))
    return (slice(start, start + size) for start in range(0, len(rows), size))


def _chunks(tile: Tile) -> Iterator[tuple[Tensor, tuple[Tensor, Tensor], Tensor]]:
    """Yields flat row numbers, the same as an index into the tile, and those rows in float32."""
    outer, inner, columns = tile.logits.shape
    all_rows = torch.arange(outer * inner, device=tile.logits.device)
    if tile.mask is not None and all_rows.is_cpu:  # elsewhere, dropping rows would be a host sync
        all_rows = all_rows[tile.mask]
    for chunk in _slices(all_rows, columns, tile.most_elements):
        rows = all_rows[chunk]
        index = (rows // inner, rows % inner)
        logits = tile.logits[index].float()
        if tile.mask is not None:
            logits.masked_fill_(~tile.mask[rows, None], 0)
        yield rows, index, logits


def _shifted(tile: Tile, logits: Tensor, max_logits: Tensor, lowest: float = -200) -> Tensor:
    """z - max z, by default kept finite so that exp(shifted) * shifted is 0 at a logit of -inf."""
    scale, softcap = tile.transform.scale, tile.transform.softcap
    if softcap is None:
        # While a row is all -inf, subtracting its max would give NaN.
        shifted = logits - max_logits.masked_fill(max_logits.isneginf(), 0)[:, None]
    else:
        shifted = torch.tanh(logits / softcap) - torch.tanh(max_logits / softcap)[:, None]
        scale *= softcap
    return shifted.mul_(scale).clamp_(min=lowest)


def accumulate_scan(tile: Tile, targets: Tensor, entropy: bool, scan: Scan) -> None:
    accumulate_kept(tile, None, entropy, scan.stats)
    gather_targets(tile, targets, scan.target_logits)
    if scan.top_keys.shape[1]:
        accumulate_candidates(tile, scan)


def gather_targets(tile: Tile, targets: Tensor, target_logits: Tensor) -> None:
    """Gathers for every target and keeps those in the tile: filtering first would be a
    host sync.
    """
    outer, inner, width = tile.logits.shape
    columns = targets - tile.first_id
    clamped = columns.clamp(0, width - 1)
    found = tile.logits.gather(2, clamped.view(outer, inner, targets.shape[1]))
    torch.where(
        clamped == columns, found.view(columns.shape).float(), target_logits, out=target_logits
    )


def accumulate_candidates(tile: Tile, scan: Scan) -> None:
    ids = torch.arange(
        tile.first_id, tile.first_id + tile.logits.shape[2], device=tile.logits.device
    )
    for rows, _, logits in _chunks(tile):
        old = scan.top_keys[rows]
        keys = torch.cat([old, _ordering.pack(logits, ids)], 1)
        scan.top_keys[rows], scan.spilled[rows] = _ordering.merge_candidates(
            keys, old.shape[1], old.amin(1, keepdim=True), scan.spilled[rows, None]
        )
        del keys  # or it would sit beside the next chunk's


def accumulate_kept(tile: Tile, thresholds: Tensor | None, entropy: bool, stats: Tensor) -> None:
    for rows, _, logits in _chunks(tile):
        # 1. Move the sums so far to the new max.
        old = RowStats(*stats[rows].unbind(1))
        max_logit = torch.maximum(old.max_logit, logits.amax(1))
        shift = tile.transform(old.max_logit) - tile.transform(max_logit)
        shift = shift.masked_fill(old.sum_exp == 0, 0)
        sum_exp = old.sum_exp * shift.exp()
        sum_exp_shifted = (old.sum_exp_shifted + shift * old.sum_exp) * shift.exp()

        # 2. Add this tile's terms.
        shifted = _shifted(tile, logits, max_logit.float())
        exps = shifted.exp()
        if thresholds is not None:
            exps.masked_fill_(logits < thresholds[rows, None], 0)
        if entropy:
            sum_exp_shifted += shifted.mul_(exps).sum(1)
        stats[rows] = torch.stack(RowStats(max_logit, sum_exp + exps.sum(1), sum_exp_shifted), 1)


def write_gradient(tile: Tile, gradient: LogitsGradient, out: Tensor) -> None:
    width, softcap = tile.logits.shape[2], tile.transform.softcap
    for rows, index, logits in _chunks(tile):
        row = Coefficients(*gradient.coefficients[rows, :, None].unbind(1))
        shifted = _shifted(tile, logits, row.max_logit[:, 0])
        factor = row.softmax
        if not gradient.softmax_only:
            factor = row.kept + row.entropy * shifted
            factor = row.softmax + factor.masked_fill_(logits < row.threshold, 0)
        if softcap is not None:
            factor = factor * (1 - torch.tanh(logits / softcap).square())

        # A spare column takes the targets outside the tile: filtering them would be a host sync.
        values = logits.new_empty(len(rows), width + 1)
        torch.mul(shifted.exp_(), factor, out=values[:, :width])
        columns = gradient.targets[rows] - tile.first_id
        columns = columns.masked_fill((columns < 0) | (columns > width), width)
        values.scatter_(1, columns, gradient.target_grads[rows])
        out[index] = values[:, :width].to(out.dtype)
    if tile.mask is not None:
        out.masked_fill_(~tile.mask.view(*out.shape[:2], 1), 0)


def _log_ratio(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).masked_fill_(a == b, 0)  # both may be -inf


def _exp_gap(exp_a: Tensor, exp_b: Tensor, log_ratio: Tensor) -> Tensor:
    """exp_b - exp_a, without cancelling."""
    return torch.where(log_ratio.abs() < 1, log_ratio.neg().expm1_().mul_(exp_a), exp_b - exp_a)


def accumulate_divergence(p: Tile, q: Tile, stats: Tensor) -> None:
    for (rows, _, x), (_, _, y) in zip(_chunks(p), _chunks(q)):
        # 1. Move the sums so far to the new maxima.
        old = DivergenceStats(*stats[rows].unbind(1))
        p_max, q_max = torch.maximum(old.p_max, x.amax(1)), torch.maximum(old.q_max, y.amax(1))
        old = _divergence.move_to(old, p_max, q_max, p.transform, q.transform)

        # 2. Add this tile's terms.
        a = _shifted(p, x, p_max.float(), -math.inf)
        b = _shifted(q, y, q_max.float(), -math.inf)
        log_ratio, exp_a, exp_b = _log_ratio(a, b), a.exp_(), b.exp_()
        ratio = (exp_a * log_ratio).masked_fill_(exp_a == 0, 0)
        at_peak = x == p_max.float()[:, None]
        new = old._replace(
            peak=old.peak + exp_a.where(at_peak, 0).sum(1),
            tail=old.tail + exp_a.masked_fill(at_peak, 0).sum(1),
            peak_ratio=old.peak_ratio + ratio.where(at_peak, 0).sum(1),
            tail_ratio=old.tail_ratio + ratio.masked_fill(at_peak, 0).sum(1),
            q_sum=old.q_sum + exp_b.sum(1),
            gap=old.gap + _exp_gap(exp_a, exp_b, log_ratio).sum(1),
        )
        stats[rows] = torch.stack(new, 1)


def write_divergence_gradient(
    student: Tile, teacher: Tile, gradient: DivergenceGradient, out: Tensor, add: bool
) -> None:
    softcap = student.transform.softcap
    for (rows, _, x), (_, _, y) in zip(_chunks(student), _chunks(teacher)):
        row = DivergenceCoefficients(*gradient.coefficients[rows, :, None].unbind(1))
        a = _shifted(student, x, row.student_max[:, 0], -math.inf)
        b = _shifted(teacher, y, row.teacher_max[:, 0], -math.inf)
        centred, exp_a = _log_ratio(a, b).sub_(row.centre), a.exp_()
        if gradient.reverse:
            values = torch.where(exp_a > row.peak_floor, row.peak_centred, centred).mul_(exp_a)
            values.masked_fill_(exp_a == 0, 0)
        else:
            values = _exp_gap(exp_a, b.add_(row.centre).exp_(), centred).neg_()
        if softcap is not None:
            values *= 1 - torch.tanh(x / softcap).square()
        values.mul_(row.weight).masked_fill_(row.weight == 0, 0)
        out[rows] = (values.add_(out[rows]) if add else values).to(out.dtype)


def draw_columns(
    tile: Tile, max_logits: Tensor, thresholds: Tensor | None, fractions: Tensor
) -> Tensor:
    columns = torch.zeros_like(fractions, dtype=torch.int64)
    for rows, _, logits in _chunks(tile):
        exps = _shifted(tile, logits, max_logits[rows]).exp_()
        if thresholds is not None:
            exps.masked_fill_(logits < thresholds[rows, None], 0)
        so_far = exps.cumsum(1, dtype=torch.float64)
        columns[rows] = torch.searchsorted(so_far, fractions[rows, None] * so_far[:, -1:])[:, 0]
    return columns.clamp_(max=tile.logits.shape[2] - 1)  # a row of NaNs searches past the end


def accumulate_histogram(
    tile: Tile,
    max_logits: Tensor | None,
    lows: Tensor,
    highs: Tensor,
    bit_shift: int,
    negligible: float,
    bins: Tensor,
) -> None:
    for rows, _, logits in _chunks(tile):
        amounts = (logits >= lows[rows, None]) & (logits <= highs[rows, None])
        if max_logits is not None:
            amounts = _shifted(tile, logits, max_logits[rows]).exp_() * amounts * FIXED_POINT_ONE
            amounts.nan_to_num_(0, 0, 0)  # NaN has no integer
        bins[rows] = bins[rows].scatter_add_(1, _ordering.digit(logits, bit_shift), amounts.long())


def sampled_product(hidden: Tensor, weight: Tensor, columns: Tensor) -> Tensor:
    clamped = columns.clamp(0, len(weight) - 1)
    products = torch.empty_like(columns, dtype=torch.float32)
    for rows in _slices(columns, columns.shape[1] * weight.shape[1]):
        products[rows] = (weight[clamped[rows]].float() @ hidden[rows, :, None].float())[..., 0]
    return products.masked_fill_(clamped != columns, math.nan)


def add_sparse_product(total: Tensor, left: SparseMatrix, right: Tensor) -> None:
    rows, slots = left.rows.unique_consecutive(return_inverse=True)
    sums = total[rows].float()
    for part in _slices(slots, right.shape[1]):
        sums.index_add_(0, slots[part], left.values[part, None] * right[left.columns[part]])
    total[rows] = sums.to(total.dtype)
