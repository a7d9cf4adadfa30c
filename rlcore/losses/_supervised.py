"""Losses against given tokens, preferences or a teacher."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from .._checks import check_choice, check_positive
from ._contract import Metrics, Scores, Totals, masked, reachable


@dataclass(frozen=True)
class NLLLoss:
    """The mean negative log-likelihood of the scored tokens."""

    def __call__(self, scores: Scores, batch: Mapping[str, Any], totals: Totals) -> tuple[Tensor, Metrics]:
        mask, metrics = reachable(scores)
        return -masked(scores.logprobs, mask).sum() / totals.tokens, metrics


@dataclass(frozen=True)
class DPOLoss:
    """Direct preference optimisation, averaged over pairs. Each chosen row is followed by its rejected row.

    Reads `reference_logprobs` [B, S]. A pair in which a row has nothing to score adds nothing, but its
    other row still counts in `totals`, so mask pairs whole.
    """

    beta: float = 0.1
    label_smoothing: float = 0.0

    rows_per_group: ClassVar[int] = 2
    required_fields: ClassVar[Mapping[str, str]] = {"reference_logprobs": "BS"}

    def __post_init__(self) -> None:
        check_positive("beta", self.beta)
        if not 0 <= self.label_smoothing < 0.5:
            raise ValueError(f"label_smoothing must be in [0, 0.5), not {self.label_smoothing}")

    def __call__(self, scores: Scores, batch: Mapping[str, Any], totals: Totals) -> tuple[Tensor, Metrics]:
        mask, metrics = reachable(scores, batch["reference_logprobs"])
        whole = scores.mask.bool().any(1).view(-1, 2).all(1)
        mask = mask & whole.repeat_interleave(2)[:, None]
        rewards = self.beta * (masked(scores.logprobs, mask) - masked(batch["reference_logprobs"], mask)).sum(1)
        margin = rewards[0::2] - rewards[1::2]
        losses = -(1 - self.label_smoothing) * logsigmoid(margin) - self.label_smoothing * logsigmoid(-margin)
        pairs = totals.sequences / 2
        metrics |= {"accuracy": (margin > 0).sum() / pairs, "reward_margin": margin.detach().sum() / pairs}
        return (losses * whole).sum() / pairs, metrics


@dataclass(frozen=True)
class DistillationLoss:
    """The mean KL divergence between a teacher and the model, on the teacher's top k tokens.

    Reads `topk_indices` and `topk_logprobs` [B, S, k], as `TopkLogitsPostProcessor` returns them. "forward" is
    KL(teacher || model). With `renormalize`, both are conditioned on the k tokens; without, the rest of the vocabulary
    counts as one more token.
    """

    direction: str = "forward"
    renormalize: bool = False

    candidates: ClassVar[str] = "topk_indices"
    required_fields: ClassVar[Mapping[str, str]] = {"topk_indices": "BSK", "topk_logprobs": "BSK"}

    def __post_init__(self) -> None:
        check_choice("direction", self.direction, ("forward", "reverse"))

    def __call__(self, scores: Scores, batch: Mapping[str, Any], totals: Totals) -> tuple[Tensor, Metrics]:
        mask = scores.mask.bool()[..., None]
        teacher, student = masked(batch["topk_logprobs"], mask), masked(scores.candidate_logprobs, mask)
        # A candidate that either side has truncated away joins the rest of the vocabulary.
        shared = mask & ~(teacher.isneginf() | student.isneginf())
        teacher, student = (self._distribution(side, shared) for side in (teacher, student))
        first, second = (teacher, student) if self.direction == "forward" else (student, teacher)
        return (first.exp() * (first - second)).sum() / totals.tokens, {}

    def _distribution(self, logprobs: Tensor, shared: Tensor) -> Tensor:
        logprobs = torch.where(shared, logprobs, -1e4)
        if self.renormalize:
            return logprobs.log_softmax(-1)
        rest = (1 - logprobs.exp().sum(-1, keepdim=True)).clamp(min=1e-6)  # smaller is rounding error
        return torch.cat([logprobs, rest.log()], -1)
