"""Finds each row's floor: the lowest raw logit that top-k and top-p keep.

Soft cap and temperature preserve order, so one number per row describes the kept set, ties included. It comes from
candidates or from a radix search, which fixes eight bits of the floor per pass and histogram.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._distributed import all_reduce_sum, group_size
from ._kernels import _ordering
from ._problem import Problem
from ._source import Source

_MOST_CANDIDATES = 256  # beyond this, a histogram is the smaller message
_ROUNDS = {torch.bfloat16: 2, torch.float16: 3, torch.float32: 4}


def candidates_needed(problem: Problem) -> int:
    return problem.top_k if problem.top_k is not None and problem.top_k <= _MOST_CANDIDATES else 0


def find_floors(source: Source, problem: Problem, maxes: Tensor, keys: Tensor) -> Tensor:
    """float32 [rows], from the global maxima and the sorted global candidates."""
    floors = torch.full((source.rows,), -math.inf, dtype=torch.float32, device=source.device)
    if k := candidates_needed(problem):
        floors = _bound(keys[:, k - 1] >> 32, -math.inf)
    elif problem.top_k is not None:
        floors = _radix_search(source, problem, floors, None)
    if problem.top_p < 1:
        floors = _radix_search(source, problem, floors, maxes.float().contiguous())
    return floors


def _bound(ordered: Tensor, beyond: float) -> Tensor:
    value = _ordering.decode(ordered)
    return value.masked_fill(value.isnan(), beyond)  # the codes past the infinities are NaNs


def _radix_search(source: Source, problem: Problem, floors: Tensor, maxes: Tensor | None) -> Tensor:
    """Searches above `floors` for top-p's mass, or without `maxes` for top-k's count."""
    prefix = torch.full((source.rows,), -(2**31), dtype=torch.int64, device=source.device)
    lows, highs = floors, torch.full_like(floors, math.inf)
    # Together, weights this small hold at most half of the mass that top-p drops, so none of them is the floor.
    negligible = (1 - problem.top_p) / (2 * group_size(problem.group) * max(problem.columns, 1))
    missing = None
    for shift in (24, 16, 8, 0)[: _ROUNDS[source.dtype]]:
        bins = prefix.new_zeros(source.rows, 256)
        for rows, _, tile in source.tiles():
            peaks = None if maxes is None else maxes[rows]
            problem.kernels.accumulate_histogram(tile, peaks, lows[rows], highs[rows], shift, negligible, bins[rows])
        from_top = all_reduce_sum(bins, problem.group).flip(1).cumsum_(1)
        if missing is None:
            total = from_top[:, -1:]
            wanted = problem.top_k if maxes is None else (total.double() * problem.top_p).ceil().long()
            missing = total.clamp(max=wanted)  # type: ignore[arg-type]
        passed = (from_top < missing).sum(1, keepdim=True).clamp_(max=255)
        missing = missing - from_top.gather(1, (passed - 1).clamp_(min=0)) * (passed > 0)
        prefix += (255 - passed[:, 0]) << shift
        lows = torch.maximum(floors, _bound(prefix, -math.inf))
        highs = _bound(prefix + (1 << shift) - 1, math.inf)
    return lows
