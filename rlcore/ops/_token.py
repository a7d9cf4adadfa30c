"""Autograd for scores of logits that the caller already has."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._memory import empty_large
from ._backward import OutputGrads, logits_gradient
from ._forward import SoftmaxState, compute_softmax, float32_outputs
from ._options import Options
from ._tiles import GivenLogits


class ScoreLogits(torch.autograd.Function):
    """The fields of `Outputs` for logits [outer, inner, columns], at `targets` or else the top `k`."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        targets: Tensor | None,
        k: int,
        mask: Tensor | None,
        options: Options,
        inplace: bool,
    ) -> tuple[Tensor, ...]:
        state, _ = compute_softmax(GivenLogits(logits, mask, options), options, targets=targets, k=k)
        outputs = float32_outputs(state, options)
        if mask is not None:
            for output in outputs:
                output.masked_fill_(~mask[:, None], 0)

        ctx.save_for_backward(logits, mask, *state)
        ctx.options = options
        # Under saved-tensor hooks, as in checkpointing, autograd would not notice another reader
        # of the logits.
        ctx.inplace = inplace and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
        ctx.overwritten = False
        ctx.set_materialize_grads(False)  # so that unused outputs cost nothing in backward
        ctx.mark_non_differentiable(outputs.targets)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.overwritten:
            raise RuntimeError("a second backward needs the logits, which inplace_backward=True has overwritten")
        logits, mask, *state = ctx.saved_tensors
        upstream = OutputGrads.from_autograd(grads)
        gradient = logits_gradient(SoftmaxState(*state), ctx.options, mask, upstream)

        ctx.overwritten = ctx.inplace and _can_overwrite(logits)
        out = logits.detach() if ctx.overwritten else empty_large(logits.shape, logits.dtype, logits.device)
        unpadded = ctx.options.local_vocab_size
        if len(gradient.active) and unpadded:
            gradient.write(logits[..., :unpadded], out[..., :unpadded], rows=slice(None), first_column=0)
        out[..., unpadded:].zero_()
        if ctx.overwritten:
            # Any other node that saved the logits now raises, instead of reading the gradient.
            torch.autograd.graph.increment_version(logits)
        return out, None, None, None, None, None


def _can_overwrite(logits: Tensor) -> bool:
    """Whether each row is contiguous and has memory of its own."""
    extent = logits.shape[2]
    for stride, size in sorted(zip(logits.stride()[:2], logits.shape[:2])):
        if size > 1 and stride < extent:
            return False
        extent += stride * (size - 1)
    return logits.stride(2) == 1
