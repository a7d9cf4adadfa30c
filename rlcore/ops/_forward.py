"""From tiles of logits to per-token results that every rank shares.

Each rank holds all rows and its own columns. Only a few numbers per row cross the group.
_kernels/__init__.py defines the words.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._distributed import all_gather, group_size
from ._kernels import RowStats, _ordering
from ._options import Options
from ._stats import empty_stats, rescale_to_global_max
from ._tiles import LogitsTiles, scatter_rows
from ._truncation import candidates_needed, find_thresholds

_MASKED_TARGET = -(2**62)  # in no shard, and far from overflow when a shard's start is subtracted


class SoftmaxState(NamedTuple):
    """All that the outputs and backward need beside the logits. It is the same on every rank."""

    targets: Tensor  # [rows, K] global ids
    target_logits: Tensor  # [rows, K] raw; NaN for an id that is out of range
    max_logit: Tensor  # [rows, 1], as are the rest; raw
    sum_exp: Tensor
    threshold: Tensor  # -inf without top-k and top-p
    kept_sum_exp: Tensor  # over the logits at or above the threshold
    mean_shifted: Tensor  # under the truncated distribution; valid if entropy was asked for


class Outputs(NamedTuple):
    """What the autograd functions return."""

    logprobs: Tensor  # [rows, K]
    untruncated_logprobs: Tensor  # [rows, K]
    entropy: Tensor  # [rows, 1]
    scaled_logits: Tensor  # [rows, K]
    targets: Tensor  # [rows, K]


class _Scan(NamedTuple):
    """What one pass over the logits finds."""

    stats: Tensor  # packed `RowStats`
    target_logits: Tensor  # [rows, K] raw; NaN for a target in other columns
    top_keys: Tensor  # [rows, candidates], packed by `_ordering.pack`


class _Message(NamedTuple):
    """What a rank sends for each token: its `_Scan`, and what it was asked to score."""

    stats: Tensor
    target_logits: Tensor
    top_keys: Tensor
    mask_and_targets: Tensor  # [rows, 1 + K]


def compute_softmax(
    tiles: LogitsTiles,
    options: Options,
    *,
    targets: Tensor | None = None,
    k: int = 0,
) -> tuple[SoftmaxState, Tensor]:
    """Scores `targets` [rows, K], or else each row's `k` likeliest ids.

    Also returns each rank's part of `kept_sum_exp`, [ranks, rows], which sampling needs.
    """
    if targets is None:
        targets = torch.empty(tiles.num_rows, 0, dtype=torch.int64, device=tiles.device)
    if tiles.mask is not None:
        targets = targets.masked_fill(~tiles.mask[:, None], _MASKED_TARGET)

    # 1. Each rank reads its own columns once. It then holds their max and sums, the logits of the
    #    targets among them, and their best candidates for top-k.
    scan = _scan_shard(tiles, options, targets, max(k, candidates_needed(options)))

    # 2. One all-gather. From here on, all ranks hold the same per-row numbers.
    scan = _gather_scans(tiles, options, targets, k, scan)
    target_logits = scan.target_logits
    if k:
        target_logits, targets = _ordering.unpack(scan.top_keys[:, :k])

    # 3. Move each rank's sums to the global max, and add them.
    whole = rescale_to_global_max(scan.stats, options.transform)
    sum_exp = whole.sum_exp.sum(0)

    # 4. With top-k or top-p, find the thresholds, and sum again over what they keep.
    if options.truncated:
        thresholds = find_thresholds(tiles, options, whole.max_logit, scan.top_keys)
        kept = _sum_kept(tiles, options, thresholds)
        kept_sum_exp = kept.sum_exp.sum(0)
    else:
        thresholds = torch.full_like(sum_exp, -math.inf)
        kept, kept_sum_exp = whole, sum_exp
    mean_shifted = kept.sum_exp_shifted.sum(0) / kept_sum_exp

    state = SoftmaxState(
        targets=targets,
        target_logits=target_logits,
        max_logit=whole.max_logit[:, None],
        sum_exp=sum_exp[:, None],
        threshold=thresholds[:, None],
        kept_sum_exp=kept_sum_exp[:, None],
        mean_shifted=mean_shifted[:, None],
    )
    return state, kept.sum_exp


def compute_outputs(state: SoftmaxState, options: Options) -> Outputs:
    """In float64: logprob = shifted - log(sum_exp), and entropy = log(sum_exp) - mean_shifted."""
    scaled_logits = options.transform(state.target_logits.double())
    shifted = scaled_logits - options.transform(state.max_logit)
    log_sum_exp = state.sum_exp.log()
    # The kernels sum in float32, which could leave a certain token just above 0.
    logprobs = untruncated = (shifted - log_sum_exp).clamp_(max=0)
    if options.truncated:
        log_sum_exp = state.kept_sum_exp.log()
        logprobs = (shifted - log_sum_exp).clamp_(max=0)
        dropped = state.target_logits < state.threshold
        logprobs.masked_fill_(dropped & ~logprobs.isnan(), -math.inf)  # a broken row stays NaN
    return Outputs(
        logprobs=logprobs,
        untruncated_logprobs=untruncated,
        entropy=log_sum_exp - state.mean_shifted,
        scaled_logits=scaled_logits,
        targets=state.targets,
    )


def float32_outputs(state: SoftmaxState, options: Options) -> Outputs:
    """Each has memory of its own, so that changing one cannot reach what backward has saved."""
    *scores, targets = compute_outputs(state, options)
    return Outputs._make([*(score.float() for score in scores), targets.clone()])


def _scan_shard(tiles: LogitsTiles, options: Options, targets: Tensor, candidates: int) -> _Scan:
    stats = empty_stats(tiles)
    target_logits = torch.full(targets.shape, math.nan, dtype=torch.float32, device=tiles.device)
    top_keys = targets.new_full((tiles.num_rows, candidates), _ordering.NO_KEY)
    entropy = options.entropy and not options.truncated  # else it comes from `_sum_kept`
    for rows, first_column, tile in tiles:
        first_id = options.vocab_start + first_column
        options.kernels.accumulate_stats(tile, None, entropy, stats[rows])
        if candidates:
            options.kernels.accumulate_top(tile, first_id, top_keys[rows])

        # Gather for every target and keep those in the tile: filtering first would be a host sync.
        outer, inner, width = tile.logits.shape
        columns = targets[rows] - first_id
        clamped = columns.clamp(0, width - 1)
        found = tile.logits.gather(2, clamped.view(outer, inner, targets.shape[1]))
        found = found.view(columns.shape).float()
        torch.where(clamped == columns, found, target_logits[rows], out=target_logits[rows])
    return _Scan(stats, target_logits, top_keys)


def _gather_scans(tiles: LogitsTiles, options: Options, targets: Tensor, k: int, local: _Scan) -> _Scan:
    """Every rank's stats as [ranks, rows, 3], each target's logit, and the best keys, sorted.

    Only a CPU raises on bad input. Elsewhere that would be a host sync, so bad targets score NaN.
    """
    spans = [[options.vocab_start, options.local_vocab_size]]
    if group_size(options.group) == 1:
        scan = local._replace(stats=local.stats[None])
    else:
        received, all_spans = _exchange(tiles, options, targets, local)
        scan = _merge(received, all_spans, targets)
        if targets.is_cpu:
            spans = all_spans.tolist()
    if targets.is_cpu:
        vocab_size = _check_shards(options, spans)
        _check_targets(tiles, targets, k, vocab_size)
    if scan.top_keys.shape[1]:
        scan = scan._replace(top_keys=scan.top_keys.sort(descending=True).values)
    return scan


def _exchange(tiles: LogitsTiles, options: Options, targets: Tensor, local: _Scan) -> tuple[_Message, Tensor]:
    """Returns every rank's message, as [ranks, rows, ...], and its (start, columns), as [ranks, 2].

    A message has a row for every token and carries the targets, so ranks that were given different
    targets or masks find out, instead of hanging or mixing tokens up.
    """
    mask = targets.new_ones(tiles.num_rows, 1) if tiles.mask is None else tiles.mask[:, None].long()
    message = _Message(*local, mask_and_targets=torch.cat([mask, targets * mask], 1))
    if tiles.positions is not None:
        message = _Message(*(scatter_rows(part, tiles.positions, tiles.num_tokens) for part in message))
    # Filled on the device, since a copy from the host would wait for it.
    start = targets.new_full((), options.vocab_start)
    columns = targets.new_full((), options.local_vocab_size)

    *parts, spans = all_gather([*message, torch.stack([start, columns])], options.group)
    received = _Message(*parts)
    if targets.is_cpu:
        _check_same_targets(received.mask_and_targets)
    if tiles.positions is not None:
        received = _Message(*(part[:, tiles.positions] for part in received))
    return received, spans


def _merge(received: _Message, spans: Tensor, targets: Tensor) -> _Scan:
    # A target's logit comes from the one rank that holds it, if all ranks were asked the same.
    starts, widths = spans[:, :1, None], spans[:, 1:, None]
    columns = targets - starts
    held = (columns >= 0) & (columns < widths)  # [ranks, rows, K]
    asked = received.mask_and_targets
    valid = (held.sum(0) == 1) & (asked == asked[0]).all(2, keepdim=True).all(0)
    target_logits = torch.where(held, received.target_logits, 0).sum(0)
    target_logits.masked_fill_(~valid, math.nan)

    # The best of the whole vocabulary are among the best of the shards.
    candidates = received.top_keys.transpose(0, 1).flatten(1)
    top_keys = candidates.topk(received.top_keys.shape[2]).values
    return _Scan(received.stats, target_logits, top_keys)


def _sum_kept(tiles: LogitsTiles, options: Options, thresholds: Tensor) -> RowStats:
    """Another pass and all-gather, for each rank's sums over the logits that truncation keeps."""
    stats = empty_stats(tiles)
    for rows, _, tile in tiles:
        options.kernels.accumulate_stats(tile, thresholds[rows], options.entropy, stats[rows])
    (all_stats,) = all_gather([stats], options.group)
    return rescale_to_global_max(all_stats, options.transform)


def _check_same_targets(mask_and_targets: Tensor) -> None:
    differing = (mask_and_targets != mask_and_targets[0]).any(2).nonzero()
    if len(differing):
        rank, position = differing[0].tolist()
        raise ValueError(f"ranks 0 and {rank} of the group have different targets or masks at token {position}")


def _check_shards(options: Options, spans: list[list[int]]) -> int:
    """Returns the size of the vocabulary that the ranks' (start, columns) cover."""
    size, adjacent = 0, True
    for start, columns in sorted(spans):
        if columns:
            adjacent = adjacent and start == size
            size = start + columns
    # Without a stated size, ranks of unequal width would each guess their own.
    if not adjacent or size != (options.vocab_size or size):
        raise ValueError(f"the shards (start, columns) = {spans} do not tile the vocabulary; check VocabShard")
    return size


def _check_targets(tiles: LogitsTiles, targets: Tensor, k: int, vocab_size: int) -> None:
    if k > vocab_size:
        raise ValueError(f"k = {k} is more than the vocabulary of {vocab_size}")
    outside = (targets < 0) | (targets >= vocab_size)
    if tiles.mask is not None:
        outside = outside & tiles.mask[:, None]
    if len(found := outside.nonzero()):
        row, slot = found[0].tolist()
        position = row if tiles.positions is None else tiles.positions[row]
        target = f"target {targets[row, slot]} at token {position}"
        raise ValueError(f"{target} is outside the vocabulary of {vocab_size}; mask it")
