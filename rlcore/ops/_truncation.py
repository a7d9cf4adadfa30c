"""Finds each row's threshold: the lowest raw logit that top-k and top-p keep.

Soft cap and temperature preserve order, so one number per row describes the kept set, ties
included. For a small k the candidates give it, with the sums. Otherwise a radix search finds it,
without a sort.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._distributed import all_gather, all_reduce_sum, group_size
from ._kernels import _ordering
from ._kernels._types import FIXED_POINT_ONE, HISTOGRAM_BINS, RowStats, Scan, Truncation
from ._options import Options
from ._tiles import LogitsTiles, empty_stats

_MOST_CANDIDATES = 256  # beyond this, a histogram is the smaller message
# The bytes of a float32, from the top, that it takes to tell a dtype's values apart.
_BIT_SHIFTS = {torch.bfloat16: (24, 16), torch.float16: (24, 16, 8), torch.float32: (24, 16, 8, 0)}


def candidates_needed(options: Options) -> int:
    """How many of its best logits each rank sends along for top-k."""
    if options.top_k is None or options.top_k > _MOST_CANDIDATES:
        return 0
    return options.top_k


def needs_search(options: Options) -> bool:
    """Whether the logits are read more than once."""
    return options.truncated and not candidates_needed(options)


def truncate(tiles: LogitsTiles, options: Options, scan: Scan) -> Truncation:
    """From every rank's stats and the sorted candidates of the whole vocabulary."""
    if top_k := candidates_needed(options):
        return options.kernels.truncate_candidates(scan, top_k, options.top_p, options.transform)
    thresholds = torch.full(
        (tiles.tokens.num_rows,), -math.inf, dtype=torch.float32, device=tiles.device
    )
    if options.top_k is not None:
        thresholds, _ = _radix_search(tiles, options, thresholds, max_logits=None)
    if options.top_p < 1:  # on what top-k left
        max_logits = RowStats(*scan.stats.unbind(2)).max_logit.amax(0)
        thresholds, kept = _radix_search(tiles, options, thresholds, max_logits.float())
        if not options.entropy:  # the search has summed all that is needed
            stats = RowStats(
                max_logits, kept.double() / FIXED_POINT_ONE, torch.zeros_like(max_logits)
            )
            return Truncation(thresholds, torch.stack(stats, 1)[None])
    return Truncation(thresholds, sum_kept(tiles, options, thresholds))


def sum_kept(tiles: LogitsTiles, options: Options, thresholds: Tensor) -> Tensor:
    """Another pass and all-gather, for each rank's packed stats of the kept logits."""
    stats = empty_stats(tiles)
    for rows, tile in tiles:
        options.kernels.accumulate_kept(tile, thresholds[rows], options.entropy, stats[rows])
    (all_stats,) = all_gather([stats], options.group)
    return all_stats


def _decode(codes: Tensor, beyond: float) -> Tensor:
    logits = _ordering.decode(codes)
    return logits.masked_fill(logits.isnan(), beyond)  # the codes past the infinities are NaNs


def _radix_search(
    tiles: LogitsTiles, options: Options, lowest: Tensor, max_logits: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The threshold of top-p among the logits from `lowest` up, or without `max_logits` of top-k.

    Each round fixes one more byte of the threshold's `_ordering` code. Top-k counts logits, where
    top-p sums their exp(shifted). That count or sum over the kept logits is returned too.
    """
    prefix = torch.full_like(lowest, -(2**31), dtype=torch.int64)
    lows, highs = lowest, torch.full_like(lowest, math.inf)
    # Terms this small add up to at most half of what top-p drops, so none is the threshold.
    negligible = (1 - options.top_p) / (
        2 * group_size(options.group) * max(options.local_vocab_size, 1)
    )
    needed = None  # how much the kept logits must supply
    supplied = torch.zeros_like(prefix[:, None])  # by those above `highs`
    last_bin = HISTOGRAM_BINS - 1
    for bit_shift in _BIT_SHIFTS[tiles.dtype]:
        # 1. Each rank bins its own logits in that range by their next byte.
        bins = prefix.new_zeros(len(prefix), HISTOGRAM_BINS)
        for rows, tile in tiles:
            row_max = None if max_logits is None else max_logits[rows]
            options.kernels.accumulate_histogram(
                tile, row_max, lows[rows], highs[rows], bit_shift, negligible, bins[rows]
            )

        # 2. After one all-reduce, all ranks hold the same running sums, from the highest bin down.
        from_top = all_reduce_sum(bins, options.group).flip(1).cumsum_(1)
        if needed is None:
            total = from_top[:, -1:]
            if max_logits is None:
                needed = total.clamp(max=options.top_k)
            else:
                needed = total.clamp(max=(total.double() * options.top_p).ceil().long())

        # 3. The bins that fall short are kept whole. The threshold lies in the next one.
        whole_bins = (from_top < needed - supplied).sum(1, keepdim=True).clamp_(max=last_bin)
        kept = supplied + from_top.gather(1, whole_bins)
        supplied = supplied + from_top.gather(1, (whole_bins - 1).clamp_(min=0)) * (whole_bins > 0)

        # 4. Narrow the range to that bin.
        prefix += (last_bin - whole_bins[:, 0]) << bit_shift
        lows = torch.maximum(lowest, _decode(prefix, beyond=-math.inf))
        highs = _decode(prefix + (1 << bit_shift) - 1, beyond=math.inf)
    return lows, kept[:, 0]
