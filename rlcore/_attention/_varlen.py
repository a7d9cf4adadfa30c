"""All runs of a layer in one call of FlashAttention, or in as few as a bound in bytes allows."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._flash import (
    MOST_HEADS,
    aligned,
    backward_bytes,
    flash_backward,
    flash_forward,
    forward_bytes,
    why_no_flash,
)
from ._runs import Footprint, RunGroup, RunList

# What one call may allocate, with the keys that are gathered for it. A call takes at least one run
# and one key head.
_VARLEN_BYTES = 1 << 30


def can_use_varlen(query: Tensor, value: Tensor, dropout: float) -> bool:
    size = max(query.shape[3], value.shape[3])
    alike = query.dtype == value.dtype
    return alike and not dropout and not why_no_flash(query.device, query.dtype, size)


def why_runs_are_slow(device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """Why a GPU would have to launch kernels for each run. On a CPU, a call costs little."""
    return None if device.type == "cpu" else why_no_flash(device, dtype, head_size)


def attend_varlen(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    runs: RunList,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    """All are [tokens, b, heads, d], with one d that the kernel takes."""
    batch, heads = query.shape[1:3]
    # The rows of a batch have the same runs, so they count as more heads.
    query, key, value = (aligned(x.flatten(1, 2)) for x in (query, key, value))
    if sinks is not None:
        sinks = sinks.to(_wide(query)).repeat(batch)
    runs = runs.narrowed(window, most_queries=None, sink=False)
    groups = runs.groups(_VARLEN_BYTES, backward_bytes(query, key))
    output = _Attention.apply(query, key, value, sinks, groups, scale, window)
    return output.unflatten(1, (batch, heads))


class _KernelCall(NamedTuple):
    """The part of a layer that one call of the kernel computes."""

    group: RunGroup
    queries: slice
    query_heads: slice
    key_heads: slice

    def of_queries(self, tensor: Tensor) -> Tensor:
        return tensor[self.queries, self.query_heads]

    def of_keys(self, tensor: Tensor) -> Tensor:
        """Each run gets its own copy of a key that it shares."""
        heads, index = tensor[:, self.key_heads], self.group.key_index
        return heads if index is None else heads.index_select(0, index)

    def add_to_keys(self, total: Tensor, grad: Tensor) -> None:
        """The reverse of `of_keys`."""
        heads, index = total[:, self.key_heads], self.group.key_index
        if index is None:
            heads.add_(grad)
        else:
            heads.index_add_(0, index, grad.to(total.dtype))


def _calls(
    groups: list[RunGroup], query: Tensor, key: Tensor, per_head: Footprint
) -> list[_KernelCall]:
    """Each takes a group, and as many key heads as fit."""
    key_heads, sharing = key.shape[1], query.shape[1] // key.shape[1]
    calls = []
    queries = slice(0, 0)
    for group in groups:
        count = sum(group.query_lengths)
        queries = slice(queries.stop, queries.stop + count)
        size = per_head.of(sum(group.key_lengths), count, len(group.query_lengths))
        step = max(1, min(_VARLEN_BYTES // size, MOST_HEADS // sharing))
        for first in range(0, key_heads, step):
            query_heads = slice(first * sharing, (first + step) * sharing)
            calls.append(_KernelCall(group, queries, query_heads, slice(first, first + step)))
    return calls


class _Attention(torch.autograd.Function):
    """On [tokens, heads, d]. Backward gathers the keys again, so no copy outlives its call.

    A sink only adds to the softmax's denominator, so forward rescales the kernel's output and
    log-sum-exp. The kernel's backward derives each probability, and the softmax's own term, from
    just these two. Given the rescaled ones, it therefore computes the gradients with the sink.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        groups: list[RunGroup],
        scale: float,
        window: int | None,
    ) -> Tensor:
        def run(call: _KernelCall) -> tuple[Tensor, Tensor]:
            inputs = call.of_queries(query), call.of_keys(key), call.of_keys(value)
            return flash_forward(*inputs, call.group, scale, window)

        calls = _calls(groups, query, key, forward_bytes(query, key))
        if len(calls) == 1:
            output, logsumexp = run(calls[0])
        else:
            output = query.new_empty(query.shape)
            logsumexp = query.new_empty(query.shape[1], len(query), dtype=_wide(query))
            for call in calls:
                queries, heads = call.queries, call.query_heads
                output[queries, heads], logsumexp[heads, queries] = run(call)
        if sinks is not None:
            output.mul_((logsumexp - sinks[:, None]).sigmoid_().T[..., None])
            logsumexp = torch.logaddexp(logsumexp, sinks[:, None])
        ctx.save_for_backward(query, key, value, sinks, output, logsumexp)
        ctx.groups, ctx.scale, ctx.window = groups, scale, window
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, logsumexp = ctx.saved_tensors
        calls = _calls(ctx.groups, query, key, backward_bytes(query, key))

        def run(call: _KernelCall) -> tuple[Tensor, Tensor, Tensor]:
            return flash_backward(
                aligned(call.of_queries(grad)),
                call.of_queries(query),
                call.of_keys(key),
                call.of_keys(value),
                call.of_queries(output),
                logsumexp[call.query_heads, call.queries],
                call.group,
                ctx.scale,
                ctx.window,
            )

        grad_sinks = None
        if ctx.needs_input_grad[3]:
            grad_sinks = _sink_gradient(grad, output, logsumexp, sinks, calls)
        in_place = len(ctx.groups) == 1 and ctx.groups[0].key_index is None
        if in_place and len(calls) == 1:
            return *run(calls[0]), grad_sinks, None, None, None

        # The many gradients of a shared key are summed in float32 at least.
        dtype = key.dtype if in_place else _wide(key)
        grad_query = query.new_empty(query.shape)
        grad_key, grad_value = (key.new_zeros(key.shape, dtype=dtype) for _ in range(2))
        for call in calls:
            grad_query[call.queries, call.query_heads], of_keys, of_values = run(call)
            call.add_to_keys(grad_key, of_keys)
            call.add_to_keys(grad_value, of_values)
            del of_keys, of_values  # before the next call allocates its own
        grad_key, grad_value = grad_key.to(key.dtype), grad_value.to(value.dtype)
        return grad_query, grad_key, grad_value, grad_sinks, None, None, None


def _sink_gradient(
    grad: Tensor, output: Tensor, logsumexp: Tensor, sinks: Tensor, calls: list[_KernelCall]
) -> Tensor:
    """Raising a sink shrinks a query's whole output, at the rate of the sink's probability."""
    along_output = logsumexp.new_empty(grad.shape[:2])
    for call in calls:  # which bounds the wide products
        products = call.of_queries(grad).to(logsumexp.dtype, copy=True)
        along_output[call.queries, call.query_heads] = products.mul_(call.of_queries(output)).sum(2)
        del products
    return -(sinks[:, None] - logsumexp).exp_().mul_(along_output.T).sum(1)


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
