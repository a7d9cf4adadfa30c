"""The one all-gather of a forward pass, and the checks that only it makes possible.

Only a CPU raises on bad input. Elsewhere that would be a host sync, so bad targets score NaN.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._distributed import all_gather, group_size
from ._kernels import _ordering
from ._kernels._types import RowStats, Scan
from ._options import Options
from ._tiles import Tokens

NO_TARGET = -(2**62)  # in no shard, and far from overflow when a shard's start is subtracted


class _Message(NamedTuple):
    """What a rank sends for each token: its `Scan`, and what it was asked to score."""

    stats: Tensor
    target_logits: Tensor
    top_keys: Tensor
    spilled: Tensor
    mask_and_targets: Tensor  # [rows, 1 + K]


def gather_scans(local: Scan, targets: Tensor, k: int, tokens: Tokens, options: Options) -> Scan:
    """Every rank's stats as [ranks, rows, 3 or more], each target's logit, and the best
    candidates, sorted.
    """
    spans = [[options.vocab_start, options.local_vocab_size]]
    if group_size(options.group) == 1:
        scan = local._replace(stats=local.stats[None])
        if scan.top_keys.shape[1] > 1:
            scan = scan._replace(top_keys=scan.top_keys.sort(descending=True).values)
    else:
        received, all_spans = _exchange(local, targets, tokens, options)
        scan = _merge(received, all_spans, targets)
        if targets.is_cpu:
            spans = all_spans.tolist()
    if targets.is_cpu:
        vocab_size = _check_shards(options, spans)
        if k > vocab_size:
            raise ValueError(f"k = {k} is more than the vocabulary of {vocab_size}")
        _check_targets(targets, tokens, vocab_size, options)
    return scan


def gather_target_logits(
    local: Tensor, targets: Tensor, tokens: Tokens, options: Options
) -> Tensor:
    """As `gather_scans`, for a pass that has read nothing but its targets' logits."""
    nothing = targets[:, :0]
    scan = Scan(stats=nothing, target_logits=local, top_keys=nothing, spilled=nothing)
    return gather_scans(scan, targets, 0, tokens, options).target_logits


def _exchange(
    local: Scan, targets: Tensor, tokens: Tokens, options: Options
) -> tuple[_Message, Tensor]:
    """Returns every rank's message, as [ranks, rows, ...], and its (start, columns), as [ranks, 2].

    A message has a row for every token and carries the targets, so ranks that were given different
    targets or masks find out, instead of hanging or mixing tokens up.
    """
    mask = targets.new_ones(len(targets), 1) if tokens.mask is None else tokens.mask[:, None].long()
    message = _Message(*local, mask_and_targets=torch.cat([mask, targets * mask], 1))
    # Filled on the device, since a copy from the host would wait for it.
    start = targets.new_full((), options.vocab_start)
    columns = targets.new_full((), options.local_vocab_size)

    *parts, spans = all_gather(
        [*map(tokens.scatter, message), torch.stack([start, columns])], options.group
    )
    received = _Message(*parts)
    if targets.is_cpu:
        _check_same_targets(received.mask_and_targets, options)
    if tokens.positions is not None:
        received = _Message(*(part.index_select(1, tokens.positions) for part in received))
    return received, spans


def _merge(received: _Message, spans: Tensor, targets: Tensor) -> Scan:
    # A target's logit comes from the one rank that holds it, if all ranks were asked the same.
    starts, widths = spans[:, :1, None], spans[:, 1:, None]
    columns = targets - starts
    held = (columns >= 0) & (columns < widths)  # [ranks, rows, K]
    asked = received.mask_and_targets
    agreed = (asked == asked[0]).all(2, keepdim=True).all(0)
    valid = (held.sum(0) == 1) & agreed
    target_logits = torch.where(held, received.target_logits, 0).sum(0)
    target_logits.masked_fill_(~valid, math.nan)
    if received.stats.shape[2] > len(RowStats._fields):  # a follower's results need no target
        received.stats[..., len(RowStats._fields) :].masked_fill_(~agreed, math.nan)

    # The best of the whole vocabulary are among the best of the shards.
    top_keys, spilled = received.top_keys[0], received.spilled[0]
    if count := top_keys.shape[1]:
        by_rank = received.top_keys.transpose(0, 1)
        top_keys, spilled = _ordering.merge_candidates(
            by_rank.flatten(1), count, by_rank.amin(2), received.spilled.T
        )
    return Scan(received.stats, target_logits, top_keys, spilled)


def _check_same_targets(mask_and_targets: Tensor, options: Options) -> None:
    differing = (mask_and_targets != mask_and_targets[0]).any(2).nonzero()
    if len(differing):
        rank, position = differing[0].tolist()
        what = "targets or masks" if options.support_from is None else "targets, support or masks"
        raise ValueError(
            f"ranks 0 and {rank} of the group have different {what} at token {position}"
        )


def _check_shards(options: Options, spans: list[list[int]]) -> int:
    """Returns the size of the vocabulary that the ranks' (start, columns) cover."""
    size, adjacent = 0, True
    for start, columns in sorted(spans):
        if columns:
            adjacent = adjacent and start == size
            size = start + columns
    # Without a stated size, ranks of unequal width would each guess their own.
    if not adjacent or size != (options.vocab_size or size):
        raise ValueError(
            f"the shards (start, columns) = {spans} do not tile the vocabulary; check VocabShard"
        )
    return size


def _check_targets(targets: Tensor, tokens: Tokens, vocab_size: int, options: Options) -> None:
    outside = ((targets < 0) | (targets >= vocab_size)) & (targets != NO_TARGET)
    if len(found := outside.nonzero()):
        row, slot = found[0].tolist()
        position = row if tokens.positions is None else tokens.positions[row]
        problem = (
            f"{targets[row, slot]} at token {position} is outside the vocabulary of {vocab_size}"
        )
        if options.support_from is not None and slot >= options.support_from:
            raise ValueError(f"support id {problem}; pad with -1")
        raise ValueError(f"target {problem}; mask it")
