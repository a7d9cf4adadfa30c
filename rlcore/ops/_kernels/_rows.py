"""The arithmetic on a few numbers per row, in float64 tensor code: the outputs, and their gradient.

For one row, let x be the raw logits, z the scaled ones, t a target, and [...] be 1 if true, else 0:

    s_j = z_j - max z                         the shifted logit
    p_j = exp(s_j) / sum_exp                  the whole distribution
    q_j = [j kept] exp(s_j) / kept_sum_exp    the truncated one; kept means x_j >= threshold
    m   = sum of q_j s_j                      mean_shifted

The kept set counts as constant. Then the outputs and their derivatives are:

    output                 value                      d output / d z_j
    logprob                s_t - log kept_sum_exp     [j = t] - q_j
    untruncated logprob    s_t - log sum_exp          [j = t] - p_j
    entropy                log kept_sum_exp - m       -q_j (s_j - m)

Weighted by their upstream gradients and summed, these always take one form:

    dL/dz_j = one_hot_j + exp(s_j) (softmax + [j kept] (kept + entropy s_j))

Here one_hot is 0 except at the targets, and softmax, kept and entropy are one number per row.

Every rank holds the same `Softmax` and the same upstream gradients, so each finds the same
coefficients by itself and applies them to its own columns. No collective is needed.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from . import _ordering
from ._types import (
    Coefficients,
    LogitsGradient,
    OutputGrads,
    Outputs,
    RowStats,
    Scan,
    Softmax,
    Transform,
    Truncation,
)


def rescale_to_global_max(stats: Tensor, transform: Transform) -> RowStats:
    """Takes every rank's packed stats, [ranks, rows, 3], each relative to that rank's own max.

    Returns the global max, [rows], and each rank's sums relative to it, [ranks, rows].
    """
    local = RowStats(*stats.unbind(2))
    if len(stats) == 1:
        return local._replace(max_logit=local.max_logit[0])
    max_logit = local.max_logit.amax(0)
    shift = transform(local.max_logit) - transform(max_logit)
    shift = shift.masked_fill(local.sum_exp == 0, 0)  # such a rank's max may be -inf
    rescale = shift.exp()
    return RowStats(
        max_logit=max_logit,
        sum_exp=local.sum_exp * rescale,
        sum_exp_shifted=(local.sum_exp_shifted + shift * local.sum_exp) * rescale,
    )


def _shifted(logits: Tensor, max_logit: Tensor, transform: Transform) -> Tensor:
    """For logits [rows, n]. The clamp keeps exp(s) s at 0 for a logit of -inf."""
    return (transform(logits) - transform(max_logit)[:, None]).clamp_(min=-1000)


def truncate_candidates(scan: Scan, top_k: int, top_p: float, transform: Transform) -> Truncation:
    logits = _ordering.logits_of(scan.top_keys).double()
    max_logit, threshold = logits[:, 0], logits[:, top_k - 1 : top_k]
    shifted = _shifted(logits, max_logit, transform)
    exps = shifted.exp().masked_fill_((scan.top_keys == _ordering.NO_KEY) | (logits < threshold), 0)
    exps[:, -1] *= 1 + scan.spilled  # the last candidate stands for its ties too
    if top_p < 1:
        so_far = exps.cumsum(1)
        reached = so_far >= top_p * so_far[:, -1:]
        threshold = torch.where(reached, logits, threshold).amax(1, keepdim=True)
        exps.masked_fill_(logits < threshold, 0)
    stats = torch.stack(RowStats(max_logit, exps.sum(1), (exps * shifted).sum(1)), 1)
    return Truncation(threshold[:, 0].float(), stats[None])


def finish_softmax(
    scan: Scan,
    targets: Tensor,
    truncation: Truncation | None,
    mask: Tensor | None,
    transform: Transform,
) -> tuple[Softmax, Outputs]:
    # 1. Move each rank's sums to the global max, and add them.
    whole = rescale_to_global_max(scan.stats, transform)
    if truncation is None:
        kept, threshold = whole, torch.full_like(whole.max_logit, -math.inf, dtype=torch.float32)
    else:
        kept, threshold = rescale_to_global_max(truncation.stats, transform), truncation.thresholds
    sum_exp, kept_sum_exp = whole.sum_exp.sum(0), kept.sum_exp.sum(0)
    mean_shifted = kept.sum_exp_shifted.sum(0) / kept_sum_exp

    # 2. Score the targets. The kernels sum in float32, which could leave a certain token just above
    #    0.
    shifted = transform(scan.target_logits.double()) - transform(whole.max_logit)[:, None]
    logprobs = untruncated = (shifted - sum_exp.log()[:, None]).clamp_(max=0)
    if truncation is not None:
        logprobs = (shifted - kept_sum_exp.log()[:, None]).clamp_(max=0)
        dropped = scan.target_logits < threshold[:, None]
        logprobs = logprobs.masked_fill_(dropped, -math.inf).where(~untruncated.isnan(), math.nan)
    entropy = kept_sum_exp.log() - mean_shifted

    outputs = Outputs(
        logprobs.float(), untruncated.float(), entropy.float(), scan.target_logits.clone()
    )
    if mask is not None:
        for output in outputs:
            output.masked_fill_(~(mask if output.ndim == 1 else mask[:, None]), 0)
    softmax = Softmax(
        targets, scan.target_logits, threshold, whole.max_logit, sum_exp, kept_sum_exp, mean_shifted
    )
    return softmax, outputs


def logits_gradient(
    state: Softmax, grads: OutputGrads, mask: Tensor | None, transform: Transform, truncated: bool
) -> LogitsGradient:
    """Below, g is an output's upstream gradient, and sums run over a row's K targets."""
    target_logits = state.target_logits.double()
    # True for NaN, which must reach the result.
    target_is_kept = ~(target_logits < state.threshold[:, None])
    one_hot = torch.zeros_like(target_logits)  # [rows, K]
    softmax = kept = entropy = torch.zeros_like(state.sum_exp)  # [rows]

    # 1. Logprobs: one_hot = g, and kept = -sum(g) / kept_sum_exp.
    #    A target of probability 0 scores a constant -inf, so its g is dropped.
    if grads.logprobs is not None:
        possible = target_is_kept & ~transform(target_logits).isneginf()
        one_hot = torch.where(possible, grads.logprobs.double(), 0)
        kept = -one_hot.sum(1) / state.kept_sum_exp
    active = (one_hot != 0).any(1)

    # 2. Untruncated logprobs: one_hot += g, and softmax = -sum(g) / sum_exp.
    if grads.untruncated_logprobs is not None:
        softmax = -grads.untruncated_logprobs.double().sum(1) / state.sum_exp
        one_hot = one_hot + grads.untruncated_logprobs
        active |= (grads.untruncated_logprobs != 0).any(1)

    # 3. Entropy: -g q_j (s_j - m) gives entropy = -g / kept_sum_exp, and kept -= entropy m.
    if grads.entropy is not None:
        entropy = -grads.entropy / state.kept_sum_exp
        kept = kept - entropy * state.mean_shifted
        active |= grads.entropy != 0

    # 4. From z to x: dz/dx = scale (1 - tanh(x / softcap)^2). Raw logits pass their g on as it is.
    slope = torch.full_like(target_logits, transform.scale)
    if transform.softcap is not None:
        slope *= 1 - torch.tanh(target_logits / transform.softcap).square()
    one_hot = one_hot * slope
    if grads.target_logits is not None:
        one_hot += grads.target_logits
        active |= (grads.target_logits != 0).any(1)

    # 5. Evaluate dL/dx at the targets here. For a likely target, g - g p cancels, and the kernels'
    #    float32 would lose it.
    shifted = _shifted(target_logits, state.max_logit, transform)
    factor = softmax[:, None] + target_is_kept * (kept[:, None] + entropy[:, None] * shifted)
    target_grads = sum_over_repeats(one_hot, state.targets) + shifted.exp() * factor * slope

    # 6. If every column is kept and s_j does not appear, one coefficient does, and a faster kernel.
    softmax_only = not truncated and grads.entropy is None
    if softmax_only:
        softmax = softmax + kept
        kept = entropy  # zeros

    # 7. Away from the targets, the kernels apply the soft cap's slope, since it differs by column.
    #    A target that scored NaN may lie in no rank's columns. That spoils its row, so that it
    #    shows.
    scale = transform.scale + 0 * shifted.sum(1)
    coefficients = Coefficients(
        state.max_logit, state.threshold, softmax * scale, kept * scale, entropy * scale
    )
    return LogitsGradient(
        active=active if mask is None else active & mask,
        coefficients=torch.stack(coefficients, 1).float(),
        targets=state.targets,
        target_grads=target_grads.float().contiguous(),
        softmax_only=softmax_only,
    )


def sum_over_repeats(values: Tensor, targets: Tensor) -> Tensor:
    """Gives each target the sum over its row's targets of the same id, since kernels overwrite."""
    if targets.shape[1] <= 1:
        return values
    # Equal ids share a slot: the place of the first of them in sorted order.
    slots = torch.searchsorted(targets.sort().values.contiguous(), targets.contiguous())
    return torch.zeros_like(values).scatter_add_(1, slots, values).gather(1, slots)
