"""Autograd for scores straight from hidden states."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._distributed import all_reduce_sum
from .._memory import empty_large
from ._backward import GradientPlan, plan_gradient
from ._forward import Summary, outputs, summarize
from ._gemm import Scratch, add_product
from ._head_tiles import HeadTiles
from ._problem import Problem


@dataclass(frozen=True)
class HeadOptions:
    logits_dtype: torch.dtype
    cache_bytes: int
    reduce_hidden_grad: bool
    differentiable: bool


class ScoreHidden(torch.autograd.Function):
    """Returns the fields of `Outputs` and the scored ids, for hidden states [tokens, H]."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor | int,
        live: Tensor | None,
        problem: Problem,
        options: HeadOptions,
    ) -> tuple[Tensor, ...]:
        positions = None if live is None else live.nonzero()[:, 0]  # a host sync, once per call
        if positions is not None and isinstance(targets, Tensor):
            targets = targets[positions]
        head = HeadTiles(hidden, weight, bias, positions, problem, options.logits_dtype, options.cache_bytes)
        if options.differentiable or problem.truncated:  # truncation reads the logits several times
            head.start_caching()
        summary, _ = summarize(head, problem, targets)
        ctx.save_for_backward(hidden, weight, bias, positions, head.cache, *summary)
        ctx.problem, ctx.options = problem, options
        ctx.set_materialize_grads(False)
        results = (*(value.float() for value in outputs(summary, problem)), summary.ids.clone())
        if positions is not None:
            results = tuple(_spread(value, positions, len(hidden)) for value in results)
        ctx.mark_non_differentiable(results[-1])
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, positions, cache, *summary = ctx.saved_tensors
        problem, options = ctx.problem, ctx.options
        upstream = [grad if grad is None or positions is None else grad[positions] for grad in grads[:4]]
        plan = plan_gradient(Summary(*summary), problem, None, upstream)
        active = plan.active.nonzero()[:, 0]
        head = HeadTiles(hidden, weight, bias, positions, problem, options.logits_dtype, options.cache_bytes)
        head.resume_from(cache)
        with torch.autocast(hidden.device.type, enabled=False):
            grad_hidden, grad_weight, grad_bias = _multiply_gradient(head, plan, active, *ctx.needs_input_grad[:3])
        del head  # frees its scratch space for the copies below
        if grad_hidden is not None:
            if len(active) < len(hidden):
                grad_hidden = _spread(grad_hidden, active if positions is None else positions[active], len(hidden))
            if options.reduce_hidden_grad:  # on all rows, so that its size cannot differ between ranks
                all_reduce_sum(grad_hidden, problem.group)
            grad_hidden = grad_hidden.to(hidden.dtype)
        return grad_hidden, grad_weight, grad_bias, None, None, None, None


def _spread(values: Tensor, positions: Tensor, tokens: int) -> Tensor:
    return values.new_zeros(tokens, values.shape[1]).index_copy_(0, positions, values)


def _row_groups(head: HeadTiles, active: Tensor) -> list[tuple[slice, Tensor | slice, slice | None]]:
    """Cuts the active rows into tiles: their place among the active rows, the rows, and a forward block to replay.

    A GEMM of another shape may round differently and move a logit across the truncation floor. So under truncation,
    the groups follow forward's blocks, and a tile that was not kept is recomputed exactly as forward computed it.
    """
    if len(active) == head.rows:
        return [(rows, rows, None) for rows in head.row_blocks()]
    if not head.problem.truncated:
        places = [slice(first, first + head.height) for first in range(0, len(active), head.height)]
        return [(place, active[place], None) for place in places]
    blocks = list(head.row_blocks())
    edges = torch.searchsorted(active, torch.arange(len(blocks) + 1, device=active.device) * head.height).tolist()
    return [(slice(a, b), active[a:b], block) for a, b, block in zip(edges, edges[1:], blocks) if b > a]


def _multiply_gradient(
    head: HeadTiles, plan: GradientPlan, active: Tensor, need_hidden: bool, need_weight: bool, need_bias: bool
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The float32 gradient of the active hidden rows, and the gradients of weight and bias."""
    weight, device, groups = head.weight, head.device, _row_groups(head, active)
    grad_hidden = weight.new_zeros(len(active), weight.shape[1], dtype=torch.float32) if need_hidden else None
    grad_bias = weight.new_zeros(len(weight), dtype=torch.float32) if need_bias else None
    grad_weight = empty_large(weight.shape, weight.dtype, device) if need_weight else None
    if grad_weight is not None:
        grad_weight[head.problem.columns if groups else 0 :].zero_()
    sums = Scratch(torch.float32, device)
    one_product = len(groups) == 1 and weight.dtype == head.operands
    for columns in head.column_blocks() if groups else ():
        weights, cached = head.weights(columns), head.cached(columns)
        weight_sum = sums.take(*weights.shape).zero_() if need_weight and not one_product else None
        for place, rows, replay in groups:
            if cached is None and replay is not None:
                logits = head.compute(head.inputs(replay), weights, columns)[rows - replay.start]  # type: ignore[operator]
                inputs = head.inputs(rows)
            else:
                inputs = head.inputs(rows)
                logits = head.compute(inputs, weights, columns) if cached is None else cached[rows]
            gradient = head.logits.take(*logits.shape)  # never the cache, which a second backward would read
            plan.write(logits[None], gradient[None], rows, columns.start)
            gradient = head.products.convert(gradient)
            if grad_hidden is not None:
                add_product(grad_hidden[place], gradient, weights)
            if weight_sum is not None:
                add_product(weight_sum, gradient.T, inputs)
            elif grad_weight is not None:
                torch.mm(gradient.T, inputs, out=grad_weight[columns])
            if grad_bias is not None:
                grad_bias[columns] += gradient.sum(0, dtype=torch.float32)
        if grad_weight is not None and weight_sum is not None:
            grad_weight[columns] = weight_sum
    return grad_hidden, grad_weight, grad_bias
