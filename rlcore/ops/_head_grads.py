"""The gradients of a head's inputs.

With G the gradient of the logits, they are G @ weight, G.T @ hidden and the column sums of G.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._distributed import all_reduce_sum
from .._memory import empty_large
from ._kernels._types import SparseMatrix
from ._options import Options
from ._tiles import Tokens


@dataclass
class HeadGrads:
    """None where an input needs no gradient."""

    hidden: Tensor | None  # float32 [rows, H]: the part that this rank's columns give
    weight: Tensor | None
    bias: Tensor | None  # float32

    @staticmethod
    def allocate(needed: Sequence[bool], rows: int, weight: Tensor, written_later: int = 0) -> HeadGrads:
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

    def add_sparse(self, ids: Tensor, grad_logits: Tensor, hidden: Tensor, weight: Tensor, options: Options) -> None:
        """For a G that is `grad_logits` at `ids`, both [rows, n], and 0 elsewhere. This is a host sync."""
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
        transposed = sparse.transposed()
        if self.weight is not None:
            options.kernels.add_sparse_product(self.weight, transposed, hidden)
        if self.bias is not None:
            options.kernels.add_sparse_product(self.bias[:, None], transposed, hidden.new_ones(len(hidden), 1))

    def finish(self, tokens: Tokens, dtype: torch.dtype, options: Options, reduce: bool) -> list[Tensor | None]:
        """Sums the hidden gradient over the ranks: for all tokens, so that its size cannot differ between them."""
        hidden = self.hidden
        if hidden is not None:
            hidden = tokens.scatter(hidden)
            hidden = (all_reduce_sum(hidden, options.group) if reduce else hidden).to(dtype)
        return [hidden, self.weight, self.bias]
