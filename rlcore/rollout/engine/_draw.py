"""From the last stage's logits to the next tokens, on every rank of a replica."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..._distributed import group_size
from ..._megatron import ModelView
from ...ops import Sampling, VocabShard, sample_tokens, token_topk


class Draw(NamedTuple):
    """How one request draws its next token."""

    sampling: Sampling | None
    uniform: float | None  # None to take the likeliest


class Drawn(NamedTuple):
    token: int
    logprob: float
    kept_ids: np.ndarray | None


class NotFiniteError(RuntimeError):
    """Arises on every rank of a replica at once, after the pass's last collective."""


def draw_tokens(
    view: ModelView,
    logits: Tensor | None,
    shard: VocabShard | None,
    draws: Sequence[Draw],
    record_kept: bool,
    softcap: float | None,
) -> list[Drawn]:
    """Only the last stage has `logits`, [draws, V/tp]."""
    # A row holds a token, its logprob and its kept ids. All are exact in float64.
    if logits is None or shard is None:
        table = torch.empty(len(draws), 2, dtype=torch.float64, device=view.device)
    else:
        table = _draw_table(logits, shard, draws, record_kept, softcap)
    for group in (view.pp, view.cp):  # over CP too, so that rounding can never split its ranks
        if group_size(group) > 1:
            source = dist.get_global_rank(group, group_size(group) - 1)
            if record_kept:
                width = table.new_full((), table.shape[1])
                dist.broadcast(width, source, group)
                table = (
                    table
                    if table.shape[1] == int(width)
                    else table.new_empty(len(draws), int(width))
                )
            dist.broadcast(table, source, group)

    # The host waits here, once per pass, since it decides which sequences go on.
    rows = table.cpu().numpy()
    if np.isnan(rows).any():
        raise NotFiniteError(
            "the model's logits are not finite, so there is nothing to sample from"
        )
    kept = (
        [ids[ids >= 0] for ids in rows[:, 2:].astype(np.int32)]
        if record_kept
        else [None] * len(rows)
    )
    return list(map(Drawn, rows[:, 0].astype(np.int64).tolist(), rows[:, 1].tolist(), kept))


def _draw_table(
    logits: Tensor,
    shard: VocabShard,
    draws: Sequence[Draw],
    record_kept: bool,
    softcap: float | None,
) -> Tensor:
    rows_by_sampling: dict[Sampling | None, list[int]] = {}
    for row, draw in enumerate(draws):
        rows_by_sampling.setdefault(draw.sampling, []).append(row)

    parts = []
    for sampling, rows in rows_by_sampling.items():
        own = logits if len(rows) == len(draws) else logits[rows]
        uniforms = None
        if draws[0].uniform is not None:
            uniforms = torch.tensor(
                [draws[row].uniform for row in rows], dtype=torch.float64, device=logits.device
            )
        columns = [
            column[:, None]
            for column in sample_tokens(own, uniforms, shard, sampling, softcap=softcap)
        ]
        if record_kept:
            columns.append(_kept_ids(own, shard, sampling, softcap))
        parts.append(torch.cat([column.double() for column in columns], 1))
    if len(parts) == 1:
        return parts[0]
    table = parts[0].new_full((len(draws), max(part.shape[1] for part in parts)), -1)
    for rows, part in zip(rows_by_sampling.values(), parts):
        table[rows, : part.shape[1]] = part
    return table


def _kept_ids(
    logits: Tensor, shard: VocabShard, sampling: Sampling | None, softcap: float | None
) -> Tensor:
    """[rows, n], padded with -1.

    Ties can make a set larger than top_k, so this looks on until every set has ended.
    """
    assert sampling is not None and sampling.top_k is not None and shard.vocab_size is not None
    count = 2 * sampling.top_k + 8
    while True:
        top = token_topk(
            logits, min(count, shard.vocab_size), shard=shard, sampling=sampling, softcap=softcap
        )
        is_kept = top.logprobs.isfinite()
        if count >= shard.vocab_size or not is_kept[:, -1].any():
            return top.indices.where(is_kept, -1)
        count *= 4
