"""A bucket is whole tensors of one dtype, end to end.

With one dtype, each of them is aligned without padding.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._memory import empty_large

Shape = tuple[int, ...]


class Bucket(NamedTuple):
    dtype: torch.dtype
    names: list[str]
    shapes: list[Shape]

    @property
    def numel(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def empty(self, device: torch.device) -> Tensor:
        return empty_large([self.numel], self.dtype, device)

    def unpack(self, flat: Tensor) -> Iterator[tuple[str, Tensor]]:
        """As views."""
        parts = flat.split_with_sizes(list(map(math.prod, self.shapes)))
        return zip(self.names, map(Tensor.view, parts, self.shapes))


def default_bucket_bytes(device: torch.device) -> int:
    """On a CPU, a bucket that stays in the cache costs little to pack. On a GPU, launches count."""
    return 16 << 20 if device.type == "cpu" else 256 << 20
