"""The clipped policy gradient and its relatives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._checks import check_choice, check_positive
from ._contract import Max, Metrics, Min, Scores, Totals, masked, reachable

_LOG_RATIO_LIMIT = 20.0  # keeps exp finite


@dataclass(frozen=True, kw_only=True)
class ClippedPolicyLoss:
    """PPO and GRPO, and by its options DAPO, dual-clip PPO, GSPO and CISPO. docs/losses.md has the formulas.

    Reads `advantages` [B] or [B, S] and `old_logprobs` [B, S]. With `on_policy`, the old logprobs are the current
    ones, which saves scoring them. `importance_cap` needs `sampler_logprobs`, which otherwise only adds metrics, and
    `kl_coef` needs `reference_logprobs`.
    """

    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float | None = None
    ratio: str = "token"
    cispo: bool = False
    average: str = "token"
    importance_cap: float | None = None
    kl_coef: float = 0.0
    kl_estimator: str = "k3"
    entropy_coef: float = 0.0
    on_policy: bool = False

    def __post_init__(self) -> None:
        for name in ("clip_low", "clip_high", "kl_coef", "entropy_coef"):
            check_positive(name, getattr(self, name), or_zero=True)
        check_positive("importance_cap", self.importance_cap, optional=True)
        check_choice("ratio", self.ratio, ("token", "sequence"))
        check_choice("average", self.average, ("token", "sequence"))
        check_choice("kl_estimator", self.kl_estimator, ("k1", "k2", "k3"))
        if self.dual_clip is not None and (self.cispo or not self.dual_clip > 1):
            raise ValueError(f"dual_clip must be above 1 and does not go with cispo, but is {self.dual_clip}")

    @property
    def required_fields(self) -> Mapping[str, str]:
        needs = {
            "old_logprobs": not self.on_policy,
            "sampler_logprobs": self.importance_cap is not None,
            "reference_logprobs": self.kl_coef > 0,
        }
        return {"advantages": "B|BS"} | {name: "BS" for name, needed in needs.items() if needed}

    @property
    def optional_fields(self) -> Mapping[str, str]:
        return {"sampler_logprobs": "BS", "reference_logprobs": "BS"}

    @property
    def entropy(self) -> bool:
        return self.entropy_coef > 0

    def __call__(self, scores: Scores, batch: Mapping[str, Any], totals: Totals) -> tuple[Tensor, Metrics]:
        scored = scores.mask.bool()
        old = scores.logprobs.detach() if self.on_policy else batch["old_logprobs"]
        mask, metrics = reachable(scores, old, *([batch["reference_logprobs"]] if self.kl_coef else []))
        logprobs, old = masked(scores.logprobs, mask), masked(old, mask)

        def token_mean(values: Tensor) -> Tensor:
            return masked(values.detach(), mask).sum() / totals.tokens

        ratio = self._log_ratio(logprobs, old, mask).clamp(-_LOG_RATIO_LIMIT, _LOG_RATIO_LIMIT).exp()
        losses, clipped = self._surrogate(logprobs, ratio, masked(batch["advantages"], mask))
        metrics["clip_fraction"] = token_mean(clipped)
        metrics["ratio_min"] = Min(torch.where(mask, ratio.detach(), 1).amin())
        metrics["ratio_max"] = Max(torch.where(mask, ratio.detach(), 1).amax())
        metrics["approx_kl"] = token_mean(_divergence(old - logprobs, "k3"))
        if "sampler_logprobs" in batch:
            mismatch = old - masked(batch["sampler_logprobs"], mask)
            metrics |= {
                "sampler_mismatch": token_mean(mismatch.abs()),
                "sampler_mismatch_max": Max(mismatch.abs().amax()),
            }
            if self.importance_cap is not None:
                losses = losses * mismatch.exp().clamp(max=self.importance_cap)
        if "reference_logprobs" in batch:
            own = scores.logprobs if scores.untruncated_logprobs is None else scores.untruncated_logprobs
            kl = _divergence(masked(own, mask) - masked(batch["reference_logprobs"], mask), self.kl_estimator)
            metrics["kl"] = token_mean(kl)
            if self.kl_coef:
                losses = losses + self.kl_coef * kl
        if scores.entropy is not None:
            metrics["entropy"] = token_mean(scores.entropy)
        else:  # its estimate from the sampled tokens, which is free
            metrics["entropy"] = token_mean(-logprobs)
        if self.entropy_coef:
            losses = losses - self.entropy_coef * masked(scores.entropy, mask)

        if self.average == "token":
            return losses.sum() / totals.tokens, metrics
        return (losses.sum(1) / scored.sum(1).clamp(min=1)).sum() / totals.sequences, metrics

    def _log_ratio(self, logprobs: Tensor, old: Tensor, mask: Tensor) -> Tensor:
        if self.ratio == "token":
            return logprobs - old
        mean = (logprobs - old).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
        # The sequence's ratio with each token's own gradient: GSPO, also where advantages differ between tokens.
        return mean.detach() + (logprobs - logprobs.detach())

    def _surrogate(self, logprobs: Tensor, ratio: Tensor, advantages: Tensor) -> tuple[Tensor, Tensor]:
        """Per-token losses, and where a clip is in force."""
        bounded = ratio.clamp(1 - self.clip_low, 1 + self.clip_high)
        if self.cispo:
            return -bounded.detach() * advantages * logprobs, bounded != ratio
        clipped = bounded * advantages < ratio * advantages
        gains = torch.where(clipped, bounded, ratio) * advantages
        if self.dual_clip is not None:
            capped = (advantages < 0) & (ratio > self.dual_clip)
            gains, clipped = torch.where(capped, self.dual_clip * advantages, gains), clipped | capped
        return -gains, clipped


def _divergence(log_ratio: Tensor, estimator: str) -> Tensor:
    """Estimates KL(p || q) from log p - log q at samples of p."""
    if estimator == "k1":
        return log_ratio
    if estimator == "k2":
        return log_ratio.square() / 2
    log_ratio = log_ratio.clamp(min=-_LOG_RATIO_LIMIT)
    return torch.expm1(-log_ratio) + log_ratio
