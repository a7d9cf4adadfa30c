"""What a post-processor gets from the last stage."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from .._megatron import DeferredHead, keep_autograd_weight_gradient
from ..ops import TokenScores, TopK, VocabShard, linear_logprobs, linear_topk, token_logprobs, token_topk

NEEDS_FUSED_HEAD = "logits_dtype needs the fused head, which is off or which this model does not allow"


class ModelOutput:
    """The last stage's output for this rank's tokens. Scoring it skips the logits where the head allows."""

    def __init__(self, result: Tensor | DeferredHead, shard: VocabShard) -> None:
        self._result = result
        self.shard = shard

    @functools.cached_property
    def logits(self) -> Tensor:
        """[b, s, V/tp] in the model's dtype, padding columns included."""
        return self._result if isinstance(self._result, Tensor) else self._result.logits()

    def logprobs(self, targets: Tensor, **options: Any) -> TokenScores:
        """Takes the keywords of `linear_logprobs`, less `shard`, `bias` and `reduce_hidden_grad`."""
        return self._score(token_logprobs, linear_logprobs, targets, options)

    def topk(self, k: int, **options: Any) -> TopK:
        """Takes the keywords of `linear_topk`, less `shard`, `bias` and `reduce_hidden_grad`."""
        return self._score(token_topk, linear_topk, k, options)

    def _score(self, from_logits: Any, from_hidden: Any, argument: Any, options: dict[str, Any]) -> Any:
        head = self._result
        if isinstance(head, Tensor):
            options.pop("cache_bytes", None)
            if options.pop("logits_dtype", None) not in (None, head.dtype):
                raise ValueError(NEEDS_FUSED_HEAD)
            return from_logits(head, argument, shard=self.shard, **options)
        keep_autograd_weight_gradient(head.weight)
        options |= {
            "bias": head.layer.bias,
            "shard": self.shard,
            # Under sequence parallelism, the gather of the hidden states sums their gradient.
            "reduce_hidden_grad": not head.layer.sequence_parallel,
        }
        return from_hidden(head.hidden, head.weight, argument, **options)
