"""Autograd for scores of logits that the caller already has."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._memory import empty_large
from ._backward import plan_gradient
from ._forward import Summary, outputs, summarize
from ._problem import Problem
from ._source import GivenLogits


class ScoreLogits(torch.autograd.Function):
    """Returns the fields of `Outputs` and the scored ids, for logits [outer, inner, columns]."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor | int, live: Tensor | None, problem: Problem, inplace: bool
    ) -> tuple[Tensor, ...]:
        summary, _ = summarize(GivenLogits(logits, live, problem), problem, targets)
        ctx.save_for_backward(logits, live, *summary)
        ctx.problem, ctx.overwritten = problem, False
        # Under saved-tensor hooks, as in checkpointing, autograd would not notice another reader of the logits.
        ctx.inplace = inplace and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
        ctx.set_materialize_grads(False)
        results = (*(value.float() for value in outputs(summary, problem)), summary.ids.clone())
        if live is not None:
            results = tuple(value.masked_fill_(~live[:, None], 0) for value in results)
        ctx.mark_non_differentiable(results[-1])
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.overwritten:
            raise RuntimeError("a second backward needs the logits, which inplace_backward=True has overwritten")
        logits, live, *summary = ctx.saved_tensors
        columns = ctx.problem.columns
        plan = plan_gradient(Summary(*summary), ctx.problem, live, grads[:4])
        ctx.overwritten = ctx.inplace and _can_overwrite(logits)
        gradient = logits.detach() if ctx.overwritten else empty_large(logits.shape, logits.dtype, logits.device)
        if len(plan.active) and columns:
            plan.write(logits[..., :columns], gradient[..., :columns], slice(None), 0)
        gradient[..., columns:].zero_()
        if ctx.overwritten:  # so that any other node that saved the logits raises instead of reading the gradient
            torch.autograd.graph.increment_version(logits)
        return gradient, None, None, None, None


def _can_overwrite(logits: Tensor) -> bool:
    """Whether each row is contiguous and has memory of its own."""
    extent = logits.shape[2]
    for stride, size in sorted(zip(logits.stride()[:2], logits.shape[:2])):
        if size > 1 and stride < extent:
            return False
        extent += stride * (size - 1)
    return logits.stride(2) == 1
