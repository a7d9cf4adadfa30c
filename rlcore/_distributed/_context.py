"""Megatron's context-parallel layout: a sequence is cut into 2 x cp chunks, and rank r holds r and
2 x cp - 1 - r.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._collectives import all_gather, all_reduce_sum
from ._groups import Group, group_rank, group_size


def zigzag_positions(lengths: Sequence[int] | np.ndarray, size: int) -> np.ndarray:
    """[size, total / size]: where each rank's tokens lie in the concatenation of sequences of these
    lengths.
    """
    if size > 1 and (np.asarray(lengths) % (2 * size)).any():
        raise ValueError(
            f"with context parallelism of {size}, "
            f"every padded length must be a multiple of {2 * size}"
        )
    return ragged_zigzag_positions(lengths, size)


def ragged_zigzag_positions(lengths: Sequence[int] | np.ndarray, size: int) -> np.ndarray:
    """The same for any lengths whose sum `size` divides.

    A sequence's chunks then differ by a token or so.
    """
    ends = np.cumsum(lengths, dtype=np.int64)
    if size == 1:
        return np.arange(np.sum(lengths, dtype=np.int64))[None]
    # A rank's share of a sequence is what it would get if all tokens were dealt out in turn, so the
    # totals are equal.
    ranks = np.arange(size)
    shares = np.diff((ends[:, None] - ranks + size - 1) // size, axis=0, prepend=0)
    early = shares // 2
    chunk_lengths = np.concatenate([early, (shares - early)[:, ::-1]], axis=1)
    rank_of_chunk = np.tile(np.concatenate([ranks, ranks[::-1]]), len(ends))
    return np.argsort(np.repeat(rank_of_chunk, chunk_lengths.ravel()), kind="stable").reshape(
        size, -1
    )


def gather_sequences(
    tensors: Sequence[Tensor],
    positions: Tensor,
    group: Group,
    *,
    dim: int = 1,
    sum_grads: bool = False,
) -> Sequence[Tensor]:
    """Puts the ranks' tokens back in order along `dim`, in one collective.

    `positions` is from `zigzag_positions`.

    Backward keeps this rank's slice of the gradient: right when all ranks go on to compute the same
    thing. With `sum_grads`, it first sums over the ranks.
    """
    return (
        tensors
        if group_size(group) == 1
        else _GatherSequences.apply(positions, group, dim, sum_grads, *tensors)
    )


class _GatherSequences(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, positions: Tensor, group: Group, dim: int, sum_grads: bool, *tensors: Tensor
    ) -> Any:
        ctx.own_positions = positions[group_rank(group)]
        ctx.group, ctx.dim, ctx.sum_grads = group, dim, sum_grads
        ctx.set_materialize_grads(sum_grads)
        order = positions.flatten().argsort()
        rank_by_rank = [x.movedim(0, dim).flatten(dim, dim + 1) for x in all_gather(tensors, group)]
        whole = [x.index_select(dim, order) for x in rank_by_rank]
        ctx.mark_non_differentiable(*(out for out, x in zip(whole, tensors) if not x.requires_grad))
        return tuple(whole)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        def own_slice(grad: Tensor | None, needed: bool) -> Tensor | None:
            if grad is None or not needed:
                return None
            if ctx.sum_grads:
                grad = all_reduce_sum(grad.clone(memory_format=torch.contiguous_format), ctx.group)
            return grad.index_select(ctx.dim, ctx.own_positions)

        of_tensors = map(own_slice, grads, ctx.needs_input_grad[-len(grads) :])
        return None, None, None, None, *of_tensors
