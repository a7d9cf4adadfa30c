"""Everything after the schedule: all ranks learn the metrics, or all raise."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._checks import warn_once
from .._distributed import gather_or_raise, own_rank, same_on_all_ranks
from .._megatron import ModelView
from ._metrics import Entry, MetricLog, reduce_metrics


class LossGradient(NamedTuple):
    """Two numbers that stand for the gradient of the loss with respect to the post-processor's outputs."""

    projection: float
    norm: float


class _RankOutcome(NamedTuple):
    metrics: list[Entry]
    gradient: LossGradient


class Outcome:
    """What a rank collects during the schedule.

    Other ranks wait for it there. So what it has to refuse it keeps in `refusal`, and it goes on with a loss of zero.
    """

    def __init__(self, view: ModelView, non_finite: str | None) -> None:
        self._view, self._non_finite = view, non_finite
        self.metrics = MetricLog()
        self.refusal: Exception | None = None
        self._gradients: list[Tensor] = []

    def watch(self, output: Tensor) -> None:
        """Takes note of the gradient that a loss of the user's sends to `output`."""

        def note(gradient: Tensor | None) -> None:
            if gradient is not None:
                flat = gradient.flatten().double()
                weights = torch.arange(len(flat), dtype=torch.float64, device=flat.device).cos()
                self._gradients.append(torch.stack([flat @ weights, flat @ flat]))

        output.register_hook(note)

    def agree(self) -> dict[str, float]:
        """Returns the metrics of all ranks, or raises what any of them had to refuse."""
        view = self._view

        def stage_metrics() -> list[Entry]:
            outcomes = dict(gather_or_raise(lambda: (own_rank(), self._own()), [view.tp, view.cp]))
            _check_same_loss(outcomes)
            return outcomes[own_rank()].metrics

        return reduce_metrics(gather_or_raise(stage_metrics, [view.pp, view.dp]))

    def _own(self) -> _RankOutcome:
        if self.refusal is not None:
            raise self.refusal
        projection, squares = torch.stack(self._gradients).sum(0).tolist() if self._gradients else (0.0, 0.0)
        outcome = _RankOutcome(self.metrics.own(self._view.device), LossGradient(projection, math.sqrt(squares)))
        if self._non_finite and not math.isfinite(_loss(outcome) + squares):
            raise ValueError(f"the loss or its gradient is not finite, and {self._non_finite}")
        return outcome


def _loss(outcome: _RankOutcome) -> float:
    return sum(entry.value for entry in outcome.metrics if entry.name == "loss")


def _check_same_loss(outcomes: dict[int, _RankOutcome]) -> None:
    """Each TP and CP rank takes the whole loss, and differentiates it for its own part of the model or the tokens."""
    (first_rank, first), *others = outcomes.items()
    for rank, other in others:
        ranks = f"ranks {first_rank} and {rank} hold one model replica, but their losses"
        if np.abs(np.subtract(other.gradient, first.gradient)).max() > 1e-3 * first.gradient.norm:
            cause = "a loss must not depend on the rank or on its random numbers"
            raise same_on_all_ranks(ValueError(f"{ranks} have different gradients, so the model's are wrong; {cause}"))
        # A term of each rank's own weights, say, is right in the gradient.
        if not np.isclose(_loss(other), _loss(first), rtol=1e-4, atol=1e-6, equal_nan=True):
            warn_once(f"{ranks} have different values")
