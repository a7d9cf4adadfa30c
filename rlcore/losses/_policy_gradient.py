"""What all policy losses share: the sampler's correction, the KL penalty, the entropy bonus,
averaging and metrics.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._checks import check_choice, check_positive, check_type
from ._contract import (
    LOG_RATIO_LIMIT,
    Max,
    Metrics,
    Min,
    MissingScoresError,
    Scores,
    Totals,
    masked,
    reachable,
    row_mean,
)
from ._correction import SamplerCorrection


class PolicyTokens(NamedTuple):
    """What a surrogate objective is made of. Each is [b, s], and 0 outside `mask`."""

    mask: Tensor
    logprobs: Tensor
    old_logprobs: Tensor
    advantages: Tensor

    @property
    def log_ratio(self) -> Tensor:
        return self.logprobs - self.old_logprobs


class Surrogate(NamedTuple):
    gains: Tensor  # per token, to be maximised
    ratio: Tensor  # of the policy to the old policy
    clipped: Tensor | None = None  # where a clip is in force, if the objective has one


@dataclass(frozen=True, kw_only=True)
class PolicyGradientLoss:
    """A subclass supplies the surrogate objective. docs/reference/losses.md has the options."""

    average: str = "token"
    fixed_length: float | None = None
    importance_cap: float | None = None
    correction: SamplerCorrection | None = None
    kl_coef: float = 0.0
    kl_estimator: str = "k3"
    unbiased_kl: bool = False
    kl_clamp: float | None = None
    entropy_coef: float = 0.0
    on_policy: bool = False

    def __post_init__(self) -> None:
        self._check_surrogate()
        for name in ("kl_coef", "entropy_coef"):
            check_positive(name, getattr(self, name), or_zero=True)
        for name in ("fixed_length", "importance_cap", "kl_clamp"):
            check_positive(name, getattr(self, name), optional=True)
        check_choice("average", self.average, ("token", "sequence"))
        check_choice("kl_estimator", self.kl_estimator, ("k1", "k2", "k3"))
        check_type("correction", self.correction, SamplerCorrection, optional=True)
        if self.correction is not None and self.importance_cap is not None:
            raise ValueError(
                "pass correction or importance_cap, not both; a cap C is truncate=(0, C)"
            )
        if self.kl_coef and self.kl_estimator == "k1" and not self.unbiased_kl:
            warnings.warn(
                "the gradient of a k1 penalty is 0 on average and does not depend on the "
                "reference; "
                "pass unbiased_kl=True",
                stacklevel=3,
            )

    def _check_surrogate(self) -> None:
        """Checks the subclass's own options."""

    def _surrogate(self, tokens: PolicyTokens) -> Surrogate:
        raise NotImplementedError

    @property
    def required_fields(self) -> Mapping[str, str]:
        needs = {
            "old_logprobs": not self.on_policy,
            "sampler_logprobs": self._correction is not None,
            "reference_logprobs": self.kl_coef > 0,
        }
        return {"advantages": "B|BS"} | {name: "BS" for name, needed in needs.items() if needed}

    @property
    def optional_fields(self) -> Mapping[str, str]:
        return {"sampler_logprobs": "BS", "reference_logprobs": "BS"}

    @property
    def entropy(self) -> bool:
        return self.entropy_coef > 0

    @property
    def untruncated(self) -> bool:
        return self.kl_coef > 0

    @property
    def _correction(self) -> SamplerCorrection | None:
        return (
            self.correction
            if self.importance_cap is None
            else SamplerCorrection(truncate=(0, self.importance_cap))
        )

    def __call__(
        self, scores: Scores, batch: Mapping[str, Any], totals: Totals
    ) -> tuple[Tensor, Metrics]:
        old = scores.logprobs.detach() if self.on_policy else batch["old_logprobs"]
        mask, metrics = reachable(
            scores, old, *([batch["reference_logprobs"]] if self.kl_coef else [])
        )
        tokens = PolicyTokens(
            mask,
            masked(scores.logprobs, mask),
            masked(old, mask),
            masked(batch["advantages"], mask),
        )

        def token_mean(values: Tensor) -> Tensor:
            return masked(values.detach(), mask).sum() / totals.tokens

        # 1. The surrogate objective.
        gains, ratio, clipped = self._surrogate(tokens)
        if clipped is not None:
            metrics["clip_fraction"] = token_mean(clipped)
        metrics["ratio_min"] = Min(torch.where(mask, ratio.detach(), 1).amin())
        metrics["ratio_max"] = Max(torch.where(mask, ratio.detach(), 1).amax())
        metrics["approx_kl"] = token_mean(_divergence(-tokens.log_ratio, "k3"))

        # 2. Weights that take the tokens from the sampler's distribution to the old policy's.
        weights: Tensor | float = 1.0
        if "sampler_logprobs" in batch:
            mismatch = (tokens.old_logprobs - masked(batch["sampler_logprobs"], mask)).abs()
            metrics |= {
                "sampler_mismatch": token_mean(mismatch),
                "sampler_mismatch_max": Max(mismatch.amax()),
            }
        if (correction := self._correction) is not None:
            weights, out_of_range = correction.weights(old, batch["sampler_logprobs"], mask)
            metrics["sampler_out_of_range"] = token_mean(out_of_range)
        losses = -gains * weights

        # 3. The KL penalty.
        if (
            "reference_logprobs" in batch
            and (own := self._untruncated_logprobs(scores)) is not None
        ):
            to_reference = masked(own, mask) - masked(batch["reference_logprobs"], mask)
            metrics["kl"] = token_mean(_divergence(to_reference, self.kl_estimator))
            if self.kl_coef:
                losses = losses + self.kl_coef * self._kl_penalty(to_reference, tokens, weights)

        # 4. The entropy bonus. Without the entropy, the sampled tokens estimate it for free.
        metrics["entropy"] = token_mean(
            -tokens.logprobs if scores.entropy is None else scores.entropy
        )
        if self.entropy_coef:
            losses = losses - self.entropy_coef * masked(scores.entropy, mask)

        return self._average(losses, scores.mask.bool(), totals), metrics

    def _untruncated_logprobs(self, scores: Scores) -> Tensor | None:
        """Logprobs over kept sets cannot stand in for them: they would differ from an equal
        reference's.
        """
        if scores.untruncated_logprobs is not None:
            return scores.untruncated_logprobs
        if scores.support is None:
            return scores.logprobs
        if self.kl_coef:
            raise MissingScoresError(
                "a KL penalty needs untruncated_logprobs, "
                "which are not computed with support= unless asked for; "
                "pass untruncated=True to LossPostProcessor"
            )
        return None

    def _kl_penalty(
        self, to_reference: Tensor, tokens: PolicyTokens, weights: Tensor | float
    ) -> Tensor:
        penalty = _divergence(to_reference, self.kl_estimator)
        if self.unbiased_kl:
            # The gradient of KL(p || q) is the mean of (log p - log q) grad log p over samples of
            # p. Differentiating an estimate misses that the samples depend on p. So the estimate
            # gives only the value.
            constant = to_reference.detach()
            penalty = penalty.detach() + constant * (to_reference - constant)
            # The samples are the sampler's: weigh them on to the old policy, and from there to p.
            penalty = penalty * weights * bounded_exp(tokens.log_ratio.detach())
        return penalty if self.kl_clamp is None else penalty.clamp(-self.kl_clamp, self.kl_clamp)

    def _average(self, losses: Tensor, scored: Tensor, totals: Totals) -> Tensor:
        if self.fixed_length is not None:
            return losses.sum() / (totals.sequences * self.fixed_length)
        if self.average == "token":
            return losses.sum() / totals.tokens
        return row_mean(losses, scored).sum() / totals.sequences


def bounded_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT).exp()


def _divergence(log_ratio: Tensor, estimator: str) -> Tensor:
    """Estimates KL(p || q) from log p - log q at samples of p."""
    if estimator == "k1":
        return log_ratio
    if estimator == "k2":
        return log_ratio.square() / 2
    log_ratio = log_ratio.clamp(min=-LOG_RATIO_LIMIT)
    return torch.expm1(-log_ratio) + log_ratio
