"""Tiles of logits computed from hidden states, cached up to a budget and recomputed beyond it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .._memory import empty_large
from ._gemm import Scratch, operand_dtype
from ._kernels import Tile
from ._options import Options


@dataclass(frozen=True)
class HeadOptions:
    """What the fused head takes beyond `Options`."""

    logits_dtype: torch.dtype
    cache_bytes: int
    reduce_hidden_grad: bool
    differentiable: bool


def _tile_shape(device: torch.device, gemm_dtype: torch.dtype, save_memory: bool) -> tuple[int, int]:
    """Rows and columns."""
    if device.type != "cpu":
        return (4096, 2048) if save_memory else (8192, 8192)
    if not save_memory:
        return (1024, 4096)
    return (1024, 1024) if gemm_dtype == torch.float32 else (1024, 2048)


class HeadTiles:
    """The logits of `hidden[positions] @ weight.T + bias`, a block of columns at a time.

    With columns outermost, backward finishes each row of the weight gradient once and never rounds
    a partial sum.
    """

    mask: Tensor | None = None  # masked tokens are not among `positions`

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        positions: Tensor | None,
        options: Options,
        head_options: HeadOptions,
    ) -> None:
        self.hidden, self.weight, self.bias = hidden, weight, bias
        self.positions = positions
        self.options = options
        self.num_tokens = len(hidden)
        self.num_rows = len(hidden if positions is None else positions)
        self.dtype = head_options.logits_dtype
        self.device = hidden.device
        self.gemm_dtype = operand_dtype(self.dtype, self.device)

        budget = head_options.cache_bytes
        height, self.width = _tile_shape(self.device, self.gemm_dtype, save_memory=budget == 0)
        self.height = min(height, options.chunk_size or height)

        # The cache holds the first blocks of columns, whole and one after another.
        self.cache: Tensor | None = None
        column_bytes = self.num_rows * self.dtype.itemsize
        self._cacheable_columns = options.local_vocab_size
        if self._cacheable_columns * column_bytes > budget:
            self._cacheable_columns = budget // (self.width * column_bytes) * self.width
        self._cached_columns = 0

        self._hidden_scratch = Scratch(self.gemm_dtype, self.device)
        self._weight_scratch = Scratch(self.gemm_dtype, self.device)
        self.product_scratch = Scratch(self.gemm_dtype, self.device)
        self.logits_scratch = Scratch(self.dtype, self.device)

    def start_caching(self) -> None:
        self.cache = empty_large((self.num_rows * self._cacheable_columns,), self.dtype, self.device)

    def resume_from(self, cache: Tensor) -> None:
        """Takes over the cache that forward filled."""
        self.cache = cache
        self._cached_columns = self._cacheable_columns

    def column_blocks(self) -> Iterator[slice]:
        return _blocks(self.options.local_vocab_size, self.width)

    def row_blocks(self) -> Iterator[slice]:
        return _blocks(self.num_rows, self.height)

    def weight_block(self, columns: slice) -> Tensor:
        """In the GEMMs' dtype, and valid until the next call."""
        return self._weight_scratch.convert(self.weight[columns])

    def hidden_block(self, rows: Tensor | slice) -> Tensor:
        """In the GEMMs' dtype, and valid until the next call."""
        tokens = rows if self.positions is None else self.positions[rows]
        return self._hidden_scratch.convert(self.hidden[tokens])

    def cached_logits(self, columns: slice) -> Tensor | None:
        return self._cache_slot(columns) if columns.stop <= self._cached_columns else None

    def _cache_slot(self, columns: slice) -> Tensor | None:
        if self.cache is None or columns.stop > self._cacheable_columns:
            return None
        rows = self.num_rows
        return self.cache[rows * columns.start : rows * columns.stop].view(rows, -1)

    def compute_logits(self, hidden: Tensor, weight: Tensor, columns: slice, out: Tensor | None = None) -> Tensor:
        """From a block of each operand. Without `out`, the result is valid until the next call."""
        if out is None:
            out = self.logits_scratch.take(len(hidden), len(weight))
        product = out if self.dtype == self.gemm_dtype else self.product_scratch.take(*out.shape)
        if self.bias is None:
            torch.mm(hidden, weight.T, out=product)
        else:
            torch.addmm(self.bias[columns].to(self.gemm_dtype), hidden, weight.T, out=product)
        return out if product is out else out.copy_(product)

    def __iter__(self) -> Iterator[tuple[slice, int, Tile]]:
        if not self.num_rows:
            return
        for columns in self.column_blocks():
            if (cached := self.cached_logits(columns)) is not None:
                for rows in self.row_blocks():
                    yield rows, columns.start, self._tile(cached[rows])
                continue
            slot, weight = self._cache_slot(columns), self.weight_block(columns)
            for rows in self.row_blocks():
                out = None if slot is None else slot[rows]
                logits = self.compute_logits(self.hidden_block(rows), weight, columns, out)
                yield rows, columns.start, self._tile(logits)
            if slot is not None:
                self._cached_columns = columns.stop

    def _tile(self, logits: Tensor) -> Tile:
        return Tile(logits[None], None, self.options.transform, self.options.chunk_size)


def _blocks(length: int, size: int) -> Iterator[slice]:
    for first in range(0, length, size):
        yield slice(first, min(first + size, length))
