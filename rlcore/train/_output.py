"""What a post-processor gets from the last stage."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..ops import TokenScores, TopK, VocabShard, linear_logprobs, linear_topk, token_logprobs, token_topk
from ..ops._gemm import few_rows_linear

NEEDS_FUSED_HEAD = "logits_dtype needs the fused head, which is off or which this model does not allow"


@dataclass(frozen=True)
class DeferredHead:
    """A call of a plain output layer that has not been carried out."""

    layer: Any
    hidden: Tensor  # [s, b, H], with s sharded under sequence parallelism
    weight: Tensor
    run: Callable[[], Tensor]


class ModelOutput:
    """The last stage's output for this rank's tokens. Scoring it skips the logits where the head allows."""

    def __init__(self, result: Tensor | DeferredHead, shard: VocabShard) -> None:
        self._result = result
        self.shard = shard

    @functools.cached_property
    def logits(self) -> Tensor:
        """[b, s, V/tp] in the model's dtype, padding columns included."""
        return self._result if isinstance(self._result, Tensor) else self._result.run().transpose(0, 1)

    def logprobs(self, targets: Tensor, **options: Any) -> TokenScores:
        """Takes the keywords of `linear_logprobs`, less `shard`, `bias` and `reduce_hidden_grad`."""
        return self._score(token_logprobs, linear_logprobs, targets, options)

    def topk(self, k: int, **options: Any) -> TopK:
        """Takes the keywords of `linear_topk`, less `shard`, `bias` and `reduce_hidden_grad`."""
        return self._score(token_topk, linear_topk, k, options)

    def _score(self, from_logits: Any, from_hidden: Any, wanted: Tensor | int, options: dict[str, Any]) -> Any:
        head = self._result
        if isinstance(head, Tensor):
            options.pop("cache_bytes", None)
            if options.pop("logits_dtype", None) not in (None, head.dtype):
                raise ValueError(NEEDS_FUSED_HEAD)
            return from_logits(head, wanted, shard=self.shard, **options)
        # Left over from an unfused pass, this flag would make DDP drop the gradient that autograd brings.
        if getattr(head.weight, "grad_added_to_main_grad", False):
            head.weight.grad_added_to_main_grad = False  # type: ignore[attr-defined]
        options |= {
            "bias": head.layer.bias,
            "shard": self.shard,
            "reduce_hidden_grad": not head.layer.sequence_parallel,
        }
        return from_hidden(self._hidden, head.weight, wanted, **options)

    @functools.cached_property
    def _hidden(self) -> Tensor:
        assert isinstance(self._result, DeferredHead)
        hidden = self._result.hidden
        if self._result.layer.sequence_parallel:
            from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

            hidden = gather_from_sequence_parallel_region(hidden, group=self.shard.group)
        return hidden.transpose(0, 1)

    def _logits_at(self, positions: Tensor) -> Tensor:
        """[len(positions), V/tp], from the first row of the batch."""
        head = self._result
        if isinstance(head, Tensor):
            return head[0, positions]
        return few_rows_linear(self._hidden[0, positions], head.weight, head.layer.bias)
