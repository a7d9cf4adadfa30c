"""What the schedule does with each microbatch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._megatron import unwrap
from .._megatron.step import rotate_at_positions, runs_params
from ..batching import Microbatch, MicrobatchLayout, similar_lengths
from ..losses import MissingScoresError
from ._agreement import Step
from ._forward import run_microbatch
from ._moe import AuxiliaryLosses
from ._outcome import Outcome
from ._output import ModelOutput
from ._router_replay import Routing


class ForwardStep:
    """Runs one microbatch on one chunk, and keeps the last stage's results and outcome."""

    def __init__(self, step: Step) -> None:
        self._step, self._call = step, step.call
        call = step.call
        self.results: dict[str, Tensor] = {}
        self.outcome = Outcome(call.view, call.non_finite)
        trains_experts = call.training and call.view.config.num_moe_experts
        self.auxiliary = AuxiliaryLosses(call.view) if trains_experts else None
        record = call.arguments.record_routes
        self.routing = (
            Routing(call.view, call.rows, record=record)
            if record or call.rows.routes is not None
            else None
        )

    def __call__(self, index: int, chunk: Any) -> Tensor:
        """Returns the activations, or on the last stage the loss."""
        step, call, auxiliary, routing = self._step, self._call, self.auxiliary, self.routing
        layout = step.layout(index, chunk)
        microbatch = layout.microbatch(call.traits.target_fields)
        model_kwargs = {name: layout.model_field(name) for name in call.arguments.model_fields}
        if auxiliary is not None:
            total = step.totals.sequences if call.traits.per_sequence else step.totals.tokens
            weight = auxiliary.weigh(layout, unwrap(chunk), layout.scored_count / total)
            auxiliary.switch_to(weight)
            if weight.padding_mask is not None:
                model_kwargs.setdefault("padding_mask", weight.padding_mask)
        if routing is not None:
            routes = routing.given(layout)
            routing.switch_to(routes)

        with contextlib.ExitStack() as stack:
            if call.savings.runs:
                assert microbatch.position_ids is not None
                plain = microbatch.packed_seq_params
                model_kwargs["packed_seq_params"] = runs_params(
                    layout.runs(), layout.longest, plain
                )
                stack.enter_context(rotate_at_positions(unwrap(chunk), microbatch.position_ids[0]))
            output = run_microbatch(
                call.view, chunk, microbatch, call.traits.fused_head, model_kwargs
            )
        if routing is not None:
            routing.note_choices(layout)
        if isinstance(output, ModelOutput):
            output = self._finish(layout, microbatch, output)
        if auxiliary is not None and output.requires_grad:
            output.register_hook(lambda _: auxiliary.switch_to(weight))
        if routing is not None and output.requires_grad:
            output.register_hook(lambda _: routing.switch_to(routes))
        return output

    @contextlib.contextmanager
    def _keeping_refusals(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            self.outcome.refusal = self.outcome.refusal or error

    def _finish(
        self, layout: MicrobatchLayout, microbatch: Microbatch, output: ModelOutput
    ) -> Tensor:
        """Stores the scores or takes the loss. Returns what Megatron is to differentiate."""
        call = self._call
        own_outputs = call.arguments.post_processor.token_outputs(output, microbatch)
        outputs = None
        with self._keeping_refusals():
            _check_outputs(own_outputs, microbatch)
            outputs = layout.gather(own_outputs)
        if outputs is None:  # the earlier stages still wait for a gradient
            return output.logits[:0].sum().float()

        total = torch.zeros((), device=call.view.device)
        # Empty sums tie every output into the graph, so all ranks run the same backward whatever
        # the loss reads.
        for name, value in outputs.items():
            if value.requires_grad:
                total = total + value[:0].sum()
            if call.traits.reads_any_field:
                self.outcome.watch(name, value)
        if call.traits.loss is None:
            layout.write(outputs, self.results)
        elif not layout.is_filler:
            for which in similar_lengths(
                call.rows.lengths[layout.members], call.traits.rows_per_group
            ):
                total = total + self._loss(layout, outputs, which)
        return total

    def _loss(
        self, layout: MicrobatchLayout, outputs: dict[str, Tensor], which: np.ndarray
    ) -> Tensor | float:
        call, rows = self._call, self._call.rows
        assert call.traits.loss is not None
        sequences, mask = layout.unpack(outputs, which)
        members, width = layout.members[which], mask.shape[1]
        batch = {name: rows.take(name, members, width, mask.device) for name in rows.fields}
        try:
            result = call.traits.loss(sequences | {"mask": mask}, batch, self._step.totals)
        except MissingScoresError as error:
            self.outcome.refusal = self.outcome.refusal or ValueError(str(error))
            return 0.0
        with self._keeping_refusals():
            loss, metrics = _check_result(result)
            self.outcome.metrics.add({**metrics, "loss": loss})
            return loss
        return 0.0


def _check_outputs(outputs: Any, microbatch: Microbatch) -> None:
    if not isinstance(outputs, Mapping):
        raise TypeError(
            f"token_outputs must return a dict of tensors, not {type(outputs).__name__}"
        )
    for name, value in outputs.items():
        if not isinstance(value, Tensor) or value.shape[:2] != microbatch.targets.shape:
            shape = [*microbatch.targets.shape, "..."]
            raise ValueError(f"the post-processor's output {name!r} must be a tensor {shape}")


def _check_result(result: Any) -> tuple[Tensor, Mapping[str, Any]]:
    match result:
        case tuple([loss, Mapping() as metrics]):
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise TypeError(
                    "the loss must be a tensor with one element; sum it and divide by totals"
                )
            return loss.reshape(()), metrics
    raise TypeError("a loss must return (loss, metrics), where metrics is a dict")
