"""What a post-processor gets from the last stage."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from .._checks import warn_once
from .._distributed import group_size
from .._megatron import ModelView
from .._megatron.step import DeferredHead, can_defer_head, keep_autograd_weight_gradient
from ..ops import (
    TokenScores,
    TopK,
    VocabShard,
    linear_logprobs,
    linear_topk,
    token_logprobs,
    token_topk,
)

NEEDS_FUSED_HEAD = (
    "logits_dtype needs the fused head, which is off or which this model does not allow"
)
NEEDS_HIDDEN_STATES = (
    "needs the fused head, which is off or which this model does not allow: its logits must be a "
    "plain product of its hidden states, with no hook, adapter, scale or value head"
)


class ModelOutput:
    """The last stage's output for this rank's tokens.

    Scoring it skips the logits where the head allows.
    """

    def __init__(self, result: Tensor | DeferredHead, shard: VocabShard) -> None:
        self._result = result
        self.shard = shard

    @functools.cached_property
    def logits(self) -> Tensor:
        """[b, s, V/tp] in the model's dtype, padding columns included."""
        return self._result if isinstance(self._result, Tensor) else self._result.logits()

    @property
    def hidden_states(self) -> Tensor | None:
        """[b, s, H]: what the head reads, the same on all TP ranks. None without the fused head."""
        head = self._result
        if isinstance(head, Tensor):
            return None
        states = head.hidden
        if head.layer.sequence_parallel and states.requires_grad:
            # The gather sums the ranks' gradients. Those of the head are parts, but each rank's
            # loss sends this one whole.
            states, ranks = states.view_as(states), group_size(self.shard.group)
            states.register_hook(lambda gradient: gradient / ranks)
        return states

    def logprobs(self, targets: Tensor, **options: Any) -> TokenScores:
        """Takes the keywords of `linear_logprobs`, less `shard`, `bias` and
        `reduce_hidden_grad`.
        """
        return self._score(token_logprobs, linear_logprobs, targets, options)

    def topk(self, k: int, **options: Any) -> TopK:
        """Takes the keywords of `linear_topk`, less `shard`, `bias` and `reduce_hidden_grad`."""
        return self._score(token_topk, linear_topk, k, options)

    def _score(
        self, from_logits: Any, from_hidden: Any, argument: Any, options: dict[str, Any]
    ) -> Any:
        head = self._result
        if isinstance(head, Tensor):
            options.pop("cache_bytes", None)
            if options.pop("logits_dtype", None) not in (None, head.dtype):
                raise ValueError(NEEDS_FUSED_HEAD)
            if options.get("teacher_weight") is not None:
                raise ValueError(f"teacher_weight {NEEDS_HIDDEN_STATES}")
            return from_logits(head, argument, shard=self.shard, **options)
        keep_autograd_weight_gradient(head.weight)
        options |= {
            "bias": head.layer.bias,
            "shard": self.shard,
            # Under sequence parallelism, the gather of the hidden states sums their gradient.
            "reduce_hidden_grad": not head.layer.sequence_parallel,
        }
        return from_hidden(head.hidden, head.weight, argument, **options)


def check_softcap(view: ModelView, softcap: float | None) -> None:
    """Keeps a final soft cap from being applied twice, or forgotten.

    Megatron Core has none. Megatron-Bridge's Gemma 2 names one in its config, for its output layer.
    """
    declared = getattr(view.config, "final_logit_softcapping", None)
    if not declared or not view.is_last_stage:
        return
    setting = f"the model's config has final_logit_softcapping={declared}"
    if can_defer_head(view.chunks[-1]):  # so its logits are a plain product
        if softcap is None:
            warn_once(f"{setting}, but its output layer does not apply it; pass softcap={declared}")
    elif softcap is not None:
        layer = type(getattr(view.cores[-1], "output_layer", None))
        if layer.__name__ != "ColumnParallelLinear":
            raise ValueError(
                f"{setting} for its {layer.__name__}, "
                f"so softcap={softcap} would cap the logits twice"
            )
        warn_once(
            f"{setting}; if its own code applies that, softcap={softcap} caps the logits twice"
        )


def warn_if_unlike_sampler(view: ModelView, softcap: float | None) -> None:
    """An engine and a training call each take `vocab_size` and `softcap`, so one may lack them."""
    samplers = view.record.samplers
    if not samplers:
        return
    usual = view.record.vocab_size or view.stored_vocab_size
    sizes = {size or usual for size, _ in samplers}
    caps = {cap for _, cap in samplers}
    effect = "so the sampler and the trainer have two distributions"
    if view.vocab_size not in sizes:
        warn_once(
            f"the model's engine has vocab_size={min(sizes)}, but this call {view.vocab_size}, "
            f"{effect}; rlcore.set_vocab_size(model, size) sets it for both"
        )
    if softcap not in caps:
        warn_once(
            f"the model's engine has softcap={min(caps, key=str)}, "
            f"but this post-processor {softcap}, {effect}; pass the same to both"
        )
