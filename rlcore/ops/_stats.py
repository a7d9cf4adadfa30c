"""Per-row statistics of a softmax, in float64: there are only a few per token."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ._kernels import RowStats, Transform
from ._tiles import LogitsTiles

_MAX_LOGIT = RowStats._fields.index("max_logit")


def empty_stats(tiles: LogitsTiles) -> Tensor:
    """Packed `RowStats` of rows that have seen no logit yet."""
    shape = (tiles.num_rows, len(RowStats._fields))
    stats = torch.zeros(shape, dtype=torch.float64, device=tiles.device)
    stats[:, _MAX_LOGIT] = -math.inf
    return stats


def rescale_to_global_max(stats: Tensor, transform: Transform) -> RowStats:
    """Takes every rank's packed stats, [ranks, rows, 3], each relative to that rank's own max.

    Returns the global max, [rows], and each rank's sums relative to it, [ranks, rows].
    """
    local = RowStats(*stats.unbind(2))
    if len(stats) == 1:
        return local._replace(max_logit=local.max_logit[0])
    max_logit = local.max_logit.amax(0)
    shift = transform(local.max_logit) - transform(max_logit)
    shift = shift.masked_fill(local.sum_exp == 0, 0)  # such a rank's max may be -inf
    rescale = shift.exp()
    return RowStats(
        max_logit=max_logit,
        sum_exp=local.sum_exp * rescale,
        sum_exp_shifted=(local.sum_exp_shifted + shift * local.sum_exp) * rescale,
    )
