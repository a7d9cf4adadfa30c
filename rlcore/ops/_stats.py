"""Per-row statistics of a softmax, in float64: there are only a few per token."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ._kernels import Transform
from ._source import Source


def initial_stats(source: Source) -> Tensor:
    stats = torch.zeros(source.rows, 3, dtype=torch.float64, device=source.device)
    stats[:, 0] = -math.inf
    return stats


def rescale(stats: Tensor, transform: Transform) -> tuple[Tensor, Tensor, Tensor]:
    """From [ranks, rows, 3]: the global max [rows], and each rank's mass and moment relative to it [ranks, rows]."""
    maxes, masses, moments = stats.unbind(2)
    if len(stats) == 1:
        return maxes[0], masses, moments
    top = maxes.amax(0)
    shift = (transform(maxes) - transform(top)).masked_fill(masses == 0, 0)
    decay = shift.exp()
    return top, masses * decay, (moments + shift * masses) * decay
