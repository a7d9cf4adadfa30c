"""The log of the probability outside some marked targets: the rest of the vocabulary.

One minus the targets' probabilities cancels when the model is confident, so the rest has an online
softmax of its own, with its own max. With r the rest's probability and p the whole distribution:

    d log r / d z_j = -p_j                for a marked j
                    = (1 - r) p_j / r     for any other
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ._kernels._rows import rescale_to_global_max, sum_over_repeats
from ._kernels._types import Coefficients, LogitsGradient, Softmax, Tile, Transform
from ._options import Options
from ._tiles import LogitsTiles, empty_stats

_MOST_COPIED = {"cpu": 1 << 21, "gpu": 1 << 26}  # elements
_SPARE_COLUMNS = 16  # one would do, but wide loads need aligned rows


class RestSums:
    """Follows a pass over the tiles, and sums what is outside the `marked` of the `targets`."""

    def __init__(
        self, tiles: LogitsTiles, targets: Tensor, marked: Tensor, options: Options
    ) -> None:
        self._tiles, self._options = tiles, options
        self._ids = targets.where(marked, -1)
        # A soft cap would make -inf finite, so a threshold drops it first.
        self._thresholds = targets.new_full(
            targets.shape[:1], torch.finfo(torch.float32).min, dtype=torch.float32
        )

    def empty_stats(self) -> Tensor:
        return empty_stats(self._tiles)

    def accumulate(self, rows: slice, tile: Tile, stats: Tensor) -> None:
        """Reads a copy with -inf at the marked ids. The logits may be the caller's, and whole."""
        outer, inner, columns = tile.logits.shape
        elements = tile.most_elements or _MOST_COPIED["cpu" if tile.logits.is_cpu else "gpu"]
        step = max(_SPARE_COLUMNS, elements // (outer * inner) // _SPARE_COLUMNS * _SPARE_COLUMNS)
        ids = self._ids[rows].view(outer, inner, self._ids.shape[1])
        for first in range(0, columns, step):
            width = min(step, columns - first)
            # A spare column takes the ids outside the part: filtering them would be a host sync.
            copy = tile.logits.new_empty(outer, inner, width + _SPARE_COLUMNS)
            part = copy[..., :width].copy_(tile.logits[..., first : first + width])
            slots = ids - (tile.first_id + first)
            copy.scatter_(2, slots.clamp_(-1, width).remainder_(width + 1), -math.inf)
            self._options.kernels.accumulate_kept(
                self._options.tile(part, mask=tile.mask), self._thresholds[rows], False, stats
            )


class Rest(NamedTuple):
    """What backward needs. It is the same on every rank."""

    marked: Tensor  # bool [rows, K]
    max_logit: Tensor  # float64 [rows], as is the sum; raw
    sum_exp: Tensor

    @staticmethod
    def of(marked: Tensor, stats: Tensor, transform: Transform) -> Rest:
        """From every rank's packed `RowStats`."""
        whole = rescale_to_global_max(stats, transform)
        return Rest(marked, whole.max_logit, whole.sum_exp.sum(0))

    def _below_max(self, softmax: Softmax, transform: Transform) -> Tensor:
        shift = transform(self.max_logit) - transform(softmax.max_logit)
        return shift.masked_fill(self.sum_exp == 0, 0)

    def logprobs(self, softmax: Softmax, transform: Transform) -> Tensor:
        """float64 [rows]. A target that scored NaN was not left out, so it spoils the row."""
        logprobs = self._below_max(softmax, transform) + (self.sum_exp / softmax.sum_exp).log()
        return logprobs.clamp_(max=0).masked_fill_(softmax.target_logits.isnan().any(1), math.nan)

    def add_gradient(
        self,
        gradient: LogitsGradient,
        softmax: Softmax,
        grad: Tensor,
        mask: Tensor | None,
        transform: Transform,
    ) -> LogitsGradient:
        # An empty rest scores a constant -inf, so its upstream gradient is dropped.
        empty = self.sum_exp == 0
        grad = grad.double().masked_fill(empty, 0) * transform.scale
        marked_mass = -self.logprobs(softmax, transform).expm1()
        factor = (grad * marked_mass / self.sum_exp).masked_fill_(empty, 0)

        # 1. Away from the targets, measure from the rest's max, or 1 / r could overflow. The
        #    kernels overwrite the columns that lie above it, which are all targets.
        old = Coefficients(*gradient.coefficients.double().T)
        shift = self._below_max(softmax, transform)
        rescale = shift.exp()
        coefficients = old._replace(
            max_logit=torch.where(empty, old.max_logit, self.max_logit),
            softmax=old.softmax * rescale + factor,
            kept=(old.kept + old.entropy * shift) * rescale,
            entropy=old.entropy * rescale,
        )

        # 2. At the targets. One that is not marked may repeat one that is.
        logits = softmax.target_logits.double()
        shifted = transform(logits) - transform(softmax.max_logit)[:, None]
        at_targets = torch.where(
            sum_over_repeats(self.marked.double(), softmax.targets) > 0,
            -(grad / softmax.sum_exp)[:, None] * shifted.exp(),
            factor[:, None] * (shifted - shift[:, None]).exp(),
        )
        if transform.softcap is not None:
            at_targets *= 1 - torch.tanh(logits / transform.softcap).square()
        active = gradient.active | (grad != 0)
        return gradient._replace(
            active=active if mask is None else active & mask,
            coefficients=torch.stack(coefficients, 1).float(),
            target_grads=(gradient.target_grads + at_targets).float(),
        )
