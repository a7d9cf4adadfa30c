"""Draws tokens from sharded logits, by the rule that the ops score with."""

from __future__ import annotations

import torch
from torch import Tensor

from .._distributed import all_reduce_sum, group_rank, group_size
from ._forward import Reading, read_logits
from ._kernels._rows import rescale_to_global_max
from ._options import Options, make_options
from ._tiles import GivenLogits
from ._truncation import sum_kept
from ._types import Sampling, VocabShard


def sample_tokens(
    logits: Tensor,
    uniforms: Tensor | None,
    shard: VocabShard,
    sampling: Sampling | None,
    backend: str | None = None,
    *,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Ids and float32 logprobs for logits [rows, V/tp].

    `uniforms` is float64 [rows] in [0, 1), or None to decode greedily. This inverts the cumulative
    distribution in id order, so a uniform draws the same token however the ids are sharded. Only
    per-row numbers cross the group.
    """
    options = make_options(
        logits.shape[1],
        logits.device,
        shard=shard,
        sampling=sampling,
        softcap=softcap,
        backend=backend,
    )
    tiles = GivenLogits(logits, None, options)
    reading = read_logits(tiles, options, k=1 if uniforms is None else 0)
    if uniforms is not None:
        fractions = 1 - uniforms  # above 0, so never on a token of probability 0
        ids, drawn_logits = _draw(tiles, options, reading, fractions)
        reading = reading._replace(
            targets=ids, scan=reading.scan._replace(target_logits=drawn_logits)
        )
    _, outputs = reading.finish(None, options)
    return reading.targets[:, 0], outputs.logprobs[:, 0]


def _draw(
    tiles: GivenLogits, options: Options, reading: Reading, fractions: Tensor
) -> tuple[Tensor, Tensor]:
    """The id and the raw logit at a fraction of each row's kept probability, both [rows, 1]."""
    thresholds, stats = reading.truncation or (None, reading.scan.stats)
    if group_size(options.group) == 1:
        max_logits = rescale_to_global_max(stats, options.transform).max_logit
        return _draw_from_shard(tiles, options, max_logits, thresholds, fractions)

    # 1. Every rank holds all ranks' sums, so all agree on the shard that a draw falls in.
    if thresholds is not None and len(stats) == 1:  # only the total is known
        stats = sum_kept(tiles, options, thresholds)
    max_logits, rank_sums, _ = rescale_to_global_max(stats, options.transform)
    rank_ends = rank_sums.cumsum(0)
    point = fractions * rank_ends[-1]
    rank = group_rank(options.group)
    is_mine = (rank_ends < point).sum(0) == rank

    # 2. Each rank draws as if it were that shard: selecting rows would be a host sync.
    rank_start = rank_ends[rank - 1] if rank else 0
    fractions = ((point - rank_start) / rank_sums[rank]).clamp(max=1)
    ids, logits = _draw_from_shard(tiles, options, max_logits, thresholds, fractions)

    # 3. One all-reduce gives every rank the right shard's id and logit.
    drawn = torch.cat([ids.double(), logits.double()], 1).where(is_mine[:, None], 0)
    ids, logits = all_reduce_sum(drawn, options.group).split(1, dim=1)
    return ids.long(), logits.float()


def _draw_from_shard(
    tiles: GivenLogits,
    options: Options,
    max_logits: Tensor,
    thresholds: Tensor | None,
    fractions: Tensor,
) -> tuple[Tensor, Tensor]:
    for _, tile in tiles:
        columns = options.kernels.draw_columns(tile, max_logits.float(), thresholds, fractions)[
            :, None
        ]
        return columns + tile.first_id, tile.logits[0].gather(1, columns).float()
    nothing = fractions.new_zeros(len(fractions), 1)  # there are no rows, or only padding columns
    return nothing.long(), nothing.float()
