"""The gradients of a head's inputs.

With G the gradient of the logits, they are G @ weight, G.T @ hidden and the column sums of G.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._distributed import all_reduce_sum
from .._memory import empty_large
from ._gemm import ConvertedRows, Scratch, add_product, transposed
from ._head_tiles import HeadTiles
from ._kernels import _ordering
from ._kernels._types import (
    Coefficients,
    DivergenceGradient,
    LogitsGradient,
    OutputGrads,
    Scan,
    SparseMatrix,
    Tile,
)
from ._options import Options
from ._support import find_slots
from ._tiles import Tokens
from ._truncation import candidates_needed

_LARGEST_NUCLEUS = 240  # under top-p alone; each rank then sends 2 KiB for a token
_ROOM_FOR_TIES = 32  # in bf16, a few logits usually equal the k-th


@dataclass
class HeadGrads:
    """None where an input needs no gradient."""

    hidden: Tensor | None  # float32 [rows, H]: the part that this rank's columns give
    weight: Tensor | None
    bias: Tensor | None  # float32

    @staticmethod
    def allocate(
        needed: Sequence[bool], rows: int, weight: Tensor, written_later: int = 0
    ) -> HeadGrads:
        """Zeros, but for the first `written_later` rows of the weight's."""
        need_hidden, need_weight, need_bias, *_ = needed
        grads = HeadGrads(None, None, None)
        if need_hidden:
            grads.hidden = weight.new_zeros(rows, weight.shape[1], dtype=torch.float32)
        if need_weight:
            grads.weight = empty_large(weight.shape, weight.dtype, weight.device)
            grads.weight[written_later:].zero_()
        if need_bias:
            grads.bias = weight.new_zeros(len(weight), dtype=torch.float32)
        return grads

    def add_sparse(
        self, ids: Tensor, grad_logits: Tensor, hidden: Tensor, weight: Tensor, options: Options
    ) -> None:
        """For a G that is `grad_logits` at `ids`, both [rows, n], and 0 elsewhere.

        This is a host sync.
        """
        columns = ids - options.vocab_start
        matters = (columns >= 0) & (columns < options.local_vocab_size) & (grad_logits != 0)
        rows, slots = matters.nonzero().unbind(1)
        if not len(rows):
            return
        sparse = SparseMatrix(rows.contiguous(), columns[rows, slots], grad_logits[rows, slots])
        if self.hidden is not None:
            options.kernels.add_sparse_product(self.hidden, sparse, weight)
        if self.weight is None and self.bias is None:
            return
        by_column = sparse.transposed()
        if self.weight is not None:
            options.kernels.add_sparse_product(self.weight, by_column, hidden)
        if self.bias is not None:
            options.kernels.add_sparse_product(
                self.bias[:, None], by_column, hidden.new_ones(len(hidden), 1)
            )

    def finish(
        self, tokens: Tokens, dtype: torch.dtype, options: Options, reduce: bool
    ) -> list[Tensor | None]:
        """Sums the hidden gradient over the ranks: for all tokens, so that its size cannot differ
        between them.
        """
        hidden = self.hidden
        if hidden is not None:
            hidden = tokens.scatter(hidden)
            hidden = (all_reduce_sum(hidden, options.group) if reduce else hidden).to(dtype)
        return [hidden, self.weight, self.bias]


class _RowGroup(NamedTuple):
    """The rows of one tile."""

    part: slice  # of the rows that take this path
    forward_block: slice | None = None  # to recompute whole, if their logits are not cached


class _LogitsAtRows:
    """A head's logits at the `rows` with a gradient, which lie at `cache_index` in its cache."""

    def __init__(self, head: HeadTiles, rows: Tensor, cache_index: Tensor) -> None:
        self.head, self._rows, self._cache_index = head, rows, cache_index
        self.hidden = head.hidden_blocks
        if len(rows) < len(head.hidden):
            self.hidden = ConvertedRows(head.hidden[rows], head.gemm_dtype)

    def tile(self, group: _RowGroup, columns: slice) -> Tile:
        """From the cache, or else recomputed."""
        head, (part, forward_block) = self.head, group
        cached = head.cached_logits(columns)
        if cached is not None and len(cached) == len(self._rows):
            logits = cached[part]
        elif cached is not None:
            index = self._cache_index[part]
            logits = head.logits_scratch.take(len(index), cached.shape[1])
            torch.index_select(cached, 0, index, out=logits)
        elif forward_block is None:
            logits = head.compute_logits(self.hidden[part], columns)
        else:
            logits = head.compute_logits(head.hidden_blocks[forward_block], columns)
            logits = logits[self._rows[part] - forward_block.start]
        return head.options.tile(logits[None], columns.start)


def dense_backward(
    head: HeadTiles,
    gradient: LogitsGradient | None,
    divergence: tuple[HeadTiles, DivergenceGradient] | None,
    rows: Tensor,
    cache_index: Tensor,
    needed: Sequence[bool],
) -> HeadGrads:
    """Through GEMMs, with one tile of G at a time. `divergence` has the teacher's head.

    The hidden gradient has only the given `rows` of forward's.

    They lie at `cache_index` in the cache.
    """
    options = head.options
    grads = HeadGrads.allocate(
        needed, len(rows), head.weight, options.local_vocab_size if len(rows) else 0
    )
    if not len(rows):
        return grads
    groups = list(_row_groups(head, rows))
    student = _LogitsAtRows(head, rows, cache_index)
    at = rows if len(rows) < len(head.hidden) else slice(None)
    gradient = None if gradient is None else gradient.at(at)
    # The gradient may go over recomputed logits, but never over the cache, which a second backward
    # would read, nor where a second term has yet to read them.
    grad_scratch = head.operand_scratch
    if divergence is not None:
        teacher = _LogitsAtRows(divergence[0], rows, cache_index)
        kl_gradient = divergence[1].at(at)
        if gradient is not None:
            grad_scratch = Scratch(head.gemm_dtype, head.device)

    # A single product can go straight into the weight gradient. Several are summed in float32.
    single_product = len(groups) == 1 and head.weight.dtype == head.gemm_dtype
    sum_scratch = Scratch(torch.float32, head.device)
    transpose_scratch = Scratch(head.gemm_dtype, head.device)
    for columns in head.column_blocks():
        weight = head.weight_blocks[columns]
        weight_sum = None
        if grads.weight is not None and not single_product:
            weight_sum = sum_scratch.take(*weight.shape).zero_()

        for group in groups:
            # 1. Write the gradient of the tile's logits.
            part, tile = group.part, student.tile(group, columns)
            grad_logits = grad_scratch.take(*tile.logits.shape[1:])
            if gradient is not None:
                options.kernels.write_gradient(tile, gradient.at(part), grad_logits[None])
            if divergence is not None:
                tiles = tile, teacher.tile(group, columns)
                options.kernels.write_divergence_gradient(
                    *tiles, kl_gradient.at(part), grad_logits, add=gradient is not None
                )

            # 2. Multiply it out.
            if grads.hidden is not None:
                add_product(grads.hidden[part], grad_logits, weight)
            if grads.weight is not None:
                factors = transposed(grad_logits, transpose_scratch), student.hidden[part]
                if weight_sum is None:
                    torch.mm(*factors, out=grads.weight[columns])
                else:
                    add_product(weight_sum, *factors)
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


def nucleus_width(options: Options) -> int:
    """How many candidates to list for each row, or 0 where no row is likely to fit."""
    if top_k := candidates_needed(options):
        return top_k + max(_ROOM_FOR_TIES, top_k // 2)
    return _LARGEST_NUCLEUS if options.top_p < 1 else 0


class Nuclei(NamedTuple):
    """Under top-k and top-p, a row's gradient has only its kept columns.

    Most rows can list them.
    """

    top_keys: Tensor  # [rows, candidates], sorted
    listed: Tensor  # bool [rows]: whether the candidates include every kept logit

    @staticmethod
    def of(scan: Scan, thresholds: Tensor) -> Nuclei:
        last = _ordering.logits_of(scan.top_keys[:, -1])
        return Nuclei(
            scan.top_keys, (last < thresholds) | ((last == thresholds) & (scan.spilled == 0))
        )

    def sparse_rows(self, gradient: LogitsGradient, upstream: OutputGrads) -> Tensor:
        """bool [rows].

        The untruncated logprobs depend on every column, and a spoiled row is NaN in each.
        """
        sparse = (
            gradient.active & self.listed & (Coefficients(*gradient.coefficients.T).softmax == 0)
        )
        # In `softmax`, those of a row's targets may have cancelled.
        if upstream.untruncated_logprobs is not None:
            sparse &= ~upstream.untruncated_logprobs.any(1)
        return sparse

    def gradient(
        self, gradient: LogitsGradient, rows: Tensor, options: Options
    ) -> tuple[Tensor, Tensor]:
        """The candidates' ids, and dL/dx at them in the `rows` that are true.

        The candidates make a small tile of their own, whose columns are their slots.
        """
        ids, order = _ordering.unpack(self.top_keys)[1].sort()
        logits = _ordering.logits_of(self.top_keys.gather(1, order))
        slots, found = find_slots(ids, gradient.targets)
        tile = Tile(
            logits[None], first_id=0, mask=rows, transform=options.transform, most_elements=None
        )
        grad_logits = torch.empty_like(logits)
        options.kernels.write_gradient(
            tile, gradient._replace(targets=slots.where(found, -1)), grad_logits[None]
        )
        return ids, grad_logits
