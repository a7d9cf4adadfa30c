"""When a model allows less work for the same answer. Each function gives the reason why not, or None."""

from __future__ import annotations

from typing import Any

from torch import nn

from ._core_attention import CausalAttention
from ._settings import check_attention_settings, is_self_attention
from ._view import ModelView, wrappers

_KNOWN_CODE = ("megatron.", "transformer_engine.", "torch.", "rlcore.")
_POSITIONS = ("rope", "yarn", "learned_absolute", "none")
_REPLACEABLE_ATTENTIONS = ("DotProductAttention", "TEDotProductAttention")
# These read or change what is inside Transformer Engine's attention, or need Megatron's own packs.
_TIED_TO_THE_KERNEL = ("qk_clip", "log_max_attention_logit", "fp8_dot_product_attention", "fp8_multi_head_attention")
_AUXILIARY_LOSSES = ("aux_loss", "seq_aux_loss", "global_aux_loss")


def why_code_is_unknown(view: ModelView) -> str | None:
    """A class on the way from the chunk to the attention may read a pack's `cu_seqlens`, and mix tokens by them."""
    outer = [module for chunk in view.chunks for module in wrappers(chunk)]
    decoders = [core.decoder for core in view.cores if hasattr(core, "decoder")]
    attentions = [layer.self_attention for layer in _layers(view) if hasattr(layer, "self_attention")]
    kernels = [attention.core_attention for attention in attentions if hasattr(attention, "core_attention")]
    for module in (*outer, *decoders, *_layers(view), *attentions, *kernels):
        if not type(module).forward.__module__.startswith(_KNOWN_CODE):
            return f"{type(module).__name__} has a forward of its own"
    return None


def why_tokens_interact(view: ModelView, *, training: bool) -> str | None:
    """Whether a token matters to more than the later tokens of its row. If so, none can be dropped or shared."""
    for core in view.cores:
        if not hasattr(getattr(core, "decoder", None), "layers"):
            return f"{type(core).__name__} has no decoder layers that rlcore knows"
    for layer in _layers(view):
        mask_type = getattr(getattr(layer, "self_attention", None), "attn_mask_type", None)
        if "causal" not in getattr(mask_type, "name", ""):
            return f"a {type(layer).__name__} has no causal self-attention"
    return _why_experts_count_tokens(view, training) if view.config.num_moe_experts else None


def _why_experts_count_tokens(view: ModelView, training: bool) -> str | None:
    config = view.config
    if config.moe_expert_capacity_factor is not None:
        return "under moe_expert_capacity_factor, tokens compete for experts"
    if not (training and any(module.training for module in view.modules())):
        return None
    kinds, coefficients = _as_list(config.moe_router_load_balancing_type), _as_list(config.moe_aux_loss_coeff)
    if unusual := set(kinds) - {*_AUXILIARY_LOSSES, "none"}:
        return f"moe_router_load_balancing_type={min(unusual)!r} routes a token by the others"
    if any(coefficients) and set(kinds) != {"none"}:
        return "the MoE auxiliary loss (moe_aux_loss_coeff) counts every token of every row"
    if config.moe_z_loss_coeff:
        return "the MoE auxiliary z-loss (moe_z_loss_coeff) counts every token of every row"
    if config.moe_router_enable_expert_bias and config.moe_router_bias_update_rate:
        return "the expert bias (moe_router_enable_expert_bias) counts every token of every row"
    return None


def why_tokens_are_random(view: ModelView, *, training: bool) -> str | None:
    """Rows that shared a token would share its random numbers too."""
    config = view.config
    for name in ("moe_input_jitter_eps", "moe_router_force_load_balancing") if config.num_moe_experts else ():
        if getattr(config, name, None):
            return f"{name} draws random numbers for each token"
    in_training = [module for module in view.modules() if module.training] if training else []
    for name in ("hidden_dropout", "attention_dropout"):
        if in_training and getattr(config, name):
            return f"{name} is on, and each row has dropout of its own"
    if any(isinstance(module, nn.Dropout) and module.p for module in in_training):
        return "the model has a Dropout layer, and each row has dropout of its own"
    return None


def why_attention_takes_no_runs(view: ModelView, *, take_over: bool) -> str | None:
    """With `take_over`, Megatron's and Transformer Engine's attention would be replaced by rlcore's."""
    try:
        check_attention_settings(view.config)
    except ValueError as error:
        return str(error)
    for core in view.cores:
        positions = getattr(core, "position_embedding_type", None)
        if positions not in _POSITIONS:
            return f"rlcore cannot place tokens under position_embedding_type={positions!r}"
    for layer in _layers(view):
        attention = getattr(layer, "self_attention", layer)
        kernel = getattr(attention, "core_attention", attention)
        if not is_self_attention(attention):
            return f"rlcore does not know the attention layer {type(attention).__name__}"
        if isinstance(kernel, CausalAttention):
            continue
        if not take_over or type(kernel).__name__ not in _REPLACEABLE_ATTENTIONS:
            return f"the model's attention is {type(kernel).__name__}"
        if setting := next((name for name in _TIED_TO_THE_KERNEL if getattr(view.config, name, None)), None):
            return f"{setting} needs the model's own attention"
    return None


def _layers(view: ModelView) -> list[Any]:
    return [layer for core in view.cores for layer in getattr(getattr(core, "decoder", None), "layers", ())]


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
