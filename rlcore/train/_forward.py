"""One forward pass of one model chunk."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..batching import Microbatch
from ..ops import VocabShard
from ._fusion import can_defer, run_deferred
from ._model import ModelView, wrappers
from ._output import ModelOutput
from ._processors import PostProcessor


def model_forward(
    model: Any,
    microbatch: Microbatch,
    post_processor: PostProcessor | None = None,
    *,
    vocab_size: int | None = None,
    **model_kwargs: Any,
) -> Tensor | dict[str, Tensor]:
    """`model(input_ids, position_ids, None, packed_seq_params=...)`, for a framework with its own forward step.

    Returns the activations on an earlier pipeline stage. On the last, returns the post-processor's per-token outputs,
    aligned with `microbatch.targets`, or without one the sharded logits. It gathers nothing over CP and scales nothing.
    """
    view = ModelView(model, vocab_size=vocab_size)
    if len(view.chunks) != 1:
        raise ValueError(f"model_forward runs one chunk, not {len(view.chunks)}; pass the one that the schedule gave")
    view.check_resident(training=False)
    output = run_chunk(view, view.chunks[0], microbatch, getattr(post_processor, "fused_head", False), model_kwargs)
    if isinstance(output, Tensor):
        return output
    return output.logits if post_processor is None else post_processor.token_outputs(output, microbatch)


def run_chunk(
    view: ModelView, chunk: Any, microbatch: Microbatch, fused_head: bool, model_kwargs: dict[str, Any]
) -> Tensor | ModelOutput:
    layers = wrappers(chunk)
    core, ids = layers[-1], microbatch.input_ids
    arguments = {"input_ids": ids, "position_ids": microbatch.position_ids, "attention_mask": None}
    if microbatch.position_ids is None:
        arguments["position_ids"] = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    if microbatch.packed_seq_params is not None:
        arguments["packed_seq_params"] = microbatch.packed_seq_params
    if any(hasattr(layer, "float16_convertor") for layer in layers):
        arguments["fp32_output"] = False  # type: ignore[assignment]
    arguments |= model_kwargs
    if not core.post_process:
        return chunk(**arguments)
    gathered = model_kwargs.get("runtime_gather_output")
    if gathered is None:
        gathered = not getattr(core, "parallel_output", True)
    shard = VocabShard(None if gathered else view.tp, view.vocab_size)
    if fused_head and not gathered and can_defer(chunk):
        return ModelOutput(run_deferred(core, lambda: chunk(**arguments)), shard)
    return ModelOutput(chunk(**arguments), shard)
