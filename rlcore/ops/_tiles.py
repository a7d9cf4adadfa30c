"""Logits as a sequence of tiles, so that the forward pass need not know whether they exist whole."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from ._kernels import Tile
from ._options import Options


class LogitsTiles(Protocol):
    """This rank's logits. Masked tokens are either flagged in `mask` or left out of the rows."""

    num_tokens: int  # in the call
    num_rows: int  # in the tiles
    mask: Tensor | None  # bool [rows]
    positions: Tensor | None  # int64 [rows]: each row's token, if some were left out
    dtype: torch.dtype
    device: torch.device

    def __iter__(self) -> Iterator[tuple[slice, int, Tile]]:
        """One pass over the unpadded columns: each tile's rows, its first local column, and itself.

        Every pass yields the same bits, or a logit could change sides of the threshold.
        """


class GivenLogits:
    """Logits that the caller already has, as one tile."""

    positions: Tensor | None = None

    def __init__(self, logits: Tensor, mask: Tensor | None, options: Options) -> None:
        self.logits = as_three_dimensions(logits)
        self.mask = mask
        self.options = options
        self.num_rows = self.num_tokens = logits.shape[:-1].numel()
        self.dtype = logits.dtype
        self.device = logits.device

    def __iter__(self) -> Iterator[tuple[slice, int, Tile]]:
        options = self.options
        if self.num_rows and options.local_vocab_size:
            logits = self.logits[..., : options.local_vocab_size]
            yield slice(None), 0, Tile(logits, self.mask, options.transform, options.chunk_size)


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


def scatter_rows(values: Tensor, positions: Tensor, num_tokens: int) -> Tensor:
    """From [rows, n] to [tokens, n], with zeros for the tokens that were left out."""
    return values.new_zeros(num_tokens, values.shape[1]).index_copy_(0, positions, values)
