"""What the schedule does with each microbatch."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.profiler import record_function

from .._megatron import unwrap
from .._megatron.step import rotate_at_positions, runs_params, without_backward
from ..batching import Microbatch, MicrobatchLayout, similar_lengths
from ..losses import MissingScoresError
from ._agreement import Step
from ._carried import CarriedTensors, Joiner
from ._forward import run_microbatch
from ._moe import AuxiliaryLosses
from ._outcome import Outcome
from ._output import ModelOutput
from ._report import MicrobatchSize
from ._router_replay import Routing
from ._validation import fields_for_loss, lacking_hidden_states


class ForwardStep:
    """Runs one microbatch on one chunk, and keeps the last stage's results and outcome."""

    def __init__(self, step: Step) -> None:
        self._step, self._call = step, step.call
        call = step.call
        self.results: dict[str, Tensor] = {}
        self.outcome = Outcome(call.view, call.non_finite)
        self.sizes: list[MicrobatchSize] = []
        self._carried: dict[Any, CarriedTensors] = defaultdict(CarriedTensors)  # by chunk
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
        layout = self._step.layout(index, chunk)
        if chunk is self._call.view.chunks[0]:
            self.sizes.append(MicrobatchSize(layout.size, layout.token_count))
        if index not in self._step.without_graph:
            with record_function("rlcore.forward"):
                return self._forward(layout, chunk)
        with record_function("rlcore.first_pass"), torch.no_grad():
            output = self._forward(layout, chunk)
        return without_backward(unwrap(chunk), output)

    def check_gradients_claimed(self) -> None:
        """Call it after the schedule."""
        for carried in self._carried.values():
            for name in carried.unclaimed():
                self.outcome.refuse(
                    ValueError(
                        f"{name!r} needs a gradient in some microbatches but not in others, so a "
                        "carried prefix has lost its own; pass share_prefixes=False"
                    )
                )

    def _forward(self, layout: MicrobatchLayout, chunk: Any) -> Tensor:
        step, call, auxiliary, routing = self._step, self._call, self.auxiliary, self.routing
        is_last = unwrap(chunk).post_process  # no other chunk reads the target fields
        microbatch = layout.microbatch(call.traits.target_fields if is_last else ())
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

        joiner = None if layout.carry is None else self._carried[chunk].joiner(layout.carry)
        output = self._run_model(layout, chunk, microbatch, model_kwargs, joiner)
        if routing is not None:
            routing.note_choices(layout, joiner)
        if isinstance(output, ModelOutput):
            with record_function("rlcore.post_processor"):
                output = self._finish(layout, microbatch, output, joiner)
        if joiner is not None:
            with self._keeping_refusals():
                joiner.end_forward()
        if auxiliary is not None and output.requires_grad:
            output.register_hook(lambda _: auxiliary.switch_to(weight))
        if routing is not None and output.requires_grad:
            output.register_hook(lambda _: routing.switch_to(routes))
        return output

    def _run_model(
        self,
        layout: MicrobatchLayout,
        chunk: Any,
        microbatch: Microbatch,
        model_kwargs: dict[str, Any],
        joiner: Joiner | None,
    ) -> Tensor | ModelOutput:
        call, core = self._call, unwrap(chunk)
        with contextlib.ExitStack() as stack:
            if call.savings.runs and (layout.is_tree or not call.savings.attention_is_optional):
                assert microbatch.position_ids is not None
                model_kwargs["packed_seq_params"] = runs_params(
                    layout.runs(),
                    layout.longest,
                    microbatch.packed_seq_params,
                    joiner,
                    layout.exits,
                )
                stack.enter_context(rotate_at_positions(core, microbatch.position_ids[0]))
            if joiner is not None:  # a model that turns out to need its logits runs a second time
                stack.enter_context(core.register_forward_pre_hook(lambda *_: joiner.restart()))
            return run_microbatch(
                call.view, chunk, microbatch, call.traits.fused_head, model_kwargs
            )

    @contextlib.contextmanager
    def _keeping_refusals(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            self.outcome.refuse(error)

    def _finish(
        self,
        layout: MicrobatchLayout,
        microbatch: Microbatch,
        output: ModelOutput,
        joiner: Joiner | None,
    ) -> Tensor:
        """Stores the scores or takes the loss. Returns what Megatron is to differentiate."""
        call = self._call
        outputs = None
        # That a model works on its logits may show only when it first runs.
        if call.traits.needs_hidden_states and output.hidden_states is None:
            self.outcome.refuse(lacking_hidden_states(call.traits))
        else:
            own_outputs = call.arguments.post_processor.token_outputs(output, microbatch)
            with self._keeping_refusals():
                _check_outputs(own_outputs, microbatch)
                gathered = layout.gather(own_outputs)
                outputs = gathered if joiner is None else joiner.join_all(gathered)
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
        elif len(layout.members):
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
        # rlcore's own losses read only scored tokens, so they can be spared a long prompt.
        columns = layout.columns(which, from_first_scored=not call.traits.reads_any_field)
        sequences, mask = layout.unpack(outputs, which, columns)
        members = layout.members[which]
        names = fields_for_loss(rows, call.traits)
        batch = {name: rows.take(name, members, columns, mask.device) for name in names}
        try:
            result = call.traits.loss(sequences | {"mask": mask}, batch, self._step.totals)
        except MissingScoresError as error:
            self.outcome.refuse(ValueError(str(error)))
            return 0.0
        with self._keeping_refusals():
            loss, metrics = _check_result(result)
            if call.arguments.report and "report" in metrics:
                raise ValueError("report=True would replace the loss's metric 'report'; rename it")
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
