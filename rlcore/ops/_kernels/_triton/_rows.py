"""The arithmetic on a few numbers per row, one program per row. ../_rows.py derives it, step for
step.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import _rows as tensor_code
from .._types import (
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
from ._launch import kernel, launch
from ._select import NO_KEY, logits_of

# Triton reads annotations as types of its own, so kernel parameters carry only those.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

# A row with more targets or candidates does not fit a program's registers, and takes tensor code.
_MOST_SLOTS = 512


@triton.jit
def _tanh(u):
    decay = tl.exp(-2 * tl.abs(u))
    size = (1 - decay) / (1 + decay)
    return tl.where(u < 0, -size, size)


@triton.jit
def _scaled(x, scale, softcap):
    if softcap is None:
        return x * scale
    else:
        return _tanh(x / softcap) * softcap * scale


@triton.jit
def _shifted(x, max_logit, scale, softcap):
    shifted = _scaled(x, scale, softcap) - _scaled(max_logit, scale, softcap)
    return tl.where(shifted < -1000.0, -1000.0, shifted)


@triton.jit
def _add_parts(stats, parts, rows, row, scale, softcap, PARTS: tl.constexpr):
    """The fields of `RowStats` for a whole row, from packed ones [parts, rows, 3]."""
    part = tl.arange(0, PARTS)
    stats += 3 * (part.to(tl.int64) * rows + row)
    maxima = tl.load(stats, part < parts, -float("inf"))
    sums = tl.load(stats + 1, part < parts, 0.0)
    products = tl.load(stats + 2, part < parts, 0.0)
    max_logit = tl.max(maxima)
    shift = tl.where(sums == 0, 0.0, _shifted(maxima, max_logit, scale, softcap))
    rescale = tl.exp(shift)
    return max_logit, tl.sum(sums * rescale), tl.sum((products + shift * sums) * rescale)


@kernel()
def _truncate_kernel(
    top_keys, count, spilled, top_k, top_p: tl.float64, scale: tl.float64, softcap,
    thresholds, stats,
    SLOTS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    top_keys += row * count
    slots = tl.arange(0, SLOTS)
    keys = tl.load(top_keys + slots, slots < count, NO_KEY)
    logits, threshold = logits_of(keys), logits_of(tl.load(top_keys + top_k - 1))
    max_logit = logits_of(tl.load(top_keys)).to(tl.float64)

    shifted = _shifted(logits.to(tl.float64), max_logit, scale, softcap)
    exps = tl.where((keys == NO_KEY) | (logits < threshold), 0.0, tl.exp(shifted))
    exps *= tl.where(slots == count - 1, 1 + tl.load(spilled + row), 1).to(tl.float64)
    if top_p < 1:
        reached = tl.cumsum(exps, 0) >= tl.sum(exps) * top_p
        threshold = tl.max(tl.where(reached & (exps > 0), logits, threshold))
        exps = tl.where(logits < threshold, 0.0, exps)
    tl.store(thresholds + row, threshold)
    tl.store(stats + 3 * row, max_logit)
    tl.store(stats + 3 * row + 1, tl.sum(exps))
    tl.store(stats + 3 * row + 2, tl.sum(exps * shifted))


@kernel()
def _finish_kernel(
    stats, ranks, rows, target_logits, num_targets, mask, scale: tl.float64, softcap,
    given_thresholds, kept_stats, kept_parts,
    thresholds, max_logits, sum_exps, kept_sum_exps, mean_shifteds,
    out_logprobs, out_untruncated, out_entropy, out_target_logits,
    PARTS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)

    # 1. Move each rank's sums to the global max, and add them.
    max_logit, sum_exp, sum_exp_shifted = _add_parts(stats, ranks, rows, row, scale, softcap, PARTS)
    if kept_stats is None:
        threshold, kept_sum_exp = tl.full((), -float("inf"), tl.float32), sum_exp
    else:
        threshold = tl.load(given_thresholds + row)
        _, kept_sum_exp, sum_exp_shifted = _add_parts(
            kept_stats, kept_parts, rows, row, scale, softcap, PARTS
        )
    mean_shifted = sum_exp_shifted / kept_sum_exp
    tl.store(thresholds + row, threshold)
    tl.store(max_logits + row, max_logit)
    tl.store(sum_exps + row, sum_exp)
    tl.store(kept_sum_exps + row, kept_sum_exp)
    tl.store(mean_shifteds + row, mean_shifted)

    # 2. Score the targets. The comparisons keep a NaN.
    present = tl.arange(0, SLOTS) < num_targets
    slots = row * num_targets + tl.arange(0, SLOTS)
    x = tl.load(target_logits + slots, present, 0.0)
    shifted = _scaled(x.to(tl.float64), scale, softcap) - _scaled(max_logit, scale, softcap)
    untruncated = (shifted - tl.log(sum_exp)).to(tl.float32)
    untruncated = tl.where(untruncated > 0, 0.0, untruncated)
    logprobs = (shifted - tl.log(kept_sum_exp)).to(tl.float32)
    logprobs = tl.where(x < threshold, -float("inf"), tl.where(logprobs > 0, 0.0, logprobs))
    logprobs = tl.where(untruncated != untruncated, untruncated, logprobs)
    entropy = (tl.log(kept_sum_exp) - mean_shifted).to(tl.float32)

    scored = row >= 0 if mask is None else tl.load(mask + row) != 0
    tl.store(out_logprobs + slots, tl.where(scored, logprobs, 0.0), present)
    tl.store(out_untruncated + slots, tl.where(scored, untruncated, 0.0), present)
    tl.store(out_entropy + row, tl.where(scored, entropy, 0.0))
    tl.store(out_target_logits + slots, tl.where(scored, x, 0.0), present)


@triton.jit
def _upstream(grads, slots, present):
    if grads is None:
        return tl.zeros(slots.shape, tl.float64)
    else:
        return tl.load(grads + slots, present, 0.0).to(tl.float64)


@kernel()
def _coefficients_kernel(
    targets, target_logits, thresholds, max_logits, sum_exps, kept_sum_exps, mean_shifteds,
    logprob_grads, untruncated_grads, entropy_grads, logit_grads,
    num_targets, mask, scale: tl.float64, softcap, active, coefficients, target_grads,
    SOFTMAX_ONLY: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    present = tl.arange(0, SLOTS) < num_targets
    slots = row * num_targets + tl.arange(0, SLOTS)
    threshold, max_logit = tl.load(thresholds + row), tl.load(max_logits + row)
    kept_sum_exp = tl.load(kept_sum_exps + row)
    x = tl.load(target_logits + slots, present, 0.0).to(tl.float64)
    target_is_kept = ~(x < threshold)

    # 1. Logprobs.
    possible = target_is_kept & (_scaled(x, scale, softcap) != -float("inf"))
    one_hot = tl.where(possible, _upstream(logprob_grads, slots, present), 0.0)
    kept = -tl.sum(one_hot) / kept_sum_exp
    has_gradient = one_hot != 0

    # 2. Untruncated logprobs.
    upstream = _upstream(untruncated_grads, slots, present)
    softmax = -tl.sum(upstream) / tl.load(sum_exps + row)
    one_hot += upstream
    has_gradient |= upstream != 0

    # 3. Entropy.
    entropy = tl.zeros((), tl.float64)
    if entropy_grads is not None:
        entropy_grad = tl.load(entropy_grads + row)
        entropy = -entropy_grad / kept_sum_exp
        kept -= entropy * tl.load(mean_shifteds + row)
        has_gradient |= tl.full([SLOTS], entropy_grad, tl.float32) != 0

    # 4. From z to x.
    slope = tl.full([SLOTS], 1, tl.float64) * scale
    if softcap is not None:
        capped = _tanh(x / softcap)
        slope *= 1 - capped * capped
    upstream = _upstream(logit_grads, slots, present)
    one_hot = one_hot * slope + upstream
    has_gradient |= upstream != 0

    # 5. dL/dx at the targets. Each gets the sum over the targets of its id.
    summed = one_hot
    if SLOTS > 1:
        ids = tl.load(targets + slots, present)
        for slot in range(num_targets):
            same = present & (ids == tl.load(targets + row * num_targets + slot))
            summed = tl.where(same, tl.sum(tl.where(same, one_hot, 0.0)), summed)
    shifted = _shifted(x, max_logit, scale, softcap)
    factor = softmax + tl.where(target_is_kept, kept + entropy * shifted, 0.0)
    tl.store(
        target_grads + slots, (summed + tl.exp(shifted) * factor * slope).to(tl.float32), present
    )

    # 6. and 7. The fields of `Coefficients`, spoiled by a target that scored NaN.
    if SOFTMAX_ONLY:
        softmax, kept = softmax + kept, entropy
    row_scale = tl.sum(tl.where(present & (shifted != shifted), shifted, 0.0)) + scale
    coefficients += 5 * row
    tl.store(coefficients, max_logit.to(tl.float32))
    tl.store(coefficients + 1, threshold)
    tl.store(coefficients + 2, (softmax * row_scale).to(tl.float32))
    tl.store(coefficients + 3, (kept * row_scale).to(tl.float32))
    tl.store(coefficients + 4, (entropy * row_scale).to(tl.float32))
    is_active = tl.max(has_gradient.to(tl.int32)) != 0
    if mask is not None:
        is_active &= tl.load(mask + row) != 0
    tl.store(active + row, is_active)


def _slots(count: int) -> dict[str, int]:
    """A program's size. It takes few values, since each is compiled."""
    slots = 1 if count <= 1 else max(32, triton.next_power_of_2(count))
    return {"SLOTS": slots, "warps": max(1, slots // 64)}


def truncate_candidates(scan: Scan, top_k: int, top_p: float, transform: Transform) -> Truncation:
    rows, count = scan.top_keys.shape
    if count > _MOST_SLOTS:
        return tensor_code.truncate_candidates(scan, top_k, top_p, transform)
    truncation = Truncation(
        thresholds=scan.target_logits.new_empty(rows),
        stats=scan.stats.new_empty(1, rows, len(RowStats._fields)),
    )
    launch(
        _truncate_kernel,
        (rows,),
        *(scan.top_keys, count, scan.spilled),
        *(top_k, top_p, transform.scale, transform.softcap),
        *truncation,
        **_slots(count),
    )
    return truncation


def finish_softmax(
    scan: Scan,
    targets: Tensor,
    truncation: Truncation | None,
    mask: Tensor | None,
    transform: Transform,
) -> tuple[Softmax, Outputs]:
    logits, ranks = scan.target_logits, len(scan.stats)
    rows, count = logits.shape
    if count > _MOST_SLOTS:
        return tensor_code.finish_softmax(scan, targets, truncation, mask, transform)
    thresholds, sums = logits.new_empty(rows), [scan.stats.new_empty(rows) for _ in range(4)]
    outputs = Outputs(
        logprobs=torch.empty_like(logits),
        untruncated_logprobs=torch.empty_like(logits),
        entropy=logits.new_empty(rows),
        target_logits=torch.empty_like(logits),
    )
    launch(
        _finish_kernel,
        (rows,),
        *(scan.stats, ranks, rows, logits, count, mask, transform.scale, transform.softcap),
        *((None, None, 0) if truncation is None else (*truncation, len(truncation.stats))),
        *(thresholds, *sums),
        *outputs,
        PARTS=triton.next_power_of_2(ranks),
        **_slots(count),
    )
    return Softmax(targets, logits, thresholds, *sums), outputs


def logits_gradient(
    softmax: Softmax, grads: OutputGrads, mask: Tensor | None, transform: Transform, truncated: bool
) -> LogitsGradient:
    logits = softmax.target_logits
    rows, count = logits.shape
    if count > _MOST_SLOTS:
        return tensor_code.logits_gradient(softmax, grads, mask, transform, truncated)
    gradient = LogitsGradient(
        active=logits.new_empty(rows, dtype=torch.bool),
        coefficients=logits.new_empty(rows, len(Coefficients._fields)),
        targets=softmax.targets,
        target_grads=torch.empty_like(logits),
        softmax_only=not truncated and grads.entropy is None,
    )
    launch(
        _coefficients_kernel,
        (rows,),
        *softmax,
        *(None if grad is None else grad.contiguous() for grad in grads),
        *(count, mask, transform.scale, transform.softcap),
        *(gradient.active, gradient.coefficients, gradient.target_grads),
        SOFTMAX_ONLY=gradient.softmax_only,
        **_slots(count),
    )
    return gradient
