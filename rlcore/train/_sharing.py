"""Decides how much work a call can leave out without changing its answer.

Each `_why` function gives the reason why a saving would not be exact, or None.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .._attention import why_runs_are_slow
from .._distributed import group_size
from .._megatron import ModelView, wrappers
from .._megatron.step import (
    CausalAttention,
    check_attention_settings,
    forward_code,
    is_hybrid_model,
    is_mlp_layer,
    is_recurrent,
    is_self_attention,
    recurrent_mixers,
)
from ..batching import CostModel, Rows, Work
from ._costs import estimate_costs
from ._traits import ProcessorTraits

_KNOWN_CODE = ("megatron.", "transformer_engine.", "torch.", "rlcore.")
_POSITIONS = ("rope", "yarn", "learned_absolute", "none")
_REPLACEABLE_ATTENTIONS = ("DotProductAttention", "TEDotProductAttention")
# These read or change what is inside Transformer Engine's attention, or need Megatron's own packs.
_TIED_TO_THE_KERNEL = (
    "qk_clip",
    "log_max_attention_logit",
    "fp8_dot_product_attention",
    "fp8_multi_head_attention",
)
_AUXILIARY_LOSSES = ("aux_loss", "seq_aux_loss", "global_aux_loss")
_AGAINST_CARRYING = {
    "fp8": "a prefix's two passes would be scaled differently",
    "fp4": "a prefix's two passes would be scaled differently",
    "cuda_graph_impl": "a captured layer cannot keep or read keys",
    "cpu_offloading": "each forward needs a backward through the layers",
    "fine_grained_activation_offloading": "each forward needs a backward through the layers",
    "defer_embedding_wgrad_compute": "each forward needs a backward through the head",
}


class Savings(NamedTuple):
    """What one rank's part of the model allows."""

    runs: bool = False  # its attention can be told the runs of a pack
    trimming: bool = False  # tokens after a row's last scored one can be dropped
    why_not_shared: str | None = None
    why_not_carried: str | None = None  # whenever nothing is shared too
    # Whether it has Transformer Engine's attention, which is taken over only where that pays.
    attention_is_optional: bool = False
    costs: CostModel = CostModel(0, 0, 0)


def allowed_savings(
    view: ModelView,
    rows: Rows,
    traits: ProcessorTraits,
    model_fields: Sequence[str],
    *,
    share_prefixes: bool | None,
    max_tokens: int | None,
    training: bool,
) -> Savings:
    if share_prefixes is not None and not isinstance(share_prefixes, bool):
        raise TypeError(f"share_prefixes must be None, True or False, not {share_prefixes!r}")
    if max_tokens is None:
        if share_prefixes:
            raise ValueError(
                "share_prefixes=True needs max_tokens, since only packs share prefixes"
            )
        reason = "only packs share prefixes, and the call has no max_tokens"
        return Savings(why_not_shared=reason, why_not_carried=reason)

    # With True, the caller vouches for a forward of their own.
    needs_plain_packs = _why_fields_need_rows(rows, model_fields)
    if not share_prefixes:
        needs_plain_packs = needs_plain_packs or _why_code_is_unknown(view)
    no_runs = needs_plain_packs or _why_attention_takes_no_runs(view)
    no_trimming = needs_plain_packs or _why_tokens_interact(view, training=training)
    if not traits.share_prefixes:
        no_trimming = no_trimming or f"{traits.name} does not declare share_prefixes = True"
    no_sharing = no_runs or no_trimming or _why_tokens_are_random(view, training=training)
    if share_prefixes and no_sharing:
        raise ValueError(f"share_prefixes=True cannot be exact: {no_sharing}")
    if share_prefixes is False:
        no_sharing = "the call has share_prefixes=False"

    # The model's own attention is replaced only in order to share.
    has_own_attention = not no_runs and not all(
        isinstance(layer.self_attention.core_attention, CausalAttention)
        for layer in view.attention_layers()
    )
    cannot_pack = view.has_module("DotProductAttention")
    if has_own_attention and not share_prefixes:
        no_sharing = no_sharing or _why_taking_over_needs_true(view, optional=not cannot_pack)
        no_runs = no_sharing
    if cannot_pack and no_runs:
        raise ValueError(
            "max_tokens packs rows, which DotProductAttention cannot take, and rlcore cannot "
            f"replace it: {no_runs}; build with rlcore.layer_spec or TE"
        )
    if no_sharing:
        return Savings(
            runs=not no_runs,
            trimming=not no_trimming,
            why_not_shared=no_sharing,
            why_not_carried=no_sharing,
        )
    return Savings(
        runs=True,
        trimming=True,
        why_not_carried=_why_not_carried(view),
        attention_is_optional=has_own_attention and not share_prefixes and not cannot_pack,
        costs=estimate_costs(view, traits, max_tokens, training=training),
    )


def common_savings(replica: Sequence[Savings]) -> Savings:
    """What all ranks of a replica allow."""
    return Savings(
        runs=all(rank.runs for rank in replica),
        trimming=all(rank.trimming for rank in replica),
        why_not_shared=next(filter(None, (rank.why_not_shared for rank in replica)), None),
        why_not_carried=next(filter(None, (rank.why_not_carried for rank in replica)), None),
        attention_is_optional=any(rank.attention_is_optional for rank in replica),
        costs=CostModel(*map(max, zip(*(rank.costs for rank in replica)))),
    )


def choose_work(
    rows: Rows, savings: Savings, model_fields: Sequence[str], target_fields: Sequence[str]
) -> Work:
    if savings.why_not_shared is None:
        return Work.shared(rows, model_fields, target_fields)
    return Work.trimmed(rows) if savings.trimming else Work.whole(rows)


def _why_fields_need_rows(rows: Rows, model_fields: Sequence[str]) -> str | None:
    for name in model_fields:
        if len(rows) and not rows.is_per_token(name):
            return f"model_fields names {name!r}, which differs by row and not by token"
    return None


def _why_code_is_unknown(view: ModelView) -> str | None:
    """A class on the way from the chunk to the attention may read a pack's `cu_seqlens`, and mix
    tokens by them.
    """
    outer = [module for chunk in view.chunks for module in wrappers(chunk)]
    decoders = [core.decoder for core in view.cores if hasattr(core, "decoder")]
    attentions = [
        layer.self_attention for layer in view.layers() if hasattr(layer, "self_attention")
    ]
    kernels = [
        attention.core_attention for attention in attentions if hasattr(attention, "core_attention")
    ]
    # Some of Megatron-Bridge's hybrid models mix tokens outside the attention, as by n-grams.
    doubted = ("megatron.bridge.",) if is_hybrid_model(view.cores[0]) else ()
    for module in (*outer, *decoders, *view.layers(), *attentions, *kernels):
        home = type(module).forward.__module__
        if not home.startswith(_KNOWN_CODE) or home.startswith(doubted):
            return f"{type(module).__name__} has a forward of its own"
    return None


def _why_tokens_interact(view: ModelView, *, training: bool) -> str | None:
    """Whether a token matters to more than the later tokens of its row.

    If so, none can be dropped or shared.
    """
    for core in view.cores:
        if not hasattr(getattr(core, "decoder", None), "layers"):
            return f"{type(core).__name__} has no decoder layers that rlcore knows"
    for layer in view.layers():
        mask_type = getattr(getattr(layer, "self_attention", None), "attn_mask_type", None)
        if "causal" not in getattr(mask_type, "name", "") and not is_mlp_layer(layer):
            return f"a {type(layer).__name__} has no causal self-attention"
    return why_experts_count_tokens(view, training) if view.config.num_moe_experts else None


def why_experts_count_tokens(view: ModelView, training: bool) -> str | None:
    config = view.config
    if config.moe_expert_capacity_factor is not None:
        return "under moe_expert_capacity_factor, tokens compete for experts"
    if not (training and any(module.training for module in view.modules())):
        return None
    kinds = _as_list(config.moe_router_load_balancing_type)
    coefficients = _as_list(config.moe_aux_loss_coeff)
    if unusual := set(kinds) - {*_AUXILIARY_LOSSES, "none"}:
        return f"moe_router_load_balancing_type={min(unusual)!r} routes a token by the others"
    if any(coefficients) and set(kinds) != {"none"}:
        return "the MoE auxiliary loss (moe_aux_loss_coeff) counts every token of every row"
    if config.moe_z_loss_coeff:
        return "the MoE auxiliary z-loss (moe_z_loss_coeff) counts every token of every row"
    if config.moe_router_enable_expert_bias and config.moe_router_bias_update_rate:
        return "the expert bias (moe_router_enable_expert_bias) counts every token of every row"
    return None


def _why_tokens_are_random(view: ModelView, *, training: bool) -> str | None:
    """Rows that shared a token would share its random numbers too."""
    for name in ("moe_input_jitter_eps", "moe_router_force_load_balancing"):
        if view.config.num_moe_experts and _is_set(view, name):
            return f"{name} draws random numbers for each token"
    in_training = [module for module in view.modules() if module.training] if training else []
    for name in ("hidden_dropout", "attention_dropout"):
        if in_training and _is_set(view, name):
            return f"{name} is on, and each row has dropout of its own"
    if any(isinstance(module, nn.Dropout) and module.p for module in in_training):
        return "the model has a Dropout layer or lora_dropout, and each row has dropout of its own"
    return None


def _why_attention_takes_no_runs(view: ModelView) -> str | None:
    """Megatron's and Transformer Engine's attention count as replaced by rlcore's."""
    for mixer in recurrent_mixers(view):
        return f"{type(mixer).__name__} cannot start a row from the state of a shared prefix"
    try:
        for config in view.configs():
            check_attention_settings(config)
    except ValueError as error:
        return str(error)
    for core in view.cores:
        positions = getattr(core, "position_embedding_type", None)
        if positions not in _POSITIONS:
            return f"rlcore cannot place tokens under position_embedding_type={positions!r}"
    for layer in itertools.filterfalse(is_mlp_layer, view.layers()):
        attention = getattr(layer, "self_attention", layer)
        kernel = getattr(attention, "core_attention", attention)
        if is_recurrent(attention):
            continue
        if not is_self_attention(attention):
            return f"rlcore does not know the attention layer {type(attention).__name__}"
        if isinstance(kernel, CausalAttention):
            continue
        if type(kernel).__name__ not in _REPLACEABLE_ATTENTIONS:
            return f"the model's attention is {type(kernel).__name__}"
        if setting := next((name for name in _TIED_TO_THE_KERNEL if _is_set(view, name)), None):
            return f"{setting} needs the model's own attention"
    return None


def _why_taking_over_needs_true(view: ModelView, *, optional: bool) -> str | None:
    """These would still be exact, as far as rlcore can tell, but the caller has to decide."""
    remedy = "share_prefixes=True would take the attention over all the same"
    if group_size(view.cp) > 1:
        return f"under context parallelism, rlcore's attention gathers all keys; {remedy}"
    if view.config.deterministic_mode and not torch.are_deterministic_algorithms_enabled():
        return f"deterministic_mode is on, and rlcore's attention sums with atomics; {remedy}"
    # The cost model knows what the varlen call takes, and not what a call for each run does.
    config = view.config
    dtype = config.autocast_dtype if config.enable_autocast else config.params_dtype
    if optional and (slow := why_runs_are_slow(view.device, dtype, config.kv_channels)):
        return f"{slow}, so rlcore's attention would make a call for each run; {remedy}"
    for module in view.modules():
        if not all(map(_is_known, forward_code(module))):
            name = type(module).__name__
            return f"a hook or a forward on {name} may expect Megatron's own packs; {remedy}"
    return None


def _is_known(code: Any) -> bool:
    while isinstance(code, functools.partial):
        code = code.func
    return str(getattr(code, "__module__", "")).startswith(_KNOWN_CODE)


def _why_not_carried(view: ModelView) -> str | None:
    for name, effect in _AGAINST_CARRYING.items():
        if _is_set(view, name):
            return f"under {name}, {effect}"
    if any("FullySharded" in type(chunk).__name__ for chunk in view.chunks):
        return "FSDP expects a backward through the layers after each forward"
    return None


def _is_set(view: ModelView, name: str) -> bool:
    """For the model or for any layer."""
    return any(getattr(each, name, None) not in (None, False, "none") for each in view.configs())


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
