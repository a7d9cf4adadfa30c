"""The critic's loss."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._checks import check_positive
from ._contract import Metrics, Scores, Totals, masked


@dataclass(frozen=True)
class ClippedValueLoss:
    """PPO's value loss: half the larger squared error of the value and of the value kept within
    `clip` of the old one.

    Reads `returns` [B, S] or [B] and, unless `clip` is None, `old_values` [B, S].
    """

    clip: float | None = 0.2

    def __post_init__(self) -> None:
        check_positive("clip", self.clip, optional=True)

    @property
    def required_fields(self) -> Mapping[str, str]:
        return {"returns": "B|BS"} | ({} if self.clip is None else {"old_values": "BS"})

    def __call__(
        self, scores: Scores, batch: Mapping[str, Any], totals: Totals
    ) -> tuple[Tensor, Metrics]:
        mask = scores.mask.bool()
        values, returns = masked(scores.values, mask), masked(batch["returns"], mask)
        error = clipped_error = (values - returns).square()
        if self.clip is not None:
            old = masked(batch["old_values"], mask)
            clipped_error = (values.clamp(old - self.clip, old + self.clip) - returns).square()
        clipped = clipped_error > error
        metrics: Metrics = {"value_clip_fraction": clipped.sum() / totals.tokens}
        return torch.where(clipped, clipped_error, error).sum() / (2 * totals.tokens), metrics
