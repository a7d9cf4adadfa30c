"""From the gradients of per-token results to what a kernel needs to write the gradient of the logits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ._forward import Summary
from ._kernels import Tile
from ._problem import Problem


@dataclass(frozen=True)
class GradientPlan:
    problem: Problem
    active: Tensor  # bool [rows]: whether the row has any gradient
    slopes: Tensor
    plain: bool
    columns: Tensor
    values: Tensor

    def write(self, logits: Tensor, out: Tensor, rows: Tensor | slice, first_column: int) -> None:
        tile = Tile(logits, self.active[rows], self.problem.transform, self.problem.chunk_size)
        columns = self.columns[rows] - first_column
        self.problem.kernels.write_gradient(tile, out, self.slopes[rows], self.plain, columns, self.values[rows])


def plan_gradient(
    summary: Summary, problem: Problem, live: Tensor | None, grads: Sequence[Tensor | None]
) -> GradientPlan:
    """`grads` follow the fields of `Outputs`; None stands for zero."""
    grad_logprobs, grad_untruncated, grad_entropy, grad_logits = grads
    transform, picked = problem.transform, summary.picked.double()
    in_set = ~(picked < summary.floor)
    direct = torch.zeros_like(picked)
    everywhere = kept = kept_per_gap = torch.zeros_like(summary.mass)
    if grad_logprobs is not None:
        direct = torch.where(in_set & ~transform(picked).isneginf(), grad_logprobs.double(), 0)
        kept = -direct.sum(1, keepdim=True) / summary.kept_mass
    active = (direct != 0).any(1)
    if grad_untruncated is not None:
        everywhere = -grad_untruncated.double().sum(1, keepdim=True) / summary.mass
        direct = direct + grad_untruncated
    if grad_entropy is not None:
        kept_per_gap = -grad_entropy / summary.kept_mass
        kept = kept - kept_per_gap * summary.mean_gap
    if grad_logits is not None:
        direct = direct + grad_logits
    for grad in grads[1:]:
        if grad is not None:
            active |= (grad != 0).any(1)

    # Picked columns get their whole gradient from here, where g - g * p cancels in float64.
    gaps = (transform(picked) - transform(summary.max)).clamp_(min=-1000)
    values = _sum_over_repeats(direct, summary.ids) + gaps.exp() * (everywhere + in_set * (kept + kept_per_gap * gaps))
    if transform.softcap is not None:
        values *= 1 - torch.tanh(picked / transform.softcap).square()

    plain = not problem.truncated and grad_entropy is None
    if plain:
        everywhere, kept = everywhere + kept, kept_per_gap
    slopes = torch.cat([summary.max, summary.floor, everywhere, kept, kept_per_gap], 1)
    slopes[:, 2:] = slopes[:, 2:] * transform.scale + 0 * gaps.sum(1, keepdim=True)  # NaN after a bad target
    active = active if live is None else active & live
    values = (values * transform.scale).float().contiguous()
    return GradientPlan(problem, active, slopes.float(), plain, (summary.ids - problem.start).contiguous(), values)


def _sum_over_repeats(values: Tensor, ids: Tensor) -> Tensor:
    """Gives each of a row's picks the sum over all its picks of the same id."""
    if ids.shape[1] <= 1:
        return values
    first = torch.searchsorted(ids.sort().values.contiguous(), ids.contiguous())
    return torch.zeros_like(values).scatter_add_(1, first, values).gather(1, first)
