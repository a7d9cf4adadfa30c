"""Draws tokens from sharded logits, by the rule that the ops score with."""

from __future__ import annotations

import torch
from torch import Tensor

from .._distributed import all_reduce_sum, group_rank
from ._forward import outputs, summarize
from ._problem import make_problem
from ._source import GivenLogits
from ._types import Sampling, VocabShard


def sample_tokens(
    logits: Tensor, uniforms: Tensor | None, shard: VocabShard, sampling: Sampling | None
) -> tuple[Tensor, Tensor]:
    """Ids and float32 logprobs for logits [rows, V/tp]. Greedy if `uniforms`, float64 [rows] in [0, 1), is None.

    Inverts the cumulative distribution in id order, so a uniform picks the same token however the ids are sharded.
    Only per-row numbers cross the group.
    """
    problem = make_problem(logits.shape[1], logits.device, shard=shard, sampling=sampling)
    summary, masses = summarize(GivenLogits(logits, None, problem), problem, 1)
    if uniforms is not None:
        ends = masses.cumsum(0)
        point = (1 - uniforms) * ends[-1]  # above 0, so it never lands on a token without mass
        rank = group_rank(problem.group)
        mine = (ends < point).sum(0) == rank
        drawn = point.new_zeros(len(logits), 2)
        if problem.columns:
            local = logits[:, : problem.columns]
            weights = (problem.transform(local.float()) - problem.transform(summary.max).float()).exp_()
            cumulative = weights.masked_fill_(local < summary.floor, 0).cumsum(1, dtype=torch.float64)
            share = ((point - (ends[rank - 1] if rank else 0)) / masses[rank]).clamp(max=1)
            column = torch.searchsorted(cumulative, share[:, None] * cumulative[:, -1:]).clamp_(max=problem.columns - 1)
            drawn = torch.cat([(column + problem.start).double(), local.gather(1, column).double()], 1)
        drawn = all_reduce_sum(torch.where(mine[:, None], drawn, 0), problem.group)
        summary = summary._replace(ids=drawn[:, :1].long(), picked=drawn[:, 1:])
    return summary.ids[:, 0], outputs(summary, problem).logprobs[:, 0].float()
