"""One forward pass of one model chunk."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._entry import entry_point
from .._megatron import ModelView
from .._megatron.step import run_chunk
from ..batching import Microbatch
from ._output import ModelOutput, check_softcap, warn_if_unlike_sampler
from ._processors import PostProcessor
from ._teacher import check_teacher_head
from ._traits import read_processor


@entry_point
def model_forward(
    model: Any,
    microbatch: Microbatch,
    post_processor: PostProcessor | None = None,
    *,
    vocab_size: int | None = None,
    **model_kwargs: Any,
) -> Tensor | dict[str, Tensor]:
    """`model(input_ids, position_ids, None, packed_seq_params=...)`, for a framework with its own
    forward step.

    Returns the activations on an earlier pipeline stage. On the last, returns the post-processor's
    per-token outputs, aligned with `microbatch.targets`, or without one the sharded logits. It
    gathers nothing over CP and scales nothing.
    """
    view = ModelView(model, vocab_size=vocab_size)
    if len(view.chunks) != 1:
        raise ValueError(
            f"model_forward runs one chunk, not {len(view.chunks)}; "
            "pass the one that the schedule gave"
        )
    view.check_not_decoding()
    view.check_resident(training=False)
    traits = None if post_processor is None else read_processor(post_processor)
    if traits is not None and traits.needs_value_head is False:
        check_softcap(view, traits.softcap)
        warn_if_unlike_sampler(view, traits.softcap)
    if traits is not None and traits.teacher is not None and view.is_last_stage:
        check_teacher_head(view, traits.teacher)
    fused_head = traits is not None and traits.fused_head
    output = run_microbatch(view, view.chunks[0], microbatch, fused_head, model_kwargs)
    if isinstance(output, Tensor):
        return output
    return (
        output.logits
        if post_processor is None
        else post_processor.token_outputs(output, microbatch)
    )


def run_microbatch(
    view: ModelView,
    chunk: Any,
    microbatch: Microbatch,
    fused_head: bool,
    model_kwargs: dict[str, Any],
) -> Tensor | ModelOutput:
    ids, positions = microbatch.input_ids, model_kwargs.get("position_ids")
    if positions is None:
        positions = microbatch.position_ids
    if positions is None:
        positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    arguments = {"input_ids": ids}
    if microbatch.packed_seq_params is not None:
        arguments["packed_seq_params"] = microbatch.packed_seq_params
    output = run_chunk(
        view, chunk, arguments | model_kwargs | {"position_ids": positions}, fused_head=fused_head
    )
    return output if isinstance(output, Tensor) else ModelOutput(output.head, output.shard)
