"""Logits as a sequence of tiles, so that the forward pass need not know whether they
exist whole.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ._kernels._types import RowStats, Tile
from ._options import Options


class Tokens(NamedTuple):
    """Which of a call's tokens the rows are.

    Masked ones are either flagged in `mask` or left out.
    """

    total: int
    mask: Tensor | None = None  # bool [rows]
    positions: Tensor | None = None  # int64 [rows]: each row's token, if some were left out

    @property
    def num_rows(self) -> int:
        return self.total if self.positions is None else len(self.positions)

    def gather(self, values: Tensor) -> Tensor:
        """From [tokens, ...] to [rows, ...]."""
        return values if self.positions is None else values.index_select(0, self.positions)

    def scatter(self, values: Tensor) -> Tensor:
        """From [rows, ...] to [tokens, ...], with zeros for the tokens that were left out."""
        if self.positions is None:
            return values
        return values.new_zeros(self.total, *values.shape[1:]).index_copy_(
            0, self.positions, values
        )

    def only(self, rows: Tensor) -> Tokens:
        """`rows` are distinct and sorted."""
        if len(rows) == self.num_rows:
            return self
        return Tokens(
            self.total, positions=rows if self.positions is None else self.positions[rows]
        )


class LogitsTiles(Protocol):
    """This rank's logits."""

    tokens: Tokens
    dtype: torch.dtype
    device: torch.device

    def __iter__(self) -> Iterator[tuple[slice, Tile]]:
        """One pass over the unpadded columns, in their order: each tile's rows, and itself.

        Every pass yields the same bits, or a logit could change sides of the threshold.
        """


class GivenLogits:
    """Logits that the caller already has, as one tile."""

    def __init__(self, logits: Tensor, mask: Tensor | None, options: Options) -> None:
        self.logits = as_three_dimensions(logits)
        self.tokens = Tokens(logits.shape[:-1].numel(), mask)
        self.options = options
        self.dtype = logits.dtype
        self.device = logits.device

    def __iter__(self) -> Iterator[tuple[slice, Tile]]:
        columns = self.options.local_vocab_size
        if self.tokens.total and columns:
            yield slice(None), self.options.tile(self.logits[..., :columns], mask=self.tokens.mask)


def empty_stats(tiles: LogitsTiles) -> Tensor:
    """Packed `RowStats` of rows that have seen no logit yet."""
    shape = (tiles.tokens.num_rows, len(RowStats._fields))
    stats = torch.zeros(shape, dtype=torch.float64, device=tiles.device)
    RowStats(*stats.T).max_logit.fill_(-math.inf)
    return stats


def as_three_dimensions(logits: Tensor) -> Tensor:
    """[outer, inner, columns], which holds a slice such as `logits[:, :-1]` without a copy.

    A view, unless three or more leading dimensions have unrelated strides.
    """
    shape = logits.shape
    if len(shape) <= 3:
        return logits[(None,) * (3 - len(shape))]
    for split in range(1, len(shape) - 1):
        try:
            return logits.view(shape[:split].numel(), shape[split:-1].numel(), shape[-1])
        except RuntimeError:
            continue
    return logits.reshape(1, shape[:-1].numel(), shape[-1])
