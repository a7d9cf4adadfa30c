"""Tiles of logits computed from hidden states, cached up to a budget and recomputed beyond it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .._memory import empty_large
from ._gemm import ConvertedRows, Scratch, operand_dtype, write_product
from ._kernels._types import Tile
from ._options import Options
from ._tiles import Tokens

# Rows and columns. A CPU's GEMM packs the hidden states anew for each tile, which takes a wide one
# to pay for. A GPU's is large so that launches are few.
_TILES = {"cpu": (1024, 8192), "gpu": (8192, 8192)}
_NARROW_COLUMNS = {"cpu": 1024, "gpu": 4096}  # for a caller who saves memory with no cache
_COLUMN_STEP = 256  # GEMMs like their sizes round
_MOST_WIDENING = 4


@dataclass(frozen=True)
class HeadOptions:
    """What the fused head takes beyond `Options`."""

    logits_dtype: torch.dtype
    cache_bytes: int
    reduce_hidden_grad: bool
    differentiable: bool
    untruncated: bool = False  # whether a gradient is expected through the untruncated logprobs


def _tile_shape(
    rows: int, options: Options, device: torch.device, save_memory: bool
) -> tuple[int, int]:
    """Rows and columns. A bound on the elements narrows a tile before it shortens it.

    Every further block of rows reads the weight again, and makes its gradient a sum.
    """
    on_cpu = device.type == "cpu"
    tallest, widest = _TILES["cpu" if on_cpu else "gpu"]
    narrowest = _COLUMN_STEP if on_cpu else 4 * _COLUMN_STEP
    elements = tallest * widest
    if save_memory:
        widest = _NARROW_COLUMNS["cpu" if on_cpu else "gpu"]
    elif not on_cpu:
        widest *= _MOST_WIDENING
    elements = min(elements, options.most_elements or elements)

    height = _even_parts(rows, tallest)
    width = min(widest, elements // height // _COLUMN_STEP * _COLUMN_STEP)
    if width < narrowest:
        width = max(1, min(narrowest, options.local_vocab_size))
        height = _even_parts(rows, min(tallest, elements // width))
    return height, width


def _even_parts(length: int, longest: int) -> int:
    """The size that cuts `length` into the fewest parts, as equal as they can be."""
    length = max(length, 1)
    return math.ceil(length / math.ceil(length / longest))


class HeadTiles:
    """The logits of `hidden @ weight.T + bias`, a block of columns at a time.

    `hidden` has only the live rows.

    With columns outermost, backward finishes each row of the weight gradient once and never rounds
    a partial sum.
    """

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        tokens: Tokens,
        options: Options,
        head_options: HeadOptions,
    ) -> None:
        self.hidden, self.weight, self.bias = hidden, weight, bias
        self.tokens = tokens
        self.options = options
        self.dtype = head_options.logits_dtype
        self.device = hidden.device
        self.gemm_dtype = operand_dtype(hidden, weight, self.dtype)

        budget = head_options.cache_bytes
        self.height, self.width = _tile_shape(
            len(hidden), options, self.device, save_memory=budget == 0
        )

        # The cache holds the first blocks of columns, whole and one after another.
        self.cache: Tensor | None = None
        self._column_bytes = len(hidden) * self.dtype.itemsize
        self._cacheable_columns = options.local_vocab_size
        self._cached_columns = 0
        self.limit_cache(budget)

        self.hidden_blocks = ConvertedRows(hidden, self.gemm_dtype)
        self.weight_blocks = ConvertedRows(weight, self.gemm_dtype)
        self.logits_scratch = self.operand_scratch = Scratch(self.dtype, self.device)
        if self.gemm_dtype != self.dtype:
            self.operand_scratch = Scratch(self.gemm_dtype, self.device)

    @property
    def cache_bytes(self) -> int:
        return self._cacheable_columns * self._column_bytes

    def limit_cache(self, budget: int) -> None:
        """Before caching starts or resumes."""
        if self.cache_bytes > budget:
            self._cacheable_columns = budget // (self.width * self._column_bytes) * self.width

    def start_caching(self) -> None:
        self.cache = self._new_cache(len(self.hidden))

    def resume_from(self, cache: Tensor) -> None:
        """Takes over the cache that forward filled."""
        self.cache = cache
        self._cached_columns = self._cacheable_columns

    def shrink_cache(self, rows: Tensor) -> None:
        """Keeps only `rows`. From then on, `cached_logits` has only those."""
        smaller = self._new_cache(len(rows))
        cached_columns = self._cached_columns if len(rows) else 0
        for columns in _blocks(cached_columns, self.width):
            torch.index_select(
                self._slot(self.cache, columns), 0, rows, out=self._slot(smaller, columns)
            )
        self.cache = smaller

    def _new_cache(self, rows: int) -> Tensor:
        return empty_large((rows, self._cacheable_columns), self.dtype, self.device)

    @staticmethod
    def _slot(cache: Tensor | None, columns: slice) -> Tensor:
        assert cache is not None
        rows = len(cache)
        return cache.view(-1)[rows * columns.start : rows * columns.stop].view(
            rows, columns.stop - columns.start
        )

    def cached_logits(self, columns: slice) -> Tensor | None:
        return self._slot(self.cache, columns) if columns.stop <= self._cached_columns else None

    def column_blocks(self) -> Iterator[slice]:
        return _blocks(self.options.local_vocab_size, self.width)

    def row_blocks(self) -> Iterator[slice]:
        return _blocks(len(self.hidden), self.height)

    def compute_logits(self, hidden: Tensor, columns: slice, out: Tensor | None = None) -> Tensor:
        """For a block of rows. Without `out`, the result is valid until the next call."""
        weight = self.weight_blocks[columns]
        if out is None:
            out = self.logits_scratch.take(len(hidden), len(weight))
        bias = None if self.bias is None else self.bias[columns]
        if self.gemm_dtype.itemsize <= self.dtype.itemsize:
            return write_product(out, hidden, weight.T, bias)
        return out.copy_(
            write_product(self.operand_scratch.take(*out.shape), hidden, weight.T, bias)
        )

    def __iter__(self) -> Iterator[tuple[slice, Tile]]:
        if not len(self.hidden):
            return
        for columns in self.column_blocks():
            if (cached := self.cached_logits(columns)) is not None:
                for rows in self.row_blocks():
                    yield rows, self.options.tile(cached[None, rows], columns.start)
                continue
            caching = self.cache is not None and columns.stop <= self._cacheable_columns
            for rows in self.row_blocks():
                out = self._slot(self.cache, columns)[rows] if caching else None
                logits = self.compute_logits(self.hidden_blocks[rows], columns, out)
                yield rows, self.options.tile(logits[None], columns.start)
            if caching:
                self._cached_columns = columns.stop


def _blocks(length: int, size: int) -> Iterator[slice]:
    for first in range(0, length, size):
        yield slice(first, min(first + size, length))
