"""The primitives that a back end supplies. Each makes one pass over a tile and knows nothing of sharding."""

from __future__ import annotations

import functools
import importlib
import warnings
from dataclasses import dataclass
from typing import Protocol, cast

import torch
from torch import Tensor

MASS_UNIT = 2.0**40  # histogram masses are integers, so their sums do not depend on order or sharding


@dataclass(frozen=True)
class Transform:
    """z = scale * softcap * tanh(x / softcap), for a raw logit x."""

    scale: float
    softcap: float | None

    def __call__(self, logits: Tensor) -> Tensor:
        capped = logits if self.softcap is None else self.softcap * torch.tanh(logits / self.softcap)
        return capped if self.scale == 1 else capped * self.scale


@dataclass(frozen=True)
class Tile:
    logits: Tensor  # [outer, inner, columns] with any strides; its rows are the flattened first two dimensions
    live: Tensor | None  # bool [rows]; other rows are never read
    transform: Transform
    chunk_size: int | None  # the most rows in a temporary


class Kernels(Protocol):
    """Below, gap = z - z(max) and weight = exp(gap). Per-row tensors are contiguous, and `accumulate_*` update theirs
    in place, so that a row may arrive in several tiles."""

    def accumulate_stats(self, tile: Tile, floors: Tensor | None, entropy: bool, stats: Tensor) -> None:
        """float64 stats [rows, 3]: max x, sum of weight, sum of weight * gap (if `entropy`); sums over x >= floor."""

    def write_gradient(
        self, tile: Tile, out: Tensor, slopes: Tensor, plain: bool, columns: Tensor, values: Tensor
    ) -> None:
        """out = weight * (everywhere + [x >= floor] * (kept + kept_per_gap * gap)) * d(soft cap)/dx, 0 if not live.

        float32 slopes [rows, 5] holds max, floor, everywhere, kept, kept_per_gap; `plain` promises the last two are 0.
        Then values [rows, K] overwrite columns [rows, K], where those lie in the tile. `out` may be the tile's logits.
        """

    def accumulate_top(self, tile: Tile, first_id: int, keys: Tensor) -> None:
        """Keeps the k largest `_ordering.pack` keys in keys [rows, k], in no particular order."""

    def accumulate_histogram(
        self, tile: Tile, maxes: Tensor | None, lows: Tensor, highs: Tensor, shift: int, negligible: float, bins: Tensor
    ) -> None:
        """For low <= x <= high, adds weight * MASS_UNIT (1 without `maxes`) to int64 bins [rows, 256] at
        `_ordering.digit(x, shift)`. Weights under `negligible` may go to bin 0 instead."""


def _load(name: str) -> Kernels:
    return cast(Kernels, importlib.import_module(f"{__name__}._{name}"))


@functools.cache
def _default(device_type: str) -> Kernels:
    name = {"cuda": "triton", "cpu": "native"}.get(device_type, "torch")
    try:
        return _load(name)
    except ImportError as error:
        warnings.warn(f"rlcore is using its slower 'torch' back end, not {name!r}: {error}", stacklevel=1)
        return _load("torch")


def choose(backend: str | None, device: torch.device) -> Kernels:
    if backend is None:
        return _default(device.type)
    if backend not in ("triton", "native", "torch"):
        raise ValueError(f"backend must be 'triton', 'native', 'torch' or None, not {backend!r}")
    kernels = _load(backend)
    if backend != "torch" and device.type not in kernels.DEVICE_TYPES:  # type: ignore[attr-defined]
        raise ValueError(f"the {backend!r} back end cannot run on {device}")
    return kernels


def default_backend(device: torch.device | str) -> str:
    """The name of the back end that the ops use on `device`: "triton", "native" or "torch"."""
    return _default(torch.device(device).type).__name__.rpartition("_")[2]  # type: ignore[attr-defined]
