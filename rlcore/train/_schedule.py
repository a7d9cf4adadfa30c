"""The main entry point: a batch through Megatron's own pipeline schedules."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._distributed import group_size
from .._megatron import ModelView, accumulating, run_schedule, scoring, unwrap
from ..batching import Batch, MicrobatchLayout, similar_lengths
from ..losses import Totals
from ..parallel import broadcast_tensors_from_last_stage
from ._forward import run_microbatch
from ._metrics import MetricLog
from ._moe import AuxiliaryLosses
from ._output import ModelOutput
from ._processors import PostProcessor
from ._validation import Arguments, Step, agree_on_step


def megatron_forward_backward(
    model: Any,
    batch: Batch | Sequence[Batch],
    post_processor: PostProcessor,
    *,
    micro_batch_size: int | None = None,
    max_tokens: int | None = None,
    forward_only: bool | None = None,
    totals: Totals | None = None,
    sync_grads: bool = True,
    model_fields: Sequence[str] = (),
    broadcast_results: bool = True,
    vocab_size: int | None = None,
    pg_collection: Any = None,
) -> dict[str, Any]:
    """`get_forward_backward_func()(...)`, with a result that does not depend on the parallel layout.

    `batch` holds this data-parallel rank's rows: `input_ids` [B, S], right-padded, and optionally `input_lengths` [B],
    `token_mask` [B, S], `sample_mask` [B] and any other per-row field. `micro_batch_size` cuts it into padded
    microbatches (one row each by default) and `max_tokens` into packed ones. A list of batches is taken as ready-cut.

    Scoring returns tensors [B, S, ...] in which entry t is about token t; with `broadcast_results=False`, only on the
    last stage. A loss returns "loss" and its metrics as floats, and adds the gradient of that loss to `main_grad`.
    To accumulate over calls, pass them the same `totals`, and `sync_grads=False` to all but the last.

    Every rank of the model must call it. Bad input on any raises on all, before the schedule starts.
    """
    view = ModelView(model, pg_collection, vocab_size)
    arguments = Arguments(
        batch=batch,
        post_processor=post_processor,
        micro_batch_size=micro_batch_size,
        max_tokens=max_tokens,
        forward_only=forward_only,
        totals=totals,
        sync_grads=sync_grads,
        model_fields=model_fields,
        broadcast_results=broadcast_results,
    )

    # 1. All ranks check their input, and agree on the totals and on the number of microbatches.
    step = agree_on_step(view, arguments)

    # 2. Megatron's schedule takes each microbatch through the stages. The last one scores it, or takes its loss.
    forward = _ForwardStep(step)
    with contextlib.ExitStack() as stack:
        settings = {}
        if step.training:
            stack.enter_context(torch.enable_grad())
            settings = stack.enter_context(accumulating(view, sync_grads, step.holds_reduced_gradients))
        else:
            stack.enter_context(scoring(view))
        if forward.auxiliary is not None:
            stack.enter_context(forward.auxiliary.active())
        run_schedule(view, forward, step.count, training=step.training, settings=settings)

    # 3. The metrics go to all ranks, or the scores to all stages.
    if step.traits.loss is not None:
        metrics = {"loss": 0.0} | forward.metrics.reduce([view.pp, view.dp], view.device)
        return metrics if forward.auxiliary is None else metrics | forward.auxiliary.metrics()
    if broadcast_results and group_size(view.pp) > 1:
        results = broadcast_tensors_from_last_stage(forward.results, group=view.pp)
        return {name: value.to(step.rows.mask.device) for name, value in results.items() if value is not None}
    return forward.results


class _ForwardStep:
    """Runs one microbatch on one chunk, and keeps the last stage's results and metrics."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self.results: dict[str, Tensor] = {}
        self.metrics = MetricLog()
        trains_experts = step.training and step.view.config.num_moe_experts
        self.auxiliary = AuxiliaryLosses(step.view) if trains_experts else None

    def __call__(self, index: int, chunk: Any) -> Tensor:
        """Returns the activations, or on the last stage the loss."""
        step, auxiliary = self._step, self.auxiliary
        layout = step.layout(index)
        microbatch = layout.microbatch(step.traits.target_fields)
        model_kwargs = {name: layout.model_field(name) for name in step.arguments.model_fields}
        if auxiliary is not None:
            weight = auxiliary.weigh(layout, unwrap(chunk), layout.scored_tokens() / step.totals.tokens)
            auxiliary.switch_to(weight)
            if weight.padding_mask is not None:
                model_kwargs.setdefault("padding_mask", weight.padding_mask)

        output = run_microbatch(step.view, chunk, microbatch, step.traits.fused_head, model_kwargs)
        if isinstance(output, ModelOutput):
            outputs = step.arguments.post_processor.token_outputs(output, microbatch)
            output = self._finish(layout, layout.gather(outputs))
        if auxiliary is not None and output.requires_grad:
            output.register_hook(lambda _: auxiliary.switch_to(weight))
        return output

    def _finish(self, layout: MicrobatchLayout, outputs: dict[str, Tensor]) -> Tensor:
        """Stores the scores or takes the loss. Returns what Megatron is to differentiate."""
        step = self._step
        total = torch.zeros((), device=step.view.device)
        # Empty sums tie every output into the graph, so all ranks run the same backward whatever the loss reads.
        for output in outputs.values():
            if output.requires_grad:
                total = total + output[:0].sum()
        if step.traits.loss is None:
            layout.write(outputs, self.results)
        elif not layout.is_filler:
            for which in similar_lengths(layout.lengths, step.traits.rows_per_group):
                total = total + self._loss(layout, outputs, which)
        return total

    def _loss(self, layout: MicrobatchLayout, outputs: dict[str, Tensor], which: np.ndarray) -> Tensor:
        step, rows = self._step, self._step.rows
        assert step.traits.loss is not None
        sequences, mask = layout.unpack(outputs, which)
        members, width = layout.members[which], mask.shape[1]
        batch = {name: rows.take(name, members, width, mask.device) for name in rows.fields}
        match step.traits.loss(sequences | {"mask": mask}, batch, step.totals):
            case tuple([loss, Mapping() as metrics]):
                pass
            case _:
                raise TypeError("a loss must return (loss, metrics), where metrics is a dict")
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise TypeError("the loss must be a tensor with one element; sum it and divide by totals")
        self.metrics.add({**metrics, "loss": loss})
        return loss.reshape(())
