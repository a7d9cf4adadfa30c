"""Megatron's settings that a family has no counterpart for, unless it sets them itself."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

# With these, a weight is laid out or applied in another way, or a buffer joins the weights.
CHANGE_THE_TENSORS = (
    "attention_output_gate",
    "layernorm_zero_centered_gamma",
    "rotary_interleaved",
    "moe_mlp_glu_interleave_size",
    "moe_num_hash_layers",
    "moe_router_enable_expert_bias",
)

# With these, the tensors are the usual ones, but no config.json gives the same function.
CHANGE_THE_FUNCTION = (
    "activation_func_clamp_value",
    "activation_func_tanh_clamp_scale",
    "activation_func_tanh_clamp_scale_linear",
    "attn_logit_softcapping",
    "enable_mhc_connections",
    "experimental_attention_variant",
    "glu_linear_offset",
    "multi_latent_attention",
    "no_rope_freq",
    "qk_l2_norm",
    "softmax_scale",
    "softmax_type",
    "use_mup",
    "wide_residual",
    "window_size",
    "moe_apply_probs_on_input",
    "moe_expert_capacity_factor",
    "moe_expert_rank_capacity_factor",
    "moe_router_force_biased",
    "moe_router_force_load_balancing",
    "moe_router_group_topk",
    "moe_router_score_function",
    "moe_router_topk_scaling_factor",
    "moe_shortcut_connection",
)


def defaults_of(config: Any) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(config)}


def settings_in_use(config: Any, names: Iterable[str]) -> list[str]:
    """As `name=value`, those that have an effect.

    A name that this version of Megatron lacks has none.
    """
    defaults = defaults_of(config)
    found = []
    for name in names:
        if name not in defaults or (name.startswith("moe_") and not config.num_moe_experts):
            continue
        value = getattr(config, name)
        if value != defaults[name] and not _is_neutral(config, name, value):
            found.append(f"{name}={value!r}")
    return found


def _is_neutral(config: Any, name: str, value: Any) -> bool:
    """Other ways to spell the default."""
    if name == "softmax_scale":
        return abs(value * config.kv_channels**0.5 - 1) < 1e-9
    if name == "no_rope_freq":
        return not value or not any(value)
    if name == "moe_router_group_topk":
        return value == config.moe_router_num_groups
    return name == "moe_router_topk_scaling_factor" and value == 1
