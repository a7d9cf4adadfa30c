"""The main entry point: a batch through Megatron's own pipeline schedules."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._collectives import group_size
from .._override import override
from ..batching._placement import Placement
from ..batching._plan import similar_lengths
from ..batching._rows import Batch
from ..losses import Totals
from ..parallel import broadcast_tensors_from_last_stage
from ._forward import run_chunk
from ._gradients import accumulating, gradient_factor
from ._metrics import MetricLog
from ._model import ModelView, wrappers
from ._moe import AuxiliaryLosses
from ._output import ModelOutput
from ._prepare import Job, Request
from ._processors import PostProcessor
from ._settings import schedule_settings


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
    options = (micro_batch_size, max_tokens, forward_only, totals, sync_grads, model_fields, broadcast_results)
    return _Run(Job(view, Request(batch, post_processor, *options))).run()


class _Run:
    def __init__(self, job: Job) -> None:
        self.job, self.view, self.request = job, job.view, job.request
        self.results: dict[str, Tensor] = {}
        self.metrics = MetricLog()
        self.factor = gradient_factor(self.view)
        has_experts = self.request.training and self.view.config.num_moe_experts
        self.auxiliary = AuxiliaryLosses(self.view, self.factor) if has_experts else None

    def run(self) -> dict[str, Any]:
        view, request = self.view, self.request
        with contextlib.ExitStack() as stack:
            settings = schedule_settings(view)
            if request.training:
                stack.enter_context(torch.enable_grad())
                settings |= stack.enter_context(accumulating(view, request.sync_grads, self.job.holds_reduced))
            else:
                stack.enter_context(view.scoring())
            if self.auxiliary is not None:
                stack.enter_context(self.auxiliary.active())
            for chunk in view.chunks:
                for config in {
                    id(layer.config): layer.config for layer in wrappers(chunk) if hasattr(layer, "config")
                }.values():
                    stack.enter_context(override(config, **settings))
            self._run_schedule()

        if request.has_loss:
            metrics = {"loss": 0.0} | self.metrics.reduce([view.pp, view.dp], view.device)
            return metrics if self.auxiliary is None else metrics | self.auxiliary.metrics()
        if request.broadcast_results and group_size(view.pp) > 1:
            results = broadcast_tensors_from_last_stage(self.results, group=view.pp)
            return {name: value.to(self.job.rows.mask.device) for name, value in results.items() if value is not None}
        return self.results

    def _run_schedule(self) -> None:
        from megatron.core.pipeline_parallel import get_forward_backward_func
        from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

        view, count, stages = self.view, len(self.job), group_size(self.view.pp)
        get_forward_backward_func(stages, len(view.chunks) if len(view.chunks) > 1 else None)(
            forward_step_func=self._forward_step,
            data_iterator=[iter(range(count)) for _ in view.chunks],
            model=view.chunks,
            num_microbatches=count,
            seq_length=group_size(view.tp) * group_size(view.cp),  # unused: the stages exchange their shapes
            micro_batch_size=1,
            forward_only=not self.request.training,
            p2p_communicator=P2PCommunicator(view.pp, view.config) if stages > 1 else None,
            pg_collection=view.groups,
        )

    def _forward_step(self, indices: Iterator[int], chunk: Any, *_: Any) -> tuple[Tensor, Any]:
        request, placement = self.request, self.job.placement(next(indices))
        microbatch = placement.microbatch(request.declared("target_fields", ()))
        keywords = {name: placement.model_field(name) for name in request.model_fields}
        on_backward = None
        if self.auxiliary is not None:
            share = placement.scored_tokens() / self.job.totals.tokens
            padding, on_backward = self.auxiliary.begin(placement, wrappers(chunk)[-1], share)
            keywords = padding | keywords
        output = run_chunk(self.view, chunk, microbatch, request.declared("fused_head", False), keywords)
        if isinstance(output, ModelOutput):
            output = self._finish(placement, placement.gather(request.post_processor.token_outputs(output, microbatch)))
        if on_backward is not None and output.requires_grad:
            output.register_hook(on_backward)
        return output, lambda loss: (loss, torch.ones((), dtype=torch.int, device=loss.device), {})

    def _finish(self, placement: Placement, outputs: dict[str, Tensor]) -> Tensor:
        """Stores the scores or takes the loss. Returns what Megatron is to differentiate."""
        request, device = self.request, self.view.device
        # Empty sums tie every output into the graph, so all ranks run the same backward whatever the loss reads.
        total = sum((x[:0].sum() for x in outputs.values() if x.requires_grad), torch.zeros((), device=device))
        if not request.has_loss:
            placement.write(outputs, self.results)
        elif not placement.is_filler:
            for which in similar_lengths(placement.lengths, request.declared("rows_per_group", 1)):
                total = total + self._loss(placement, outputs, which)
        # Unless it counts tokens, Megatron divides by the number of microbatches.
        return total * (self.factor * (1 if self.view.config.calculate_per_token_loss else len(self.job)))

    def _loss(self, placement: Placement, outputs: dict[str, Tensor], which: np.ndarray) -> Tensor:
        rows = self.job.rows
        sequences, mask = placement.unpack(outputs, which)
        batch = {name: rows.take(name, placement.members[which], mask.shape[1], mask.device) for name in rows.fields}
        result = self.request.post_processor.loss(sequences | {"mask": mask}, batch, self.job.totals)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TypeError("a loss must return (loss, metrics), where metrics is a dict")
        loss, metrics = result
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise TypeError("the loss must be a tensor with one element; sum it and divide by totals")
        self.metrics.add({**metrics, "loss": loss})
        return loss.reshape(())
