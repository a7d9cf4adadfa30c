"""Tiles of logits computed from hidden states, kept up to a budget and recomputed beyond it."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from .._memory import empty_large
from ._gemm import Scratch, operand_dtype
from ._kernels import Tile
from ._problem import Problem


def _tile_shape(device: torch.device, operands: torch.dtype, frugal: bool) -> tuple[int, int]:
    if device.type != "cpu":
        return (4096, 2048) if frugal else (8192, 8192)
    return (1024, 1024 if operands == torch.float32 else 2048) if frugal else (1024, 4096)


class HeadTiles:
    """The logits of `hidden[positions] @ weight.T + bias`, a block of columns at a time.

    With columns outermost, backward finishes each row of the weight gradient once and never rounds a partial sum.
    """

    live: Tensor | None = None

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        positions: Tensor | None,
        problem: Problem,
        dtype: torch.dtype,
        cache_bytes: int,
    ) -> None:
        self.hidden, self.weight, self.bias, self.positions, self.problem = hidden, weight, bias, positions, problem
        self.tokens, self.dtype, self.device = len(hidden), dtype, hidden.device
        self.rows = len(hidden if positions is None else positions)
        self.operands = operand_dtype(dtype, self.device)
        height, self.width = _tile_shape(self.device, self.operands, frugal=cache_bytes == 0)
        self.height = min(height, problem.chunk_size or height)
        self.cache: Tensor | None = None  # whole blocks of columns, one after another
        blocks = cache_bytes // max(1, self.rows * self.width * dtype.itemsize)
        self._cacheable = problem.columns
        if self.rows * problem.columns * dtype.itemsize > cache_bytes:
            self._cacheable = blocks * self.width
        self._cached = 0
        self._inputs, self._weights, self.products = (Scratch(self.operands, self.device) for _ in range(3))
        self.logits = Scratch(dtype, self.device)

    def start_caching(self) -> None:
        self.cache = empty_large((self.rows * self._cacheable,), self.dtype, self.device)

    def resume_from(self, cache: Tensor) -> None:
        self.cache, self._cached = cache, self._cacheable

    def column_blocks(self) -> Iterator[slice]:
        for first in range(0, self.problem.columns, self.width):
            yield slice(first, min(first + self.width, self.problem.columns))

    def row_blocks(self) -> Iterator[slice]:
        for first in range(0, self.rows, self.height):
            yield slice(first, min(first + self.height, self.rows))

    def weights(self, columns: slice) -> Tensor:
        return self._weights.convert(self.weight[columns])

    def inputs(self, rows: Tensor | slice) -> Tensor:
        return self._inputs.convert(self.hidden[rows if self.positions is None else self.positions[rows]])

    def cached(self, columns: slice) -> Tensor | None:
        return self._cache_block(columns) if columns.stop <= self._cached else None

    def _cache_block(self, columns: slice) -> Tensor | None:
        if self.cache is None or columns.stop > self._cacheable:
            return None
        return self.cache[self.rows * columns.start : self.rows * columns.stop].view(self.rows, -1)

    def compute(self, inputs: Tensor, weights: Tensor, columns: slice, out: Tensor | None = None) -> Tensor:
        out = self.logits.take(len(inputs), len(weights)) if out is None else out
        product = out if self.dtype == self.operands else self.products.take(*out.shape)
        if self.bias is None:
            torch.mm(inputs, weights.T, out=product)
        else:
            torch.addmm(self.bias[columns].to(self.operands), inputs, weights.T, out=product)
        return out if product is out else out.copy_(product)

    def tiles(self) -> Iterator[tuple[slice, int, Tile]]:
        for columns in self.column_blocks() if self.rows else ():
            block = self._cache_block(columns)
            weights = None if columns.stop <= self._cached else self.weights(columns)
            for rows in self.row_blocks():
                logits = None if block is None else block[rows]
                if weights is not None:
                    logits = self.compute(self.inputs(rows), weights, columns, logits)
                assert logits is not None
                yield rows, columns.start, Tile(logits[None], None, self.problem.transform, self.problem.chunk_size)
            if block is not None:
                self._cached = max(self._cached, columns.stop)
