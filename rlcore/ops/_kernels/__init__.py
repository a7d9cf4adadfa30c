"""The primitives that a back end supplies. None of them takes part in a collective.

The ops use these words for one row of logits, in Python, Triton and C++ alike:

    x                 a raw logit, as the model gave it
    z                 a scaled logit: x after soft cap and temperature
    shifted           z - max z, which is never positive
    sum_exp           the sum of exp(shifted), so that lse = max z + log(sum_exp)
    sum_exp_shifted   the sum of exp(shifted) * shifted, from which the entropy follows
    threshold         the lowest raw logit that top-k and top-p keep
    candidates        the best few logits, each with its id
"""

from __future__ import annotations

import functools
import importlib
import warnings
from typing import Protocol, cast

import torch
from torch import Tensor

from ._types import (
    DivergenceGradient,
    LogitsGradient,
    OutputGrads,
    Outputs,
    Scan,
    Softmax,
    SparseMatrix,
    Tile,
    Transform,
    Truncation,
)


class Kernels(Protocol):
    """A back end, which is a module of this package.

    Per-row tensors are contiguous. `accumulate_*` update their last argument in place, so that a
    row may arrive in several tiles, in the order of their ids.
    """

    NAME: str
    DEVICE_TYPES: tuple[str, ...] | None  # None for any

    # One pass over a tile.

    def accumulate_scan(self, tile: Tile, targets: Tensor, entropy: bool, scan: Scan) -> None:
        """Only `entropy` needs `sum_exp_shifted`.

        The candidates are left in no particular order.
        """

    def accumulate_kept(self, tile: Tile, thresholds: Tensor, entropy: bool, stats: Tensor) -> None:
        """Updates packed `RowStats` whose sums cover x >= threshold."""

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

    def write_gradient(self, tile: Tile, gradient: LogitsGradient, out: Tensor) -> None:
        """Writes 0 in masked rows.

        `out` has contiguous rows and any dtype, and may be the tile's logits.
        """

    def draw_columns(
        self, tile: Tile, max_logits: Tensor, thresholds: Tensor | None, fractions: Tensor
    ) -> Tensor:
        """Each row's first column at which the kept probability so far reaches a fraction, above 0,
        of the tile's.
        """

    # One pass over a tile from each of two heads: [1, rows, columns], with contiguous rows, no
    # mask, and any two dtypes.

    def accumulate_divergence(self, p: Tile, q: Tile, stats: Tensor) -> None:
        """Updates the packed `DivergenceStats` of KL(p || q)."""

    def write_divergence_gradient(
        self, student: Tile, teacher: Tile, gradient: DivergenceGradient, out: Tensor, add: bool
    ) -> None:
        """Writes the student's dL/dx to `out` [rows, columns], or with `add` adds it."""

    # A few numbers per row, in float64.

    def truncate_candidates(
        self, scan: Scan, top_k: int, top_p: float, transform: Transform
    ) -> Truncation:
        """From at least `top_k` sorted candidates of the whole vocabulary."""

    def finish_softmax(
        self,
        scan: Scan,
        targets: Tensor,
        truncation: Truncation | None,
        mask: Tensor | None,
        transform: Transform,
    ) -> tuple[Softmax, Outputs]:
        """`scan.stats` are every rank's, [ranks, rows, 3]."""

    def logits_gradient(
        self,
        softmax: Softmax,
        grads: OutputGrads,
        mask: Tensor | None,
        transform: Transform,
        truncated: bool,
    ) -> LogitsGradient: ...

    # Products that touch only some rows of the weight. They sum in float32.

    def sampled_product(self, hidden: Tensor, weight: Tensor, columns: Tensor) -> Tensor:
        """`(hidden @ weight.T).gather(1, columns)` in float32, and NaN for a column that `weight`
        lacks.
        """

    def add_sparse_product(self, total: Tensor, left: SparseMatrix, right: Tensor) -> None:
        """total += left @ right, for a contiguous total of any dtype."""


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
