"""What a loss takes and returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._checks import check_positive

LOG_RATIO_LIMIT = 20.0  # keeps exp finite
KL_DIRECTIONS = ("forward", "reverse")


@dataclass(frozen=True)
class Totals:
    """What is scored in the global batch: tokens, and rows with at least one of them.

    Each is at least 1.
    """

    tokens: int
    sequences: int

    def __post_init__(self) -> None:
        check_positive("tokens", self.tokens)
        check_positive("sequences", self.sequences)


@dataclass(frozen=True)
class Scores:
    """Whole sequences as [b, s]: entry t is about token t, and 0 where `mask` is false.

    None if not computed.
    """

    mask: Tensor
    logprobs: Tensor = None  # type: ignore[assignment]
    untruncated_logprobs: Tensor = None  # type: ignore[assignment]
    entropy: Tensor = None  # type: ignore[assignment]
    candidate_logprobs: Tensor = None  # type: ignore[assignment]
    values: Tensor = None  # type: ignore[assignment]
    # The field of kept sets that the scores are over. With one, `untruncated_logprobs` is None
    # unless the loss declares `untruncated = True` or the post-processor is given it.
    support: str | None = None
    # [b], from a sequence classifier. `mask` then marks the last token of each scored row.
    sequence_scores: Tensor = None  # type: ignore[assignment]
    # The log of the probability outside the candidates, or -inf if nothing is outside. Computed if
    # the loss declares `rest_logprobs = True`, but not under top-k, top-p or `support`.
    rest_logprobs: Tensor = None  # type: ignore[assignment]
    # Over the whole vocabulary, if the post-processor has a `teacher_weight`. "reverse" is
    # KL(model || teacher), and "forward" the other way.
    teacher_kl: Tensor = None  # type: ignore[assignment]
    kl_direction: str | None = None


class MissingScoresError(ValueError):
    """A built-in loss needs scores that were not computed, as when a loss of the user's
    calls it.
    """


@dataclass(frozen=True)
class Min:
    """A metric that is reduced by minimum instead of by sum."""

    value: Tensor | float


@dataclass(frozen=True)
class Max:
    """A metric that is reduced by maximum instead of by sum."""

    value: Tensor | float


Metrics = dict[str, Tensor | float | Min | Max]
LossFn = Callable[[Scores, Mapping[str, Any], Totals], tuple[Tensor, Metrics]]


def masked(value: Tensor, mask: Tensor) -> Tensor:
    """`value`, [b] or [b, s], as [b, s] in float32 or wider with 0 outside `mask`.

    A product would let NaN in.
    """
    value = value[:, None] if value.ndim == 1 else value
    return torch.where(mask, value.to(torch.promote_types(value.dtype, torch.float32)), 0)


def row_mean(values: Tensor, mask: Tensor) -> Tensor:
    """[b, 1], of `values` [b, s] that are 0 outside `mask`. An empty row gives 0."""
    return values.sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)


def reachable(scores: Scores, *others: Tensor) -> tuple[Tensor, Metrics]:
    """The scored tokens less those of probability 0 under the model or under `others`.

    Those add nothing to a loss, but stay in its denominator.
    """
    scored = mask = scores.mask.bool()
    for logprobs in (scores.logprobs, *others):
        mask = mask & ~logprobs.isneginf()
    return mask, {"unreachable_tokens": (scored & ~mask).sum()}
