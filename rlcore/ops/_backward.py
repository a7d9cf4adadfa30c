"""From the gradients of the per-token outputs to the gradient of the logits.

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
    scaled logit           z_t                        [j = t]

Weighted by their upstream gradients and summed, these always take one form:

    dL/dz_j = one_hot_j + exp(s_j) (softmax + [j kept] (kept + entropy s_j))

Here one_hot is 0 except at the targets, and softmax, kept and entropy are one number per row.

Every rank holds the same `SoftmaxState` and the same upstream gradients, so each finds the same
coefficients by itself and applies them to its own columns. No collective is needed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ._forward import SoftmaxState
from ._kernels import Coefficients, Tile
from ._options import Options

# The packed coefficients that multiply exp(s_j); those before them describe the row.
_FACTORS = slice(Coefficients._fields.index("softmax"), None)


class OutputGrads(NamedTuple):
    """The upstream gradients of `Outputs`. None stands for zero."""

    logprobs: Tensor | None
    untruncated_logprobs: Tensor | None
    entropy: Tensor | None
    scaled_logits: Tensor | None

    @classmethod
    def from_autograd(cls, grads: Sequence[Tensor | None]) -> OutputGrads:
        *differentiable, _targets = grads
        return cls(*differentiable)

    def at(self, positions: Tensor) -> OutputGrads:
        return OutputGrads(*(None if grad is None else grad[positions] for grad in self))


@dataclass(frozen=True)
class LogitsGradient:
    """dL/dx as a few numbers per row, from which a kernel writes it for any tile in one pass."""

    options: Options
    active: Tensor  # bool [rows]: whether the row has any gradient
    coefficients: Tensor  # packed `Coefficients`
    softmax_only: bool  # whether `kept` and `entropy` are 0
    target_columns: Tensor  # [rows, K], counted from this rank's first column
    target_grads: Tensor  # [rows, K]: the whole of dL/dx at the targets

    def write(self, logits: Tensor, out: Tensor, rows: Tensor | slice, first_column: int) -> None:
        """`logits` and `out` are [outer, inner, columns], and hold `rows` from `first_column` on."""
        options = self.options
        options.kernels.write_gradient(
            Tile(logits, self.active[rows], options.transform, options.chunk_size),
            out,
            self.coefficients[rows],
            self.softmax_only,
            self.target_columns[rows] - first_column,
            self.target_grads[rows],
        )


def logits_gradient(state: SoftmaxState, options: Options, mask: Tensor | None, grads: OutputGrads) -> LogitsGradient:
    """Below, g is an output's upstream gradient, and sums run over a row's K targets."""
    transform = options.transform
    target_logits = state.target_logits.double()
    target_is_kept = ~(target_logits < state.threshold)  # true for NaN, which must reach the result
    one_hot = torch.zeros_like(target_logits)  # [rows, K]
    softmax = kept = entropy = torch.zeros_like(state.sum_exp)  # [rows, 1]

    # 1. Logprobs: one_hot = g, and kept = -sum(g) / kept_sum_exp.
    #    A target of probability 0 scores a constant -inf, so its g is dropped.
    if grads.logprobs is not None:
        possible = target_is_kept & ~transform(target_logits).isneginf()
        one_hot = torch.where(possible, grads.logprobs.double(), 0)
        kept = -one_hot.sum(1, keepdim=True) / state.kept_sum_exp
    active = (one_hot != 0).any(1)

    # 2. Untruncated logprobs: one_hot += g, and softmax = -sum(g) / sum_exp.
    if grads.untruncated_logprobs is not None:
        softmax = -grads.untruncated_logprobs.double().sum(1, keepdim=True) / state.sum_exp
        one_hot = one_hot + grads.untruncated_logprobs

    # 3. Entropy: -g q_j (s_j - m) gives entropy = -g / kept_sum_exp, and kept -= entropy m.
    if grads.entropy is not None:
        entropy = -grads.entropy / state.kept_sum_exp
        kept = kept - entropy * state.mean_shifted

    # 4. Scaled logits: one_hot += g.
    if grads.scaled_logits is not None:
        one_hot = one_hot + grads.scaled_logits

    # 5. Rows without any g need no work: the kernels do not read them, and the GEMMs skip them.
    for grad in (grads.untruncated_logprobs, grads.entropy, grads.scaled_logits):
        if grad is not None:
            active |= (grad != 0).any(1)
    if mask is not None:
        active = active & mask

    # 6. Evaluate dL/dz at the targets here, in float64. For a likely target, g - g p cancels, and
    #    the kernels' float32 would lose it. The clamp keeps exp(s) s at 0 for a logit of -inf.
    shifted = (transform(target_logits) - transform(state.max_logit)).clamp_(min=-1000)
    factor = softmax + target_is_kept * (kept + entropy * shifted)
    target_grads = _sum_over_repeats(one_hot, state.targets) + shifted.exp() * factor

    # 7. If every column is kept and s_j does not appear, one coefficient does, and a faster kernel.
    softmax_only = not options.truncated and grads.entropy is None
    if softmax_only:
        softmax = softmax + kept
        kept = entropy  # zeros
    coefficients = torch.cat(Coefficients(state.max_logit, state.threshold, softmax, kept, entropy), 1)

    # 8. From z to x: dz/dx = scale (1 - tanh(x / softcap)^2). Away from the targets, the kernels
    #    apply the second factor, since it differs by column.
    if transform.softcap is not None:
        target_grads *= 1 - torch.tanh(target_logits / transform.softcap).square()
    target_grads = target_grads * transform.scale
    # A target that scored NaN may lie in no rank's columns. This spoils its row, so that it shows.
    nan_if_bad_target = 0 * shifted.sum(1, keepdim=True)
    coefficients[:, _FACTORS] = coefficients[:, _FACTORS] * transform.scale + nan_if_bad_target

    return LogitsGradient(
        options=options,
        active=active,
        coefficients=coefficients.float(),
        softmax_only=softmax_only,
        target_columns=(state.targets - options.vocab_start).contiguous(),
        target_grads=target_grads.float().contiguous(),
    )


def _sum_over_repeats(values: Tensor, targets: Tensor) -> Tensor:
    """Gives each target the sum over its row's targets of the same id, since kernels overwrite."""
    if targets.shape[1] <= 1:
        return values
    # Equal ids share a slot: the place of the first of them in sorted order.
    slots = torch.searchsorted(targets.sort().values.contiguous(), targets.contiguous())
    return torch.zeros_like(values).scatter_add_(1, slots, values).gather(1, slots)
