"""From tiles of logits to per-token results that every rank shares."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._distributed import all_gather, group_size
from ._kernels import _ordering
from ._problem import Problem
from ._source import Source
from ._stats import initial_stats, rescale
from ._truncation import candidates_needed, find_floors

_MASKED = -(2**62)  # stands for the target of a masked position, when ranks compare targets


class Summary(NamedTuple):
    """All that backward needs beside the logits. Masses are sums of exp(z - max z)."""

    ids: Tensor  # [rows, K]
    picked: Tensor  # [rows, K] raw logits at `ids`; NaN for an id that is out of range
    max: Tensor  # [rows, 1], as are the rest
    mass: Tensor
    floor: Tensor
    kept_mass: Tensor
    mean_gap: Tensor  # the mean of z - max z under the truncated distribution


class Outputs(NamedTuple):
    logprobs: Tensor
    untruncated: Tensor
    entropy: Tensor  # [rows, 1]
    logits: Tensor


def summarize(source: Source, problem: Problem, targets: Tensor | int) -> tuple[Summary, Tensor]:
    """Scores `targets` [rows, K], or an int's worth of top ids. Also returns each rank's kept mass, [ranks, rows]."""
    ids = (
        targets if isinstance(targets, Tensor) else torch.empty(source.rows, 0, dtype=torch.int64, device=source.device)
    )
    top = 0 if isinstance(targets, Tensor) else targets
    if source.live is not None:
        ids = ids.masked_fill(~source.live[:, None], _MASKED)
    stats, picked, keys = _first_pass(source, problem, ids, max(top, candidates_needed(problem)))
    stats, picked, keys = _exchange(source, problem, ids, top, stats, picked, keys)
    if top:
        picked, ids = _ordering.unpack(keys[:, :top])
    maxes, masses, moments = rescale(stats, problem.transform)
    mass = kept_mass = masses.sum(0)
    if problem.truncated:
        floors, kept = find_floors(source, problem, maxes, keys), initial_stats(source)
        for rows, _, tile in source.tiles():
            problem.kernels.accumulate_stats(tile, floors[rows], problem.entropy, kept[rows])
        _, masses, moments = rescale(all_gather([kept], problem.group)[0], problem.transform)
        kept_mass = masses.sum(0)
    else:
        floors = torch.full_like(mass, -math.inf)
    per_row = (maxes, mass, floors, kept_mass, moments.sum(0) / kept_mass)
    return Summary(ids, picked, *(value[:, None] for value in per_row)), masses


def outputs(summary: Summary, problem: Problem) -> Outputs:
    logits = problem.transform(summary.picked.double())
    gaps = logits - problem.transform(summary.max)
    log_mass = summary.mass.log()
    logprobs = untruncated = (gaps - log_mass).clamp_(max=0)
    if problem.truncated:
        log_mass = summary.kept_mass.log()
        logprobs = (gaps - log_mass).clamp_(max=0)
        logprobs.masked_fill_((summary.picked < summary.floor) & ~logprobs.isnan(), -math.inf)
    return Outputs(logprobs, untruncated, log_mass - summary.mean_gap, logits)


def _first_pass(source: Source, problem: Problem, ids: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    stats = initial_stats(source)
    picked = torch.full(ids.shape, math.nan, dtype=torch.float32, device=source.device)
    keys = ids.new_full((source.rows, k), _ordering.NO_KEY)
    for rows, first, tile in source.tiles():
        problem.kernels.accumulate_stats(tile, None, problem.entropy and not problem.truncated, stats[rows])
        if k:
            problem.kernels.accumulate_top(tile, problem.start + first, keys[rows])
        wanted = ids[rows] - (problem.start + first)
        columns = wanted.clamp(0, tile.logits.shape[2] - 1)
        found = tile.logits.gather(2, columns.view(*tile.logits.shape[:2], ids.shape[1])).view(columns.shape)
        torch.where(columns == wanted, found.float(), picked[rows], out=picked[rows])
    return stats, picked, keys


def _exchange(
    source: Source, problem: Problem, ids: Tensor, top: int, stats: Tensor, picked: Tensor, keys: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The one collective. Returns every rank's stats, the picked logits and the sorted global keys.

    The message has a row for every position and carries the targets, so ranks that were given different targets or
    masks find out, instead of hanging or mixing tokens up.
    """
    spans = [[problem.start, problem.columns]]
    if group_size(problem.group) == 1:
        stats = stats[None]
    else:
        live = ids.new_ones(source.rows, 1) if source.live is None else source.live[:, None].long()
        parts = [stats, picked, keys, torch.cat([live, ids * live], 1)]
        if source.positions is not None:
            parts = [
                part.new_zeros(source.tokens, part.shape[1]).index_copy_(0, source.positions, part) for part in parts
            ]
        span = torch.stack([ids.new_full((), value) for value in spans[0]])
        *parts, all_spans = all_gather([*parts, span], problem.group)
        if ids.is_cpu:
            spans = all_spans.tolist()
            if len(differing := (parts[3] != parts[3][0]).any(2).nonzero()):
                rank, position = differing[0].tolist()
                raise ValueError(f"ranks 0 and {rank} of the group have different targets or masks at token {position}")
        if source.positions is not None:
            parts = [part[:, source.positions] for part in parts]
        stats, all_picked, all_keys, claims = parts
        offsets = ids - all_spans[:, :1, None]
        owned = (offsets >= 0) & (offsets < all_spans[:, 1:, None])
        sound = (owned.sum(0) == 1) & (claims == claims[0]).all(2, keepdim=True).all(0)
        picked = torch.where(owned, all_picked, 0).sum(0).masked_fill_(~sound, math.nan)
        keys = all_keys.transpose(0, 1).flatten(1).topk(keys.shape[1]).values
    if ids.is_cpu:  # elsewhere this would be a host sync, and bad targets score NaN
        _check_vocabulary(source, problem, spans, ids, top)
    return stats, picked, keys.sort(descending=True).values if keys.shape[1] else keys


def _check_vocabulary(source: Source, problem: Problem, spans: list[list[int]], ids: Tensor, top: int) -> None:
    size, gapless = 0, True
    for start, columns in sorted(span for span in spans if span[1]):
        size, gapless = start + columns, gapless and start == size
    # Without a stated size, ranks of unequal width would each guess their own.
    if not gapless or size != (problem.vocab_size or size):
        raise ValueError(f"the shards (start, columns) = {spans} do not tile the vocabulary; check VocabShard")
    if top > size:
        raise ValueError(f"k = {top} is more than the vocabulary of {size}")
    bad = (ids < 0) | (ids >= size)
    if len(found := (bad if source.live is None else bad & source.live[:, None]).nonzero()):
        row, pick = found[0].tolist()
        position = row if source.positions is None else source.positions[row]
        raise ValueError(f"target {ids[row, pick]} at token {position} is outside the vocabulary of {size}; mask it")
