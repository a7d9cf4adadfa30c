"""The policy losses, each a surrogate objective. docs/reference/losses.md has the formulas and the
options that they share.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from .._checks import check_choice, check_positive
from ._contract import row_mean
from ._policy_gradient import PolicyGradientLoss, PolicyTokens, Surrogate, bounded_exp


@dataclass(frozen=True, kw_only=True)
class _ClipOptions:
    """A base class, so that these come before the shared options in `ClippedPolicyLoss`'s
    signature.
    """

    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float | None = None
    ratio: str = "token"
    cispo: bool = False


@dataclass(frozen=True, kw_only=True)
class ClippedPolicyLoss(PolicyGradientLoss, _ClipOptions):
    """PPO and GRPO, and by its options DAPO, dual-clip PPO, GSPO and CISPO. The formulas are in
    docs/reference/losses.md.

    Reads `advantages` [B] or [B, S] and `old_logprobs` [B, S]. With `on_policy`, the old logprobs
    are the current ones, which saves scoring them. `correction` and `importance_cap` need
    `sampler_logprobs`, which otherwise only adds metrics, and `kl_coef` needs `reference_logprobs`.
    """

    def _check_surrogate(self) -> None:
        check_positive("clip_low", self.clip_low, or_zero=True)
        check_positive("clip_high", self.clip_high, or_zero=True)
        check_choice("ratio", self.ratio, ("token", "sequence"))
        if self.dual_clip is not None and (self.cispo or not self.dual_clip > 1):
            raise ValueError(
                f"dual_clip must be above 1 and does not go with cispo, but is {self.dual_clip}"
            )

    def _surrogate(self, tokens: PolicyTokens) -> Surrogate:
        log_ratio, logprobs, advantages = tokens.log_ratio, tokens.logprobs, tokens.advantages
        if self.ratio == "sequence":
            # The sequence's ratio with each token's own gradient: GSPO, also where advantages
            # differ between tokens.
            log_ratio = row_mean(log_ratio, tokens.mask).detach() + (logprobs - logprobs.detach())
        ratio = bounded_exp(log_ratio)
        bounded = ratio.clamp(1 - self.clip_low, 1 + self.clip_high)
        if self.cispo:
            return Surrogate(bounded.detach() * advantages * logprobs, ratio, bounded != ratio)
        clipped = bounded * advantages < ratio * advantages
        gains = torch.where(clipped, bounded, ratio) * advantages
        if self.dual_clip is not None:
            capped = (advantages < 0) & (ratio > self.dual_clip)
            gains = torch.where(capped, self.dual_clip * advantages, gains)
            clipped = clipped | capped
        return Surrogate(gains, ratio, clipped)


@dataclass(frozen=True, kw_only=True)
class SAPOLoss(PolicyGradientLoss):
    """Soft adaptive policy optimisation (arXiv 2511.20347): a sigmoid of the ratio takes the place
    of the clip.

    The higher a temperature, the sooner the gradient fades for advantages of that sign. The fields
    and the other options are those of `ClippedPolicyLoss`.
    """

    average: str = "sequence"
    tau_positive: float = 1.0
    tau_negative: float = 1.05

    def _check_surrogate(self) -> None:
        check_positive("tau_positive", self.tau_positive)
        check_positive("tau_negative", self.tau_negative)

    def _surrogate(self, tokens: PolicyTokens) -> Surrogate:
        ratio = bounded_exp(tokens.log_ratio)
        tau = torch.full_like(ratio, self.tau_negative).masked_fill(
            tokens.advantages > 0, self.tau_positive
        )
        return Surrogate(4 / tau * torch.sigmoid(tau * (ratio - 1)) * tokens.advantages, ratio)


@dataclass(frozen=True, kw_only=True)
class DPPOLoss(PolicyGradientLoss):
    """Divergence PPO with the binary total variation (arXiv 2602.04879): it bounds probabilities,
    not their ratio.

    A token is dropped once its probability has moved the way of its advantage: up by more than
    `tv_high`, or down by more than `tv_low`. The fields and the other options are those of
    `ClippedPolicyLoss`.
    """

    tv_low: float = 0.2
    tv_high: float = 0.2
    ratio_cap: float | None = None

    def _check_surrogate(self) -> None:
        check_positive("tv_low", self.tv_low, or_zero=True)
        check_positive("tv_high", self.tv_high, or_zero=True)
        check_positive("ratio_cap", self.ratio_cap, optional=True)

    def _surrogate(self, tokens: PolicyTokens) -> Surrogate:
        advantages, ratio = tokens.advantages, bounded_exp(tokens.log_ratio.detach())
        moved = tokens.logprobs.detach().exp() - tokens.old_logprobs.exp()
        dropped = ((advantages > 0) & (moved > self.tv_high)) | (
            (advantages < 0) & (moved < -self.tv_low)
        )
        # r log p with a constant r has the gradient of r, and unlike r it keeps a gradient at the
        # cap.
        capped = ratio if self.ratio_cap is None else ratio.clamp(max=self.ratio_cap)
        return Surrogate(
            capped.masked_fill(dropped, 0) * advantages * tokens.logprobs, ratio, dropped
        )


@dataclass(frozen=True, kw_only=True)
class ReinforceLoss(PolicyGradientLoss):
    """The plain policy gradient, -A log p. It reads no `old_logprobs`.

    The other fields and options are those of `ClippedPolicyLoss`. A correction compares the sampler
    with the current policy.
    """

    on_policy: bool = field(default=True, init=False)

    def _surrogate(self, tokens: PolicyTokens) -> Surrogate:
        return Surrogate(
            tokens.advantages * tokens.logprobs, ratio=torch.ones_like(tokens.logprobs)
        )
