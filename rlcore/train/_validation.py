"""What each rank checks of its own arguments, before it meets the others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._checks import check_int, check_type, warn_once
from .._megatron import ModelView
from .._megatron.step import (
    can_defer_head,
    check_model_fields,
    check_reducible,
    check_settings,
    check_steerable,
    holds_reduced_gradients,
    moe_layer_numbers,
    why_not_steerable,
)
from ..batching import (
    Batch,
    RouteField,
    Rows,
    check_fields,
    check_ids,
    check_kept_sets,
    check_no_media_tokens,
    check_no_pixels,
    check_positions,
    find_non_finite,
    read_batch,
    warn_of_foreign_masks,
)
from ..losses import Totals
from ._output import NEEDS_FUSED_HEAD, NEEDS_HIDDEN_STATES, check_softcap, warn_if_unlike_sampler
from ._processors import LossPostProcessor, TopkLogitsPostProcessor
from ._sharing import Savings, allowed_savings
from ._teacher import TEACHER_FIELD, check_teacher_head, check_teacher_states
from ._traits import ProcessorTraits, read_processor

DEFAULT_ROUTES = "routed_experts"


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """Those of `megatron_forward_backward`, not yet checked."""

    batch: Batch | Sequence[Batch]
    post_processor: Any
    micro_batch_size: int | None
    max_tokens: int | None
    share_prefixes: bool | None
    forward_only: bool | None
    totals: Totals | None
    sync_grads: bool
    model_fields: Sequence[str]
    broadcast_results: bool
    routes: str | None = DEFAULT_ROUTES
    record_routes: bool = False
    report: bool = False


@dataclass(frozen=True)
class Call:
    """What one rank has made of its arguments."""

    view: ModelView
    arguments: Arguments
    traits: ProcessorTraits
    training: bool
    holds_reduced_gradients: bool
    rows: Rows
    non_finite: str | None  # names a NaN or an infinity that the loss may or may not read
    savings: Savings


def check_call(view: ModelView, arguments: Arguments) -> Call:
    traits = read_processor(arguments.post_processor)
    has_loss = traits.loss is not None
    training = has_loss if arguments.forward_only is None else not arguments.forward_only
    if training and not has_loss:
        raise ValueError(f"forward_only=False needs a loss, and {traits.name} has none")
    _check_head(view, arguments.post_processor, traits)
    check_int("micro_batch_size", arguments.micro_batch_size, optional=True)
    check_int("max_tokens", arguments.max_tokens, optional=True)
    check_int("rows_per_group", traits.rows_per_group)
    check_type("totals", arguments.totals, Totals, optional=True)
    check_type("report", arguments.report, bool)
    if isinstance(arguments.model_fields, str):
        raise TypeError(
            f"model_fields must be a list of names, such as [{arguments.model_fields!r}]"
        )

    view.check_not_decoding()
    view.check_resident(training=training)
    if training and torch.is_inference_mode_enabled():
        raise RuntimeError(
            "a model cannot train under torch.inference_mode(); pass forward_only=True"
        )
    if training and view.weights.adapters_off:
        raise RuntimeError("a model cannot train inside without_lora; only score or generate there")
    check_settings(view, packed=arguments.max_tokens is not None, training=training)
    holds_reduced = training and holds_reduced_gradients(view)
    if training:
        check_reducible(view, arguments.sync_grads, holds_reduced)

    _check_recording(view, arguments.record_routes, training)
    rows = _read_rows(view, arguments, traits)
    _check_replay(view, rows, arguments)
    if traits.support is not None:
        check_kept_sets(rows, traits.support, view.vocab_size)
    if view.is_last_stage:
        _check_teacher(view, rows, arguments.post_processor, traits)
    _check_declared_fields(rows, traits)
    _check_model_fields(view, rows, arguments.model_fields, traits)
    non_finite = _check_finite(rows, traits) if has_loss else None
    check_ids(rows, view.vocab_size, traits.candidates, traits.candidate_vocab_size)
    savings = allowed_savings(
        view,
        rows,
        traits,
        arguments.model_fields,
        share_prefixes=arguments.share_prefixes,
        max_tokens=arguments.max_tokens,
        training=training,
    )
    return Call(view, arguments, traits, training, holds_reduced, rows, non_finite, savings)


def _read_rows(view: ModelView, arguments: Arguments, traits: ProcessorTraits) -> Rows:
    source = view.record.source
    if source and source.family.text_config:
        check_no_pixels(arguments.batch)
    routes = _route_field(view, arguments)
    rows = read_batch(arguments.batch, traits.support, routes, per_sequence=traits.per_sequence)
    if source and source.media_tokens:
        check_no_media_tokens(rows, source.media_tokens)
    return rows


def _check_head(view: ModelView, processor: Any, traits: ProcessorTraits) -> None:
    if isinstance(processor, TopkLogitsPostProcessor) and processor.k > view.vocab_size:
        raise ValueError(f"k = {processor.k} is more than the vocabulary of {view.vocab_size}")
    if traits.needs_value_head is False:
        warn_if_unlike_sampler(view, traits.softcap)
    if not view.is_last_stage:
        return
    if traits.needs_value_head not in (None, view.has_value_head):
        kind = "with" if view.has_value_head else "without"
        raise ValueError(f"{traits.name} does not fit a model {kind} a value head")
    if traits.needs_value_head is False:
        check_softcap(view, traits.softcap)
    wider = traits.logits_dtype not in (None, view.config.params_dtype)
    if wider and not (traits.fused_head and can_defer_head(view.chunks[-1])):
        raise ValueError(NEEDS_FUSED_HEAD)
    if traits.needs_hidden_states and not (traits.fused_head and can_defer_head(view.chunks[-1])):
        raise lacking_hidden_states(traits)


def lacking_hidden_states(traits: ProcessorTraits) -> ValueError:
    name = traits.name if traits.teacher is None else "teacher_weight"
    return ValueError(f"{name} {NEEDS_HIDDEN_STATES}")


def _check_teacher(view: ModelView, rows: Rows, processor: Any, traits: ProcessorTraits) -> None:
    """Only the last stage knows whether there is one."""
    declared = {*traits.required_fields, *traits.optional_fields, *traits.target_fields}
    is_unused = TEACHER_FIELD in rows.fields.keys() - declared
    remedy = "pass teacher_weight=rlcore.head_weight(teacher) to LossPostProcessor"
    if traits.teacher is not None:
        if not (traits.wants_teacher or traits.reads_any_field):
            raise ValueError(
                "this built-in loss does not read scores.teacher_kl, so teacher_weight would have "
                "no effect; use FullDistillationLoss, or add the KL in a loss of your own"
            )
        check_teacher_head(view, traits.teacher)
        check_teacher_states(rows, traits.teacher)
    elif traits.wants_teacher:
        raise ValueError(f"{traits.loss_name} needs scores.teacher_kl; {remedy}")
    elif is_unused and traits.reads_any_field and isinstance(processor, LossPostProcessor):
        warn_once(
            f"the batch has {TEACHER_FIELD!r}, but scores.teacher_kl will be None; {remedy}, "
            "or name the field in the loss's required_fields if the loss reads it"
        )


def _check_recording(view: ModelView, record_routes: bool, training: bool) -> None:
    check_type("record_routes", record_routes, bool)
    if record_routes:
        if training:
            raise ValueError(
                "record_routes=True is for scoring; record there, "
                "and put the result in this call's batch"
            )
        check_steerable(view)


def _route_field(view: ModelView, arguments: Arguments) -> RouteField | None:
    """By default, a field is left alone if the model takes it as a keyword, or cannot replay."""
    name, config = arguments.routes, view.config
    if name is None:
        return None
    if not isinstance(name, str):
        raise TypeError(
            f"routes must be the name of a field of the batch, or None, not {type(name).__name__}"
        )
    is_named = name != DEFAULT_ROUTES
    if is_named:
        check_steerable(view)
    elif name in arguments.model_fields or why_not_steerable(view):
        return None
    moe_layers = [number - 1 for number in moe_layer_numbers(view)]
    return RouteField(
        name,
        is_named,
        config.num_layers,
        moe_layers,
        config.num_moe_experts,
        config.moe_router_topk,
    )


def _check_replay(view: ModelView, rows: Rows, arguments: Arguments) -> None:
    name = arguments.routes
    if rows.routes is not None:
        check_steerable(view)
    elif name is not None and name != DEFAULT_ROUTES:
        check_fields(rows, [name])
    elif name is not None and view.config.num_moe_experts and name not in arguments.model_fields:
        reason = why_not_steerable(view)
        if name in rows.fields:
            if reason:
                warn_once(f"field {name!r} is ignored: {reason}")
        elif len(rows) and not reason and not arguments.record_routes:
            warn_once(
                f"the batch has no field {name!r}, so the routers choose their experts anew; "
                "add the sampler's routes to replay them, or pass routes=None"
            )


def _check_declared_fields(rows: Rows, traits: ProcessorTraits) -> None:
    present = {
        name: shapes for name, shapes in traits.optional_fields.items() if name in rows.fields
    }
    targets = {
        name: "BSK" if name == traits.candidates else "BS|BSK" for name in traits.target_fields
    }
    for fields in (traits.required_fields, present, targets):
        check_fields(rows, fields)


def _check_model_fields(
    view: ModelView, rows: Rows, names: Sequence[str], traits: ProcessorTraits
) -> None:
    check_fields(rows, names)
    dimensions = {name: getattr(rows.fields.get(name), "ndim", None) for name in names}
    needs_logits = traits.needs_value_head is not None or traits.needs_hidden_states
    check_model_fields(view, dimensions, needs_logits=needs_logits)
    declared = {*traits.required_fields, *traits.optional_fields, *traits.target_fields, *names}
    warn_of_foreign_masks(rows, declared)
    is_rotary = getattr(view.cores[0], "position_embedding_type", None) in ("rope", "yarn")
    check_positions(rows, model_reads_them="position_ids" in names and not is_rotary)


def fields_for_loss(rows: Rows, traits: ProcessorTraits) -> list[str]:
    """A teacher's hidden states are large, so they are copied only for a loss that may read them.

    Without a `teacher_weight`, the field is like any other to a loss of the user's.
    """
    is_named = TEACHER_FIELD in {*traits.required_fields, *traits.optional_fields}
    is_the_heads = traits.wants_teacher or traits.teacher is not None
    may_be_read = is_named or (traits.reads_any_field and not is_the_heads)
    return [name for name in rows.fields if may_be_read or name != TEACHER_FIELD]


def _check_finite(rows: Rows, traits: ProcessorTraits) -> str | None:
    """Refuses what a built-in loss would take into the gradient.

    Returns a place that the user's own might read.
    """
    may_be_read = [
        name
        for name in fields_for_loss(rows, traits)
        if traits.reads_any_field or name in traits.required_fields
    ]
    for name in may_be_read:
        if found := find_non_finite(rows, name):
            if not traits.reads_any_field:
                raise ValueError(
                    f"{found}, which is scored; mend it, "
                    "or mask it with 'sample_mask' or 'token_mask'"
                )
            return found
    return None
