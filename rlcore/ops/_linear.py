"""Autograd for scores straight from hidden states."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._distributed import all_reduce_sum
from .._memory import empty_large
from ._backward import LogitsGradient, OutputGrads, logits_gradient
from ._forward import Outputs, SoftmaxState, compute_softmax, float32_outputs
from ._gemm import Scratch, add_product
from ._head_tiles import HeadOptions, HeadTiles
from ._options import Options
from ._tiles import scatter_rows


class ScoreHidden(torch.autograd.Function):
    """The fields of `Outputs` for hidden states [tokens, H], at `targets` or else the top `k`."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor | None,
        k: int,
        mask: Tensor | None,
        options: Options,
        head_options: HeadOptions,
    ) -> tuple[Tensor, ...]:
        # 1. Leave the masked tokens out. This is a host sync, but it spares them the GEMMs.
        positions = None if mask is None else mask.nonzero()[:, 0]
        if positions is not None and targets is not None:
            targets = targets[positions]

        # 2. Score the rest, caching logits that will be read again: by backward, or by truncation.
        head = HeadTiles(hidden, weight, bias, positions, options, head_options)
        if head_options.differentiable or options.truncated:
            head.start_caching()
        state, _ = compute_softmax(head, options, targets=targets, k=k)

        # 3. Put the results back among all tokens.
        outputs = float32_outputs(state, options)
        if positions is not None:
            outputs = Outputs(*(scatter_rows(output, positions, len(hidden)) for output in outputs))

        ctx.save_for_backward(hidden, weight, bias, positions, head.cache, *state)
        ctx.options, ctx.head_options = options, head_options
        ctx.set_materialize_grads(False)  # so that unused outputs cost nothing in backward
        ctx.mark_non_differentiable(outputs.targets)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, positions, cache, *state = ctx.saved_tensors
        need_hidden, need_weight, need_bias, *_ = ctx.needs_input_grad
        options, head_options = ctx.options, ctx.head_options

        # 1. Describe the gradient of the logits, and find the rows that have any: a host sync.
        upstream = OutputGrads.from_autograd(grads)
        if positions is not None:
            upstream = upstream.at(positions)
        gradient = logits_gradient(SoftmaxState(*state), options, None, upstream)
        active = gradient.active.nonzero()[:, 0]

        # 2. Multiply it out. Each rank then holds the whole gradient of its own weight and bias,
        #    and its columns' part of the hidden gradient.
        head = HeadTiles(hidden, weight, bias, positions, options, head_options)
        head.resume_from(cache)
        with torch.autocast(hidden.device.type, enabled=False):
            grad_hidden, grad_weight, grad_bias = _backward_gemms(
                head, gradient, active, need_hidden, need_weight, need_bias
            )
        del head  # frees its scratch space for the copies below

        # 3. Sum those parts, over all tokens so that the size cannot differ between ranks.
        if grad_hidden is not None:
            if len(active) < len(hidden):
                tokens = active if positions is None else positions[active]
                grad_hidden = scatter_rows(grad_hidden, tokens, len(hidden))
            if head_options.reduce_hidden_grad:
                all_reduce_sum(grad_hidden, options.group)
            grad_hidden = grad_hidden.to(hidden.dtype)
        return grad_hidden, grad_weight, grad_bias, None, None, None, None, None


class _RowGroup(NamedTuple):
    """The rows of one tile in backward."""

    among_active: slice
    rows: Tensor | slice  # among forward's rows
    forward_block: slice | None = None  # to recompute whole, if their logits are not cached


def _row_groups(head: HeadTiles, active: Tensor) -> list[_RowGroup]:
    """Cuts the active rows into tiles.

    A GEMM of another shape may round differently and move a logit across the threshold. So under
    truncation the groups follow forward's blocks, which can be recomputed exactly.
    """
    if len(active) == head.num_rows:
        return [_RowGroup(rows, rows) for rows in head.row_blocks()]
    if not head.options.truncated:
        parts = [slice(first, first + head.height) for first in range(0, len(active), head.height)]
        return [_RowGroup(part, active[part]) for part in parts]
    blocks = list(head.row_blocks())
    block_starts = torch.arange(len(blocks) + 1, device=active.device) * head.height
    edges = torch.searchsorted(active, block_starts).tolist()
    return [
        _RowGroup(slice(first, end), active[first:end], forward_block=block)
        for first, end, block in zip(edges, edges[1:], blocks)
        if end > first
    ]


def _hidden_and_logits(
    head: HeadTiles, group: _RowGroup, columns: slice, weight: Tensor, cached: Tensor | None
) -> tuple[Tensor, Tensor]:
    """One tile's hidden states, and its logits: from the cache, or else recomputed."""
    if cached is not None:
        return head.hidden_block(group.rows), cached[group.rows]
    if group.forward_block is None:
        hidden = head.hidden_block(group.rows)
        return hidden, head.compute_logits(hidden, weight, columns)
    assert isinstance(group.rows, Tensor)
    logits = head.compute_logits(head.hidden_block(group.forward_block), weight, columns)
    logits = logits[group.rows - group.forward_block.start]
    return head.hidden_block(group.rows), logits


def _backward_gemms(
    head: HeadTiles,
    gradient: LogitsGradient,
    active: Tensor,
    need_hidden: bool,
    need_weight: bool,
    need_bias: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of the active hidden rows (in float32), the weight and the bias.

    With G the gradient of the logits, they are G @ weight, G.T @ hidden and the column sums of G.
    Only one tile of G exists at a time.
    """
    groups = _row_groups(head, active)
    local_width, hidden_size = head.weight.shape
    grad_hidden = grad_weight = grad_bias = None
    if need_hidden:
        grad_hidden = head.weight.new_zeros(len(active), hidden_size, dtype=torch.float32)
    if need_bias:
        grad_bias = head.weight.new_zeros(local_width, dtype=torch.float32)
    if need_weight:
        grad_weight = empty_large(head.weight.shape, head.weight.dtype, head.device)
        written_below = head.options.local_vocab_size if groups else 0
        grad_weight[written_below:].zero_()
    if not groups:
        return grad_hidden, grad_weight, grad_bias

    # A single product can go straight into the weight gradient. Several are summed in float32.
    single_product = len(groups) == 1 and head.weight.dtype == head.gemm_dtype
    sum_scratch = Scratch(torch.float32, head.device)
    for columns in head.column_blocks():
        weight, cached = head.weight_block(columns), head.cached_logits(columns)
        weight_sum = None
        if need_weight and not single_product:
            weight_sum = sum_scratch.take(*weight.shape).zero_()

        for group in groups:
            hidden, logits = _hidden_and_logits(head, group, columns, weight, cached)
            # Never written over the cache, which a second backward would read.
            grad_logits = head.logits_scratch.take(*logits.shape)
            gradient.write(logits[None], grad_logits[None], group.rows, columns.start)
            grad_logits = head.product_scratch.convert(grad_logits)

            if grad_hidden is not None:
                add_product(grad_hidden[group.among_active], grad_logits, weight)
            if weight_sum is not None:
                add_product(weight_sum, grad_logits.T, hidden)
            elif grad_weight is not None:
                torch.mm(grad_logits.T, hidden, out=grad_weight[columns])
            if grad_bias is not None:
                grad_bias[columns] += grad_logits.sum(0, dtype=torch.float32)

        if grad_weight is not None and weight_sum is not None:
            grad_weight[columns] = weight_sum
    return grad_hidden, grad_weight, grad_bias
