"""The primitives that a back end supplies. Each makes one pass over a tile and knows nothing of sharding.

The ops use these words for one row of logits, in Python, Triton and C++ alike:

    x                 a raw logit, as the model gave it
    z                 a scaled logit: x after soft cap and temperature
    shifted           z - max z, which is never positive
    sum_exp           the sum of exp(shifted), so that lse = max z + log(sum_exp)
    sum_exp_shifted   the sum of exp(shifted) * shifted, from which the entropy follows
    threshold         the lowest raw logit that top-k and top-p keep
"""

from __future__ import annotations

import functools
import importlib
import warnings
from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

# Histograms sum exp(shifted) in fixed point, so that neither order nor sharding changes a sum.
FIXED_POINT_ONE = 2.0**40
HISTOGRAM_BINS = 256


@dataclass(frozen=True)
class Transform:
    """z = scale * softcap * tanh(x / softcap), or scale * x without a soft cap."""

    scale: float  # 1 / temperature
    softcap: float | None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.softcap is not None:
            logits = self.softcap * torch.tanh(logits / self.softcap)
        return logits if self.scale == 1 else logits * self.scale


@dataclass(frozen=True)
class Tile:
    """Some rows and columns of this rank's logits."""

    logits: Tensor  # [outer, inner, columns] with any strides; outer * inner rows
    mask: Tensor | None  # bool [rows]; where it is false, the row may hold anything
    transform: Transform
    chunk_size: int | None  # the most rows in a temporary


class RowStats(NamedTuple):
    """The state of an online softmax. Kernels take it packed in this order, as float64 [rows, 3]."""

    max_logit: Tensor  # raw
    sum_exp: Tensor
    sum_exp_shifted: Tensor


class Coefficients(NamedTuple):
    """The gradient of a row away from its targets, as _backward.py derives it:

        exp(shifted) * (softmax + [x >= threshold] * (kept + entropy * shifted)) * d(soft cap)/dx

    Kernels take them packed in this order, as float32 [rows, 5].
    """

    max_logit: Tensor  # raw
    threshold: Tensor
    softmax: Tensor
    kept: Tensor
    entropy: Tensor


class Kernels(Protocol):
    """A back end, which is a module of this package.

    Per-row tensors are contiguous. `accumulate_*` update their last argument in place, so that a
    row may arrive in several tiles.
    """

    NAME: str
    DEVICE_TYPES: tuple[str, ...] | None  # None for any

    def accumulate_stats(self, tile: Tile, thresholds: Tensor | None, entropy: bool, stats: Tensor) -> None:
        """Updates packed `RowStats`. The sums cover x >= threshold; only `entropy` needs the second."""

    def write_gradient(
        self,
        tile: Tile,
        out: Tensor,
        coefficients: Tensor,
        softmax_only: bool,
        target_columns: Tensor,
        target_grads: Tensor,
    ) -> None:
        """Writes the gradient that packed `Coefficients` describe, and 0 in masked rows.

        `softmax_only` promises that `kept` and `entropy` are 0. Then `target_grads` [rows, K]
        overwrite `target_columns` [rows, K], where those lie in the tile. `out` has contiguous
        rows, and may be the tile's logits.
        """

    def accumulate_top(self, tile: Tile, first_id: int, keys: Tensor) -> None:
        """Keeps the k largest `_ordering.pack` keys in keys [rows, k], in no particular order."""

    def accumulate_histogram(
        self,
        tile: Tile,
        max_logits: Tensor | None,
        lows: Tensor,
        highs: Tensor,
        bit_shift: int,
        negligible: float,
        bins: Tensor,
    ) -> None:
        """For low <= x <= high, adds to int64 bins [rows, 256] at `_ordering.digit(x, bit_shift)`.

        It adds exp(shifted) * FIXED_POINT_ONE, or 1 without `max_logits`. An exp(shifted) under
        `negligible` may go to bin 0 instead.
        """


def _load(name: str) -> Kernels:
    return cast(Kernels, importlib.import_module(f"{__name__}._{name}"))


@functools.cache
def _default(device_type: str) -> Kernels:
    name = {"cuda": "triton", "cpu": "native"}.get(device_type, "torch")
    try:
        return _load(name)
    except ImportError as error:
        message = f"rlcore is using its slower 'torch' back end, not {name!r}: {error}"
        warnings.warn(message, stacklevel=1)
        return _load("torch")


def choose(backend: str | None, device: torch.device) -> Kernels:
    if backend is None:
        return _default(device.type)
    if backend not in ("triton", "native", "torch"):
        raise ValueError(f"backend must be 'triton', 'native', 'torch' or None, not {backend!r}")
    kernels = _load(backend)
    if kernels.DEVICE_TYPES is not None and device.type not in kernels.DEVICE_TYPES:
        raise ValueError(f"the {backend!r} back end cannot run on {device}")
    return kernels


def default_backend(device: torch.device | str) -> str:
    """The name of the back end that the ops use on `device`: "triton", "native" or "torch"."""
    return _default(torch.device(device).type).NAME
