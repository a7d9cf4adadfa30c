"""Where tiles of logits come from. The passes in _forward.py and _truncation.py run on any source."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from ._kernels import Tile
from ._problem import Problem


class Source(Protocol):
    rows: int
    dtype: torch.dtype
    device: torch.device
    live: Tensor | None  # bool [rows]
    positions: Tensor | None  # where the rows lie among the call's `tokens` positions, if some were dropped
    tokens: int

    def tiles(self) -> Iterator[tuple[slice, int, Tile]]:
        """One pass over the unpadded local columns: rows, first local column and tile. Each pass has the same bits."""


class GivenLogits:
    """Logits that the caller already has, as one tile."""

    positions: Tensor | None = None

    def __init__(self, logits: Tensor, live: Tensor | None, problem: Problem) -> None:
        self.logits, self.live, self.problem = as_three_dimensions(logits), live, problem
        self.rows = self.tokens = logits.shape[:-1].numel()
        self.dtype, self.device = logits.dtype, logits.device

    def tiles(self) -> Iterator[tuple[slice, int, Tile]]:
        problem = self.problem
        if self.rows and problem.columns:
            logits = self.logits[..., : problem.columns]
            yield slice(None), 0, Tile(logits, self.live, problem.transform, problem.chunk_size)


def as_three_dimensions(logits: Tensor) -> Tensor:
    """[outer, inner, columns]: a view, unless three or more leading dimensions have unrelated strides."""
    shape = logits.shape
    if len(shape) <= 3:
        return logits[(None,) * (3 - len(shape))]
    for split in range(1, len(shape) - 1):
        try:
            return logits.view(shape[:split].numel(), shape[split:-1].numel(), shape[-1])
        except RuntimeError:
            continue
    return logits.reshape(1, shape[:-1].numel(), shape[-1])
