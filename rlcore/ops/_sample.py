"""Draws tokens from sharded logits, by the rule that the ops score with."""

from __future__ import annotations

import torch
from torch import Tensor

from .._distributed import all_reduce_sum, group_rank
from ._forward import SoftmaxState, compute_outputs, compute_softmax
from ._options import Options, make_options
from ._tiles import GivenLogits
from ._types import Sampling, VocabShard


def sample_tokens(
    logits: Tensor, uniforms: Tensor | None, shard: VocabShard, sampling: Sampling | None
) -> tuple[Tensor, Tensor]:
    """Ids and float32 logprobs for logits [rows, V/tp].

    `uniforms` is float64 [rows] in [0, 1), or None to decode greedily. This inverts the cumulative
    distribution in id order, so a uniform draws the same token however the ids are sharded. Only
    per-row numbers cross the group.
    """
    options = make_options(logits.shape[1], logits.device, shard=shard, sampling=sampling)
    state, rank_sums = compute_softmax(GivenLogits(logits, None, options), options, k=1)
    if uniforms is not None:
        # 1. Every rank holds all ranks' sums, so all agree on the shard that a draw falls in.
        rank_ends = rank_sums.cumsum(0)
        point = (1 - uniforms) * rank_ends[-1]  # above 0, so never on a token of probability 0
        rank = group_rank(options.group)
        is_mine = (rank_ends < point).sum(0) == rank

        # 2. Each rank draws as if it were that shard: selecting rows would be a host sync.
        drawn = point.new_zeros(len(logits), 2)
        if options.local_vocab_size:
            rank_start = rank_ends[rank - 1] if rank else 0
            fraction = ((point - rank_start) / rank_sums[rank]).clamp(max=1)
            drawn = _draw_from_shard(logits, fraction, state, options)

        # 3. One all-reduce gives every rank the right shard's id and logit.
        drawn = all_reduce_sum(torch.where(is_mine[:, None], drawn, 0), options.group)
        ids, drawn_logits = drawn.split(1, dim=1)
        state = state._replace(targets=ids.long(), target_logits=drawn_logits)
    return state.targets[:, 0], compute_outputs(state, options).logprobs[:, 0].float()


def _draw_from_shard(logits: Tensor, fraction: Tensor, state: SoftmaxState, options: Options) -> Tensor:
    """float64 [rows, 2]: the id and raw logit at `fraction` of this shard's kept probability."""
    logits = logits[:, : options.local_vocab_size]
    exps = (options.transform(logits.float()) - options.transform(state.max_logit).float()).exp_()
    exps.masked_fill_(logits < state.threshold, 0)
    cumulative = exps.cumsum(1, dtype=torch.float64)
    column = torch.searchsorted(cumulative, fraction[:, None] * cumulative[:, -1:])
    column.clamp_(max=options.local_vocab_size - 1)  # a row of NaNs searches past the end
    ids = column + options.vocab_start
    return torch.cat([ids.double(), logits.gather(1, column).double()], 1)
