"""The correction for tokens that were drawn by a sampler whose logprobs differ from the
trainer's.
"""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._checks import check_choice
from ._contract import LOG_RATIO_LIMIT, masked, row_mean

Range = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class SamplerCorrection:
    """Importance weights: the trainer's probability over the sampler's, of each token or of its
    whole sequence.

    Each range is (low, high), ends included, and judges the ratios before any other range has
    acted. `truncate` clamps a weight to its range, and `mask` sets one outside its range to 0
    (IcePop). `mask_sequences` sets a row's weights to 0 if the geometric mean of its tokens' ratios
    is outside.
    """

    level: str = "token"
    truncate: Range | None = None
    mask: Range | None = None
    mask_sequences: Range | None = None

    def __post_init__(self) -> None:
        check_choice("level", self.level, ("token", "sequence"))
        for name in ("truncate", "mask", "mask_sequences"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, _as_range(name, getattr(self, name)))

    def weights(
        self, logprobs: Tensor, sampler_logprobs: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The weights, without a gradient, and which tokens are out of a range.

        Both are [b, s], 0 outside `mask`.
        """
        mask = mask.bool() & ~logprobs.isneginf()
        token_log_ratio = (masked(logprobs, mask) - masked(sampler_logprobs, mask)).detach()
        log_ratio = (
            token_log_ratio if self.level == "token" else token_log_ratio.sum(1, keepdim=True)
        )
        ratio = log_ratio.clamp(max=LOG_RATIO_LIMIT).exp()

        dropped = _outside(ratio, self.mask) | _outside(
            row_mean(token_log_ratio, mask).exp(), self.mask_sequences
        )
        # A token that the sampler could not have drawn has an infinite ratio.
        if self.truncate is None:
            dropped = dropped | log_ratio.isposinf()
        weights = ratio if self.truncate is None else ratio.clamp(*self.truncate)
        return masked(weights, mask & ~dropped), mask & (dropped | _outside(ratio, self.truncate))


def _outside(ratio: Tensor, bounds: Range | None) -> Tensor:
    if bounds is None:
        return torch.zeros_like(ratio, dtype=torch.bool)
    low, high = bounds
    return (ratio < low) | (ratio > high)


def _as_range(name: str, value: Any) -> Range:
    """A config file gives a list, which would make the correction unhashable."""
    try:
        low, high = value
    except (TypeError, ValueError):
        low = high = None
    if not (isinstance(low, numbers.Real) and isinstance(high, numbers.Real)):
        raise TypeError(f"{name} must be two numbers (low, high), not {value!r}")
    bounds = float(low), float(high)
    if not (0 <= bounds[0] <= bounds[1] and bounds[0] < math.inf and bounds[1] > 0):
        raise ValueError(
            f"{name} must be a range of ratios, with 0 <= low <= high and high above 0, "
            f"not {value!r}"
        )
    return bounds
