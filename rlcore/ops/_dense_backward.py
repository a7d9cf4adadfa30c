"""The head's backward through GEMMs. Only one tile of the logits' gradient exists at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._gemm import Scratch, add_product
from ._head_grads import HeadGrads
from ._head_tiles import HeadTiles
from ._kernels._types import LogitsGradient


class _RowGroup(NamedTuple):
    """The rows of one tile."""

    part: slice  # of the rows that take this path
    forward_block: slice | None = None  # to recompute whole, if their logits are not cached


def dense_backward(
    head: HeadTiles, gradient: LogitsGradient, rows: Tensor, cache_index: Tensor, needed: Sequence[bool]
) -> HeadGrads:
    """For some of forward's `rows`, which lie at `cache_index` in the cache. The hidden gradient has only those."""
    options = head.options
    grads = HeadGrads.allocate(needed, len(rows), head.weight, options.local_vocab_size if len(rows) else 0)
    if not len(rows):
        return grads
    groups = list(_row_groups(head, rows))
    hidden = head.hidden
    if len(rows) < len(hidden):
        hidden, gradient = hidden[rows], gradient.at(rows)
    if len(groups) == 1:  # else a block at a time, to bound the memory
        hidden = hidden.to(head.gemm_dtype)
    hidden_scratch = Scratch(head.gemm_dtype, head.device)

    # A single product can go straight into the weight gradient. Several are summed in float32.
    single_product = len(groups) == 1 and head.weight.dtype == head.gemm_dtype
    sum_scratch = Scratch(torch.float32, head.device)
    for columns in head.column_blocks():
        weight, cached = head.weight_block(columns), head.cached_logits(columns)
        weight_sum = None
        if grads.weight is not None and not single_product:
            weight_sum = sum_scratch.take(*weight.shape).zero_()

        for part, forward_block in groups:
            # 1. Take the tile's logits from the cache, or else recompute them.
            block = hidden_scratch.convert(hidden[part])
            if cached is not None and len(cached) == len(rows):
                logits = cached[part]
            elif cached is not None:
                logits = head.logits_scratch.take(len(block), len(weight))
                torch.index_select(cached, 0, cache_index[part], out=logits)
            elif forward_block is None:
                logits = head.compute_logits(block, weight, columns)
            else:
                logits = head.compute_logits(head.hidden_block(forward_block), weight, columns)
                logits = logits[rows[part] - forward_block.start]

            # 2. Write their gradient. Never over the cache, which a second backward would read.
            grad_logits = head.operand_scratch.take(*logits.shape)
            tile = options.tile(logits[None], columns.start)
            options.kernels.write_gradient(tile, gradient.at(part), grad_logits[None])

            # 3. Multiply it out.
            if grads.hidden is not None:
                add_product(grads.hidden[part], grad_logits, weight)
            if weight_sum is not None:
                add_product(weight_sum, grad_logits.T, block)
            elif grads.weight is not None:
                torch.mm(grad_logits.T, block, out=grads.weight[columns])
            if grads.bias is not None:
                grads.bias[columns] += grad_logits.sum(0, dtype=torch.float32)

        if grads.weight is not None and weight_sum is not None:
            grads.weight[columns] = weight_sum
    return grads


def _row_groups(head: HeadTiles, rows: Tensor) -> Iterator[_RowGroup]:
    """Cuts the rows into tiles.

    A GEMM of another shape may round differently and move a logit across the threshold. So under
    truncation the groups follow forward's blocks, which can be recomputed exactly.
    """
    if len(rows) == len(head.hidden) or not head.options.truncated:
        for first in range(0, len(rows), head.height):
            yield _RowGroup(slice(first, first + head.height))
        return
    blocks = list(head.row_blocks())
    block_starts = torch.arange(len(blocks) + 1, device=rows.device) * head.height
    bounds = torch.searchsorted(rows, block_starts).tolist()
    for first, end, block in zip(bounds, bounds[1:], blocks):
        if end > first:
            yield _RowGroup(slice(first, end), forward_block=block)
