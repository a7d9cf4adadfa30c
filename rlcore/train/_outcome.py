"""Everything after the schedule: all ranks learn the metrics, or all raise."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._checks import warn_once
from .._distributed import RankPair, collectively, group_size
from .._megatron import ModelView
from ._metrics import MetricLog, reduce_metrics


class LossGradient(NamedTuple):
    """Two numbers that stand for the gradient of the loss with respect to the post-processor's
    outputs.
    """

    projection: float
    norm: float


class _LossReport(NamedTuple):
    value: float
    gradient: LossGradient
    output_norms: dict[str, float]  # to tell why two ranks' losses differ


class Outcome:
    """What a rank collects during the schedule.

    Other ranks wait for it there. So what it has to refuse it keeps for later, and it goes on
    with a loss of zero.
    """

    def __init__(self, view: ModelView, non_finite: str | None) -> None:
        self._view, self._non_finite = view, non_finite
        self.metrics = MetricLog()
        self._refusal: Exception | None = None
        self._gradients: list[Tensor] = []
        self._output_norms: dict[str, Any] = {}  # squared, by name

    def refuse(self, error: Exception) -> None:
        """The first refusal counts."""
        self._refusal = self._refusal or error

    def watch(self, name: str, output: Tensor) -> None:
        """Takes note of an output that a loss of the user's reads, and of the gradient it sends."""
        if group_size(self._view.tp) > 1:
            values = output.detach().flatten().float().nan_to_num(0.0, 0.0, 0.0)
            self._output_norms[name] = self._output_norms.get(name, 0) + values.square().sum()
        if not output.requires_grad:
            return

        def note(gradient: Tensor | None) -> None:
            if gradient is not None:
                flat = gradient.flatten().double()
                weights = torch.arange(len(flat), dtype=torch.float64, device=flat.device).cos()
                self._gradients.append(torch.stack([flat @ weights, flat @ flat]))

        output.register_hook(note)

    def agree(self) -> dict[str, float]:
        """Returns the metrics of all ranks, or raises what any of them had to refuse."""
        view = self._view
        with collectively([view.pp, view.dp]) as stages:
            # Each TP and CP rank takes the whole loss, and differentiates it for its part of the
            # model or the tokens.
            with collectively([view.tp, view.cp]) as ranks:
                if self._refusal is not None:
                    raise self._refusal
                metrics, gradient = self.metrics.own(view.device), self._gradient()
                loss = sum(entry.value for entry in metrics if entry.name == "loss")
                if self._non_finite and not math.isfinite(loss + gradient.norm):
                    raise ValueError(
                        f"the loss or its gradient is not finite, and {self._non_finite}"
                    )
                norms = {name: float(norm) for name, norm in self._output_norms.items()}
                report = {"loss": _LossReport(loss, gradient, norms)}
                ranks.compare(report, rule=_same_gradient)
                # The value may differ and the gradient be right, as with a term of each rank's own
                # weights.
                ranks.compare(report, rule=_same_loss, warn=warn_once)
            by_stage = stages.gather(metrics)
        return reduce_metrics(by_stage)

    def _gradient(self) -> LossGradient:
        projection, squares = (
            torch.stack(self._gradients).sum(0).tolist() if self._gradients else (0.0, 0.0)
        )
        return LossGradient(projection, math.sqrt(squares))


def _same_gradient(pair: RankPair) -> str | None:
    first, other = pair.first.gradient, pair.value.gradient
    if np.abs(np.subtract(other, first)).max() > 1e-3 * first.norm:
        cause = _other_output(pair) or "a loss must not depend on the rank or on its random numbers"
        return f"{_their_losses(pair)} have different gradients, so the model's are wrong; {cause}"
    return None


def _same_loss(pair: RankPair) -> str | None:
    if np.isclose(pair.value.value, pair.first.value, rtol=1e-4, atol=1e-6, equal_nan=True):
        return None
    return "; ".join(
        filter(None, [f"{_their_losses(pair)} have different values", _other_output(pair)])
    )


def _other_output(pair: RankPair) -> str | None:
    for name, norm in pair.first.output_norms.items():
        if not np.isclose(pair.value.output_norms.get(name, math.nan), norm, rtol=1e-6, atol=0):
            return (
                f"the post-processor's output {name!r} differs between tensor-parallel ranks, as a "
                "shard of the logits does. Each must return the whole, as `output.logprobs` does"
            )
    return None


def _their_losses(pair: RankPair) -> str:
    return f"ranks {pair.first_rank} and {pair.rank} hold one model replica, but their losses"
