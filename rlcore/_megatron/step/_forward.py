"""One forward pass of one model chunk."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops import VocabShard
from .._view import ModelView, wrappers
from ._ddp import whole_parameters
from ._frozen import recompute_after_frozen_layers
from ._head import DeferredHead, can_defer_head, run_up_to_head
from ._leftovers import drop_inference_tensors


class LastStageOutput(NamedTuple):
    head: Tensor | DeferredHead  # the logits [b, s, V/tp], or what they would be made of
    shard: VocabShard


def run_chunk(
    view: ModelView, chunk: Any, arguments: dict[str, Any], *, fused_head: bool
) -> Tensor | LastStageOutput:
    """Calls the chunk with keyword `arguments`. An earlier pipeline stage gives its activations."""
    layers = wrappers(chunk)
    core = layers[-1]
    drop_inference_tensors(core)
    defaults: dict[str, Any] = {"attention_mask": None}
    if any(hasattr(layer, "float16_convertor") for layer in layers):
        defaults["fp32_output"] = False  # Float16Module would make a float32 copy of the logits
    arguments = defaults | arguments
    with recompute_after_frozen_layers(core):
        if not core.post_process:
            return chunk(**arguments)

        gathered = arguments.get("runtime_gather_output")
        if gathered is None:
            gathered = not getattr(core, "parallel_output", True)
        shard = VocabShard(None if gathered else view.tp, view.vocab_size)
        if fused_head and not gathered and can_defer_head(chunk):
            return LastStageOutput(run_up_to_head(chunk, arguments), shard)
        return LastStageOutput(chunk(**arguments), shard)


@contextlib.contextmanager
def scoring(view: ModelView, *, gather: bool = True) -> Iterator[None]:
    """No dropout, no autograd and the newest weights. Each module gets its own mode back."""
    training = [module for module in view.modules() if module.training]
    try:
        for module in training:
            vars(module)["training"] = False
        with torch.no_grad(), whole_parameters(view.chunks, gather=gather):
            yield
    finally:
        for module in training:
            vars(module)["training"] = True
