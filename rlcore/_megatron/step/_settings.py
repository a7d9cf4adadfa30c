"""Megatron settings that would hang or give wrong gradients, refused by name."""

from __future__ import annotations

import inspect
from collections.abc import Mapping

from ..._distributed import group_size
from .._view import ModelView
from ._hybrid import check_moe_configs, is_hybrid_model
from ._mixers import check_packable, recurrent_mixers


def experts_span_batches(view: ModelView) -> bool:
    """Whether an MoE layer may exchange tokens with ranks that hold other ones."""
    config = view.config
    beyond_tp = (
        config.expert_model_parallel_size > 1
        or config.expert_tensor_parallel_size > group_size(view.tp)
    )
    return bool(config.num_moe_experts and beyond_tp)


def check_experts_take_ragged_input(view: ModelView) -> None:
    if experts_span_batches(view) and view.config.moe_token_dispatcher_type == "allgather":
        raise ValueError(
            "moe_token_dispatcher_type='allgather' needs equal token counts on all ranks; "
            "use 'alltoall'"
        )


def check_settings(view: ModelView, *, packed: bool, training: bool) -> None:
    config = view.config
    if view.dp is None:
        raise ValueError(
            "the model's process groups have no 'dp' group; pass a whole pg_collection="
        )
    stages = config.virtual_pipeline_model_parallel_size or 1
    if len(view.chunks) != stages or (stages > 1 and group_size(view.pp) == 1):
        raise ValueError(
            f"model has {len(view.chunks)} chunks, "
            f"for a virtual_pipeline_model_parallel_size of {stages}"
        )
    for name in ("mtp_num_layers", "overlap_moe_expert_parallel_comm", "hybrid_context_parallel"):
        if getattr(config, name, None):
            raise ValueError(f"rlcore does not support Megatron's {name}; turn it off")
    check_moe_configs(view, training=training)
    check_experts_take_ragged_input(view)
    if packed:
        check_packable(view)
    if group_size(view.cp) > 1 and (is_hybrid_model(view.cores[0]) or recurrent_mixers(view)):
        _check_zigzag(view)
    if training and config.num_moe_experts:
        _check_expert_training(view, packed)


def _check_zigzag(view: ModelView) -> None:
    """The layers would take the chunks that rlcore gives a rank for other parts of the row."""
    for config in view.configs():
        for name in ("linear_cp_layout", "attention_cp_layout"):
            if (layout := getattr(config, name, "zigzag")) != "zigzag":
                raise ValueError(f"rlcore does not support {name}={layout!r}; use 'zigzag'")


def _check_expert_training(view: ModelView, packed: bool) -> None:
    config = view.config
    if "global_aux_loss" in config.moe_router_load_balancing_type:
        setting = "moe_router_load_balancing_type='global_aux_loss'"
        raise ValueError(f"{setting} would count filler microbatches; use 'aux_loss'")
    if packed and "seq_aux_loss" in config.moe_router_load_balancing_type:
        raise ValueError(
            "'seq_aux_loss' would take a whole pack for one sequence; "
            "use micro_batch_size or 'aux_loss'"
        )
    if group_size(view.tp) > 1 and not config.sequence_parallel:
        raise ValueError(
            "training an MoE model with tensor parallelism needs sequence_parallel=True"
        )
    if config.expert_tensor_parallel_size != group_size(view.tp):
        named = (item for core in view.cores for item in core.named_parameters())
        experts = [
            parameter
            for name, parameter in named
            if ".experts." in name and parameter.requires_grad
        ]
        if any(getattr(parameter, "allreduce", True) for parameter in experts):
            raise ValueError(
                "with expert_tensor_parallel_size unlike the TP size and no expert parallelism, "
                "Megatron does not sum "
                "expert gradients over TP; "
                "set allreduce=False on the experts' parameters before wrapping the model"
            )
        if group_size(view.tp) > 1 and any(
            getattr(parameter, "sequence_parallel", False) for parameter in experts
        ):
            raise ValueError(
                "Megatron would sum the gradients of the experts' biases over TP once too often; "
                "set sequence_parallel=False on the experts' parameters"
            )


def check_model_fields(
    view: ModelView, dimensions: Mapping[str, int | None], *, needs_logits: bool
) -> None:
    """Refuses keywords, given with their numbers of dimensions, that would fail or mislead inside
    the schedule.
    """
    forward = view.cores[0].forward
    accepted = inspect.signature(forward).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    for name in dimensions:
        if name not in accepted and not takes_any:
            raise ValueError(
                f"model_fields names {name!r}, "
                f"which {type(view.cores[0]).__name__}.forward does not take"
            )
    if (
        "labels" in dimensions
        and needs_logits
        and getattr(forward, "__module__", "").startswith("megatron.")
    ):
        raise ValueError(
            "model_fields names 'labels', with which the model would return its own loss, "
            "not logits"
        )
    if "attention_mask" in dimensions:
        from_tokenizer = dimensions["attention_mask"] == 2
        if view.has_module("CausalAttention") or (
            from_tokenizer and view.has_module("DotProductAttention")
        ):
            raise ValueError(
                "model_fields names 'attention_mask', which this model's attention cannot take; "
                "leave it out, since rlcore reads a tokenizer's mask from the batch by itself"
            )
