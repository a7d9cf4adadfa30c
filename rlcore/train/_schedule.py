"""The main entry point: a batch through Megatron's own pipeline schedules."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.profiler import record_function

from .._distributed import group_size
from .._entry import entry_point
from .._megatron import view_or_raise
from .._megatron.step import (
    accumulating,
    run_schedule,
    scoring,
    snapshot_gradients,
    take_over_attention,
)
from ..batching import Batch
from ..losses import Totals
from ..parallel import broadcast_tensors_from_last_stage
from ._agreement import RefusedCallError, Step, agree_on_step
from ._forward_step import ForwardStep
from ._processors import PostProcessor
from ._report import log_missed_sharing, make_report
from ._validation import DEFAULT_ROUTES, Arguments, Call


@entry_point
def megatron_forward_backward(
    model: Any,
    batch: Batch | Sequence[Batch],
    post_processor: PostProcessor,
    *,
    micro_batch_size: int | None = None,
    max_tokens: int | None = None,
    share_prefixes: bool | None = None,
    forward_only: bool | None = None,
    totals: Totals | None = None,
    sync_grads: bool = True,
    model_fields: Sequence[str] = (),
    routes: str | None = DEFAULT_ROUTES,
    record_routes: bool = False,
    broadcast_results: bool = True,
    vocab_size: int | None = None,
    pg_collection: Any = None,
    report: bool = False,
) -> dict[str, Any]:
    """`get_forward_backward_func()(...)`, with a result that does not depend on the parallel
    layout.

    `batch` holds this data-parallel rank's rows: `input_ids` [B, S], and optionally `input_lengths`
    [B] or a tokenizer's `attention_mask`, `token_mask` [B, S], `sample_mask` [B] and any other
    per-row field. `micro_batch_size` cuts it into padded microbatches (one row each by default) and
    `max_tokens` into packed ones. A list of batches is taken as ready-cut.

    Packs compute a prefix that rows have in common once, wherever that is exact and pays. If its
    rows fill several microbatches, the prefix is carried from one to the next, and a row longer
    than `max_tokens` runs as a chain of pieces. `share_prefixes=True` always uses rlcore's
    attention, and raises where sharing cannot be exact. False never shares. `report=True` adds
    "report" to the result, a `StepReport` of what this replica computed.

    `routes` names a field [B, S, layers, k] of the experts that each token must go to, where -1
    routes as usual. By default, "routed_experts" is replayed if the batch has it. `record_routes`
    adds that field to a scoring result.

    Scoring returns tensors [B, S, ...] in which entry t is about token t, or a sequence
    classifier's [B]; with `broadcast_results=False`, only on the last stage.
    A loss returns "loss" and its metrics as floats, and adds the gradient of that loss to
    `main_grad`. To accumulate over calls, pass them the same `totals`, and `sync_grads=False` to
    all but the last.

    Every rank of the model must call it. Bad input on any raises on all, before the schedule
    starts; a ValueError is then a `RefusedCallError`.
    """
    view = view_or_raise(model, pg_collection, vocab_size)
    arguments = Arguments(
        batch=batch,
        post_processor=post_processor,
        micro_batch_size=micro_batch_size,
        max_tokens=max_tokens,
        share_prefixes=share_prefixes,
        forward_only=forward_only,
        totals=totals,
        sync_grads=sync_grads,
        model_fields=model_fields,
        broadcast_results=broadcast_results,
        routes=routes,
        record_routes=record_routes,
        report=report,
    )

    # 1. All ranks check their input, and agree on the totals and on the number of microbatches.
    with record_function("rlcore.plan"):
        try:
            step = agree_on_step(view, arguments)
        except ValueError as error:
            raise RefusedCallError(*error.args) from error.__cause__
    call = step.call

    # 2. Megatron's schedule takes each microbatch through the stages. The last one scores it, or
    #    takes its loss. Only the loss knows whether it reads a doubtful field, so the gradients may
    #    have to be taken back.
    restore_gradients = snapshot_gradients(view) if call.training and step.any_non_finite else None
    forward = ForwardStep(step)
    with record_function("rlcore.schedule"):
        _run(step, forward)

    # 3. The metrics go to all ranks, or the scores to all stages.
    with record_function("rlcore.results"):
        try:
            metrics = {"loss": 0.0} | forward.outcome.agree()
        except ValueError:
            if restore_gradients is not None:
                restore_gradients()
            raise
        results = _results(call, forward, metrics)
        log_missed_sharing(step, forward.sizes)
        if report:
            results["report"] = make_report(step, forward.sizes)
    return results


def _run(step: Step, forward: ForwardStep) -> None:
    call, view = step.call, step.call.view
    with contextlib.ExitStack() as stack:
        settings = {}
        if call.training:
            stack.enter_context(torch.enable_grad())
            settings = stack.enter_context(
                accumulating(view, call.arguments.sync_grads, call.holds_reduced_gradients)
            )
        else:
            stack.enter_context(scoring(view))
        if call.savings.runs:
            stack.enter_context(take_over_attention(view))
        if forward.auxiliary is not None:
            stack.enter_context(forward.auxiliary.active())
        if forward.routing is not None:
            stack.enter_context(forward.routing.active())
        run_schedule(
            view, forward, len(step.microbatches), training=call.training, settings=settings
        )
    forward.check_gradients_claimed()


def _results(call: Call, forward: ForwardStep, metrics: dict[str, float]) -> dict[str, Any]:
    view, broadcast = call.view, call.arguments.broadcast_results
    results: dict[str, Any] = forward.results
    if call.traits.loss is not None:
        results = metrics if forward.auxiliary is None else metrics | forward.auxiliary.metrics()
    elif broadcast and group_size(view.pp) > 1:
        scores = broadcast_tensors_from_last_stage(forward.results, group=view.pp)
        results = {
            name: value.to(call.rows.mask.device)
            for name, value in scores.items()
            if value is not None
        }
    if call.arguments.record_routes and forward.routing is not None:
        recorded = forward.routing.recorded()
        if broadcast or view.is_last_stage or call.traits.loss is not None:
            results["routed_experts"] = recorded
    return results
