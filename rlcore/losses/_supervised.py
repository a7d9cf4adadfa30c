"""Losses against given tokens, preferences or a teacher."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from .._checks import check_choice, check_int, check_positive
from ._contract import KL_DIRECTIONS, Metrics, MissingScoresError, Scores, Totals, masked, reachable

_LOG_OF_NOTHING = -1e4  # its exp is 0, and unlike -inf it brings no NaN into a gradient
_SMALLEST_REST = 1e-6  # of one less a sum of probabilities; anything below is rounding error


@dataclass(frozen=True)
class NLLLoss:
    """The mean negative log-likelihood of the scored tokens."""

    def __call__(
        self, scores: Scores, batch: Mapping[str, Any], totals: Totals
    ) -> tuple[Tensor, Metrics]:
        mask, metrics = reachable(scores)
        return -masked(scores.logprobs, mask).sum() / totals.tokens, metrics


@dataclass(frozen=True)
class DPOLoss:
    """Direct preference optimisation, averaged over pairs.

    Each chosen row is followed by its rejected row.

    Reads `reference_logprobs` [B, S]. A pair in which a row has nothing to score adds nothing, but
    its other row still counts in `totals`, so mask pairs whole.

    `length_average` divides each row's log ratio by its number of scored tokens. `sft_coef` adds
    the chosen row's negative log-likelihood: per token, or without `sft_length_average` in total.
    """

    beta: float = 0.1
    label_smoothing: float = 0.0
    _: KW_ONLY
    length_average: bool = False
    sft_coef: float = 0.0
    sft_length_average: bool = True

    rows_per_group: ClassVar[int] = 2
    required_fields: ClassVar[Mapping[str, str]] = {"reference_logprobs": "BS"}

    def __post_init__(self) -> None:
        check_positive("beta", self.beta)
        check_positive("sft_coef", self.sft_coef, or_zero=True)
        if not 0 <= self.label_smoothing < 0.5:
            raise ValueError(f"label_smoothing must be in [0, 0.5), not {self.label_smoothing}")

    def __call__(
        self, scores: Scores, batch: Mapping[str, Any], totals: Totals
    ) -> tuple[Tensor, Metrics]:
        mask, metrics = reachable(scores, batch["reference_logprobs"])
        lengths = scores.mask.bool().sum(1)
        whole = (lengths > 0).view(-1, 2).all(1)
        mask = mask & whole.repeat_interleave(2)[:, None]
        logprobs = masked(scores.logprobs, mask)

        def per_row(values: Tensor, average: bool) -> Tensor:
            return values.sum(1) / lengths.clamp(min=1) if average else values.sum(1)

        rewards = self.beta * per_row(
            logprobs - masked(batch["reference_logprobs"], mask), self.length_average
        )
        margin = rewards[0::2] - rewards[1::2]
        losses = -(1 - self.label_smoothing) * logsigmoid(
            margin
        ) - self.label_smoothing * logsigmoid(-margin)
        pairs = totals.sequences / 2
        metrics |= {
            "accuracy": (margin > 0).sum() / pairs,
            "reward_margin": margin.detach().sum() / pairs,
        }
        if self.sft_coef:
            sft_losses = -per_row(logprobs, self.sft_length_average)[0::2]
            metrics["sft_loss"] = sft_losses.detach().sum() / pairs
            losses = losses + self.sft_coef * sft_losses
        return (losses * whole).sum() / pairs, metrics


@dataclass(frozen=True, kw_only=True)
class BradleyTerryLoss:
    """A reward model's loss: the pair mean of -log sigmoid(chosen score - rejected score - margin).

    Each chosen row is followed by its rejected row. As in `DPOLoss`, mask pairs whole.

    `margin` is a number, or the name of a [B] field that is read at the chosen rows. `center_coef`
    adds that much of (chosen score + rejected score) squared, which keeps the scores around 0.
    """

    margin: float | str = 0.0
    center_coef: float = 0.0

    rows_per_group: ClassVar[int] = 2

    def __post_init__(self) -> None:
        if not isinstance(self.margin, str):
            check_positive("margin", self.margin, or_zero=True)
        check_positive("center_coef", self.center_coef, or_zero=True)

    @property
    def required_fields(self) -> Mapping[str, str]:
        return {self.margin: "B"} if isinstance(self.margin, str) else {}

    def __call__(
        self, scores: Scores, batch: Mapping[str, Any], totals: Totals
    ) -> tuple[Tensor, Metrics]:
        if scores.sequence_scores is None:
            raise MissingScoresError(
                "BradleyTerryLoss needs one score per row, from a SequenceLossPostProcessor"
            )
        whole = scores.mask.bool().any(1).view(-1, 2).all(1, keepdim=True)
        chosen, rejected = masked(scores.sequence_scores.reshape(-1, 2), whole).split(1, dim=1)
        margin = (
            masked(batch[self.margin][0::2], whole) if isinstance(self.margin, str) else self.margin
        )
        lead = chosen - rejected
        losses = -logsigmoid(lead - margin) + self.center_coef * (chosen + rejected).square()
        pairs = totals.sequences / 2
        metrics: Metrics = {
            "accuracy": (lead > 0).sum() / pairs,
            "reward_margin": lead.detach().sum() / pairs,
            "reward_mean": (chosen + rejected).detach().sum() / totals.sequences,
        }
        return (losses * whole).sum() / pairs, metrics


@dataclass(frozen=True)
class DistillationLoss:
    """The mean KL divergence between a teacher and the model, on the teacher's top k tokens.

    Reads `topk_indices` and `topk_logprobs` [B, S, k], as `TopkLogitsPostProcessor` returns them.
    "forward" is KL(teacher || model), and "mixed" is `forward_weight` of that and the remainder of
    "reverse". With `renormalize`, both are conditioned on the k tokens; without, the rest of the
    vocabulary counts as one more token.

    Give `teacher_vocab_size` if the teacher's vocabulary is the model's with more ids at its end.
    Otherwise such ids are refused, since they may also mean a teacher with another tokenizer.
    """

    direction: str = "forward"
    renormalize: bool = False
    _: KW_ONLY
    forward_weight: float = 0.5
    teacher_vocab_size: int | None = None

    candidates: ClassVar[str] = "topk_indices"
    required_fields: ClassVar[Mapping[str, str]] = {"topk_indices": "BSK", "topk_logprobs": "BSK"}

    def __post_init__(self) -> None:
        check_choice("direction", self.direction, ("forward", "reverse", "mixed"))
        check_int("teacher_vocab_size", self.teacher_vocab_size, optional=True)
        if not 0 <= self.forward_weight <= 1:
            raise ValueError(f"forward_weight must be in [0, 1], not {self.forward_weight}")
        if self.direction != "mixed" and self.forward_weight != DistillationLoss.forward_weight:
            raise ValueError(f"forward_weight needs direction='mixed', not {self.direction!r}")

    @property
    def candidate_vocab_size(self) -> int | None:
        return self.teacher_vocab_size

    @property
    def rest_logprobs(self) -> bool:
        # A subclass's own `__call__` may drop candidates, whose mass the head's rest would lack.
        return not self.renormalize and type(self).__call__ is DistillationLoss.__call__

    def __call__(
        self, scores: Scores, batch: Mapping[str, Any], totals: Totals
    ) -> tuple[Tensor, Metrics]:
        mask = scores.mask.bool()[..., None]
        teacher = masked(batch["topk_logprobs"], mask)
        student = masked(scores.candidate_logprobs, mask)
        metrics: Metrics = {}
        if self.teacher_vocab_size is not None or scores.support is not None:
            metrics["unreachable_teacher_mass"] = (
                masked(teacher.exp(), student.isneginf()).sum() / totals.tokens
            )
        # A candidate that either side has truncated away, or that the model lacks, joins the rest
        # of the vocabulary.
        shared = mask & ~(teacher.isneginf() | student.isneginf())
        rest = None
        if not self.renormalize and scores.rest_logprobs is not None:
            joining = mask & _not_shared_once(batch[self.candidates], shared)
            outside = masked(scores.rest_logprobs[..., None], mask)
            rest = torch.cat([outside, student.where(joining, -math.inf)], -1)
        teacher, student = (self._distribution(side, shared) for side in (teacher, student))
        if rest is not None:
            student = torch.cat([student[..., :-1], _summed_rest(rest, teacher[..., -1:])], -1)
        forward = {"forward": 1.0, "reverse": 0.0, "mixed": self.forward_weight}[self.direction]
        # KL(teacher || student) weighs the log ratio by the teacher; the reverse weighs its
        # negative by the student.
        weights = forward * teacher.exp() - (1 - forward) * student.exp()
        return (weights * (teacher - student)).sum() / totals.tokens, metrics

    def _distribution(self, logprobs: Tensor, shared: Tensor) -> Tensor:
        logprobs = torch.where(shared, logprobs, _LOG_OF_NOTHING)
        if self.renormalize:
            return logprobs.log_softmax(-1)
        rest = (1 - logprobs.exp().sum(-1, keepdim=True)).clamp(min=_SMALLEST_REST)
        return torch.cat([logprobs, rest.log()], -1)


def _not_shared_once(ids: Tensor, shared: Tensor) -> Tensor:
    """Marks one candidate for each id that is not among the shared ones.

    A teacher with fewer than k tokens fills up with -inf, and with ids that may repeat.
    """
    keys, order = (2 * ids.long() + ~shared).sort(-1)  # of equal ids, a shared one comes first
    is_first = (keys // 2).diff(dim=-1, prepend=keys[..., :1] // 2 - 1) != 0
    return torch.zeros_like(shared).scatter(-1, order, is_first) & ~shared


def _summed_rest(parts: Tensor, teachers: Tensor) -> Tensor:
    """The log of the model's rest, from the logs of its parts.

    One less the candidates' sum would cancel, and lose its gradient, when the model is confident.
    """
    rest = parts.clamp(min=_LOG_OF_NOTHING).logsumexp(-1, keepdim=True)
    # The teacher's rest is still such a difference. Where it is at its floor, or can only be
    # rounding error, the model's gets the same floor, so that equal models have no loss.
    floor = teachers.new_full((), _SMALLEST_REST).log()
    is_unknown = (teachers <= floor + 1e-3) | parts.isneginf().all(-1, keepdim=True)
    return torch.where(is_unknown, rest.maximum(floor), rest)


@dataclass(frozen=True)
class FullDistillationLoss:
    """The mean KL divergence between the model and a teacher, over the whole vocabulary.

    "reverse" is KL(model || teacher), and "forward" the other way. It reads `scores.teacher_kl`, so
    give `LossPostProcessor` a `teacher_weight`, and the batch "teacher_hidden_states".
    """

    direction: str = "reverse"

    teacher_kl: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_choice("direction", self.direction, KL_DIRECTIONS)

    @property
    def kl_direction(self) -> str:
        return self.direction

    def __call__(
        self, scores: Scores, batch: Mapping[str, Any], totals: Totals
    ) -> tuple[Tensor, Metrics]:
        if scores.teacher_kl is None:
            raise MissingScoresError(
                "FullDistillationLoss needs scores.teacher_kl; "
                "pass teacher_weight=rlcore.head_weight(teacher) to LossPostProcessor"
            )
        if scores.kl_direction not in (None, self.direction):
            raise MissingScoresError(
                f"FullDistillationLoss needs the {self.direction} KL, but got the "
                f"{scores.kl_direction} one; pass kl_direction={self.direction!r} to "
                "LossPostProcessor"
            )
        return masked(scores.teacher_kl, scores.mask.bool()).sum() / totals.tokens, {}
