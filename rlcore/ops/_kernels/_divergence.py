"""KL(p || q) from running sums over two rows of logits, and its gradient, in float64 tensor code.

Let a and b be the shifted logits of p and q, d = a - b, and Sp and Sq the sums of their exps. Then

    KL = m - log(Sp / Sq),    where m = sum of exp(a) d / Sp

Two cancellations would ruin that in float32, and `DivergenceStats` has sums against each.

- Between nearly equal models both terms are of order d, and KL of order d squared. The rounding of
  Sp and Sq would swamp it. So the kernels also sum the gap Sq - Sp term by term, as
  exp(a) expm1(-d), and log(Sq / Sp) is log1p(gap / Sp).
- The gradient for p's scaled logits is p (d - m). Where one column has nearly all of p, m is nearly
  that column's d. So the sums keep the peak, the columns at p's max, apart from the tail, and the
  peak's d - m follows from the tail without a subtraction of the two.

The gradient for q's scaled logits is q - p, which is the same gap, between the normalised rows.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ._types import DivergenceCoefficients, DivergenceStats, Transform

# A peak gets a gradient of its own if the tail's exps sum to less than this. A kernel knows it by
# an exp above `_PEAK_FLOOR`, which leaves room for logits that are recomputed and round otherwise.
_LIGHT_TAIL, _PEAK_FLOOR = 0.1, 0.3


def empty_stats(rows: int, device: torch.device) -> Tensor:
    """Packed `DivergenceStats` of rows that have seen no logit yet."""
    stats = torch.zeros(rows, len(DivergenceStats._fields), dtype=torch.float64, device=device)
    stats[:, :2] = -math.inf
    return stats


def move_to(
    stats: DivergenceStats, p_max: Tensor, q_max: Tensor, p_form: Transform, q_form: Transform
) -> DivergenceStats:
    """The same sums, relative to maxima that are at least as high."""
    p_sum = stats.peak + stats.tail
    # A max may be -inf while its sum is empty.
    p_shift = (p_form(stats.p_max) - p_form(p_max)).masked_fill(p_sum == 0, 0)
    q_shift = (q_form(stats.q_max) - q_form(q_max)).masked_fill(stats.q_sum == 0, 0)
    p_rescale, q_rescale = p_shift.exp(), q_shift.exp()
    peak_ratio = stats.peak_ratio + (p_shift - q_shift) * stats.peak
    tail_ratio = stats.tail_ratio + (p_shift - q_shift) * stats.tail
    overtaken = stats.p_max < p_max
    return DivergenceStats(
        p_max=p_max,
        q_max=q_max,
        peak=stats.peak.masked_fill(overtaken, 0),
        tail=torch.where(overtaken, p_sum, stats.tail) * p_rescale,
        peak_ratio=peak_ratio.masked_fill(overtaken, 0),
        tail_ratio=torch.where(overtaken, tail_ratio + peak_ratio, tail_ratio) * p_rescale,
        q_sum=stats.q_sum * q_rescale,
        # The old gap takes the smaller factor, and so does its rounding error.
        gap=stats.gap * torch.minimum(p_rescale, q_rescale)
        + (q_rescale - p_rescale) * torch.where(p_shift < q_shift, stats.q_sum, p_sum),
    )


def add_ranks(stats: Tensor, p_form: Transform, q_form: Transform) -> Tensor:
    """From every rank's packed stats, [ranks, rows, 8], those of the whole rows."""
    if len(stats) == 1:
        return stats[0]
    maxima = stats[..., :2].amax(0)
    moved = move_to(DivergenceStats(*stats.unbind(2)), maxima[:, 0], maxima[:, 1], p_form, q_form)
    return torch.cat([maxima, torch.stack(moved[2:], 2).sum(0)], 1)


def _log_sum_ratio(stats: DivergenceStats, p_sum: Tensor) -> Tensor:
    """log(Sq / Sp). Far from 0, it is the gap that cancels."""
    relative_gap = stats.gap / p_sum
    return torch.where(relative_gap.abs() < 0.5, relative_gap.log1p(), (stats.q_sum / p_sum).log())


def divergence(packed: Tensor) -> Tensor:
    """float32 [rows]."""
    stats = DivergenceStats(*packed.unbind(1))
    p_sum = stats.peak + stats.tail
    mean_ratio = (stats.peak_ratio + stats.tail_ratio) / p_sum
    return (mean_ratio + _log_sum_ratio(stats, p_sum)).clamp_(min=0).float()


def coefficients(packed: Tensor, grad: Tensor, reverse: bool) -> Tensor:
    """Packed `DivergenceCoefficients`, for an upstream gradient that includes the scale.

    The student is p if `reverse`, and else q.
    """
    stats = DivergenceStats(*packed.unbind(1))
    p_sum = stats.peak + stats.tail
    if reverse:
        has_peak = (stats.peak == 1) & (stats.tail < _LIGHT_TAIL)
        row = DivergenceCoefficients(
            student_max=stats.p_max,
            teacher_max=stats.q_max,
            weight=(grad / p_sum).masked_fill_(grad == 0, 0),
            centre=(stats.peak_ratio + stats.tail_ratio) / p_sum,
            peak_floor=torch.full_like(p_sum, math.inf).masked_fill_(has_peak, _PEAK_FLOOR),
            peak_centred=(stats.peak_ratio * stats.tail - stats.tail_ratio) / p_sum,
        )
    else:
        unused = torch.zeros_like(p_sum)
        row = DivergenceCoefficients(
            student_max=stats.q_max,
            teacher_max=stats.p_max,
            weight=(grad / stats.q_sum).masked_fill_(grad == 0, 0),
            centre=_log_sum_ratio(stats, p_sum),
            peak_floor=unused,
            peak_centred=unused,
        )
    return torch.stack(row, 1).float()
