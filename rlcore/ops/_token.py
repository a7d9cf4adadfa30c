"""Autograd for scores of logits that the caller already has, as [outer, inner, columns]."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._memory import empty_large
from ._exchange import gather_target_logits
from ._forward import read_logits, top_ids
from ._kernels._torch import gather_targets
from ._kernels._types import OutputGrads, Softmax
from ._options import Options
from ._rest import Rest
from ._tiles import GivenLogits


class ScoreLogits(torch.autograd.Function):
    """The fields of `Outputs` at `targets` or else the top `k`, the ids of those `k`, and the
    logprob of the rest outside the `marked` targets.
    """

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        targets: Tensor | None,
        k: int,
        mask: Tensor | None,
        marked: Tensor | None,
        options: Options,
        inplace: bool,
    ) -> tuple[Tensor | None, ...]:
        tiles = GivenLogits(logits, mask, options)
        reading = read_logits(tiles, options, targets, k, marked=marked)
        softmax, outputs = reading.finish(mask, options)
        ids = top_ids(softmax, k, tiles.tokens)

        ctx.save_for_backward(logits, mask, *softmax, *(reading.rest or ()))
        ctx.options, ctx.memory = options, _GradientMemory(inplace)
        ctx.set_materialize_grads(False)  # so that unused outputs cost nothing in backward
        ctx.mark_non_differentiable(ids)
        return *outputs, ids, reading.rest_logprobs(softmax, mask, options)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.memory.check_intact()
        logits, mask, *saved = ctx.saved_tensors
        softmax, rest = Softmax(*saved[: len(Softmax._fields)]), saved[len(Softmax._fields) :]
        *upstream, _, rest_grad = grads
        options = ctx.options
        gradient = options.kernels.logits_gradient(
            softmax, OutputGrads(*upstream), mask, options.transform, options.truncated
        )
        if rest_grad is not None:
            gradient = Rest(*rest).add_gradient(
                gradient, softmax, rest_grad, mask, options.transform
            )
        out = ctx.memory.take(logits)
        for _, tile in GivenLogits(logits, gradient.active, options):
            options.kernels.write_gradient(tile, gradient, out[..., : options.local_vocab_size])
        if options.local_vocab_size < out.shape[2]:
            out[..., options.local_vocab_size :].zero_()
        return out, *[None] * 6


class PickLogits(torch.autograd.Function):
    """The raw logits at `targets` [rows, K], in float32. No other column is read."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, options: Options, inplace: bool
    ) -> Tensor:
        tiles = GivenLogits(logits, None, options)
        local = torch.full_like(targets, math.nan, dtype=torch.float32)
        for _, tile in tiles:
            gather_targets(tile, targets, local)

        ctx.options, ctx.memory = options, _GradientMemory(inplace)
        # Unless the gradient is to take their place, the logits may be freed.
        ctx.save_for_backward(targets, logits if ctx.memory.inplace else None)
        ctx.shape, ctx.dtype = logits.shape, logits.dtype
        return gather_target_logits(local, targets, tiles.tokens, options)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.memory.check_intact()
        targets, logits = ctx.saved_tensors
        out = (
            empty_large(ctx.shape, ctx.dtype, grad.device)
            if logits is None
            else ctx.memory.take(logits)
        )
        out.zero_()
        if width := ctx.options.local_vocab_size:
            # The other ranks' targets add zeros: filtering them would be a host sync.
            shape = (*out.shape[:2], targets.shape[1])
            columns = targets.view(shape) - ctx.options.vocab_start
            clamped = columns.clamp(0, width - 1)
            out.scatter_add_(
                2, clamped, grad.reshape(shape).where(clamped == columns, 0).to(out.dtype)
            )
        return out, None, None, None


class _GradientMemory:
    """Where backward writes the gradient: over the logits if it may, or else in new memory."""

    def __init__(self, inplace: bool) -> None:
        # Under saved-tensor hooks, as in checkpointing, autograd would not notice another reader
        # of the logits.
        self.inplace = inplace and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
        self._overwritten = False

    def check_intact(self) -> None:
        if self._overwritten:
            raise RuntimeError(
                "a second backward needs the logits, which inplace_backward=True has overwritten"
            )

    def take(self, logits: Tensor) -> Tensor:
        if not (self.inplace and _can_overwrite(logits)):
            return empty_large(logits.shape, logits.dtype, logits.device)
        self._overwritten = True
        # Any other node that saved the logits now raises, instead of reading the gradient.
        torch.autograd.graph.increment_version(logits)
        return logits.detach()


def _can_overwrite(logits: Tensor) -> bool:
    """Whether each row is contiguous and has memory of its own."""
    extent = logits.shape[2]
    for stride, size in sorted(zip(logits.stride()[:2], logits.shape[:2])):
        if size > 1 and stride < extent:
            return False
        extent += stride * (size - 1)
    return logits.stride(2) == 1
