"""Megatron's `HybridModel`, formerly `MambaModel`, in which a layer is an attention, an MLP or a
recurrence alone.

A pattern such as "*-*E" gives the layers' kinds. From 0.21 on, a list of configs may do so instead,
and either way each layer has a config of its own.
"""

from __future__ import annotations

from typing import Any

from .._view import ModelView

_PATTERNS = ("hybrid_layer_pattern", "hybrid_override_pattern")
_PER_TOKEN = ("MLP", "MoELayer", "IdentityOp")
# rlcore reads these from the model's config, to refuse a call, to share or to weigh a loss.
_MODEL_WIDE = ("moe_expert_capacity_factor", "moe_token_dispatcher_type")
_MODEL_WIDE_IN_TRAINING = (
    "moe_aux_loss_coeff",
    "moe_router_enable_expert_bias",
    "moe_router_load_balancing_type",
    "moe_z_loss_coeff",
)


def is_hybrid_model(core: Any) -> bool:
    return any(hasattr(core, name) for name in _PATTERNS)


def has_part(layer: Any, name: str) -> bool:
    """Megatron puts an identity in the place of a part that a layer lacks."""
    return type(getattr(layer, name, None)).__name__ not in ("NoneType", "IdentityOp")


def is_mlp_layer(layer: Any) -> bool:
    """Whether it is Megatron's layer without an attention, and so takes each token by itself."""
    mlp = type(getattr(layer, "mlp", None))
    return (
        type(layer).forward.__module__ == "megatron.core.transformer.transformer_layer"
        and not (has_part(layer, "self_attention") or has_part(layer, "cross_attention"))
        and any(kind.__name__ in _PER_TOKEN for kind in mlp.__mro__)
    )


def hybrid_moe_configs(core: Any) -> dict[int, Any]:
    """Of the whole model's MoE layers, by their numbers. Every stage gives the same answer."""
    if entries := getattr(core, "hybrid_layer_config_list", None):
        configs = [entry for entry in entries if not isinstance(entry, type)]  # classes mark splits
        return {
            number: config
            for number, config in enumerate(configs[: core.config.num_layers], 1)
            if type(config).__name__ == "MoELayerConfig"
        }
    pattern = next(filter(None, (getattr(core, name, None) for name in _PATTERNS)), "")
    symbols = pattern.partition("/")[0].replace("|", "")
    return {number: core.config for number, symbol in enumerate(symbols, 1) if symbol == "E"}


def check_moe_configs(view: ModelView, *, training: bool) -> None:
    if not is_hybrid_model(view.cores[0]):
        return
    names = [*_MODEL_WIDE, *(_MODEL_WIDE_IN_TRAINING if training else ())]
    if not view.config.num_moe_experts:  # otherwise, their number may differ
        names = ["num_moe_experts"]
    for layer in view.layers():
        if not hasattr(getattr(layer, "mlp", None), "router"):
            continue
        for name in names:
            own, wanted = getattr(layer.config, name), getattr(view.config, name)
            if own != wanted:
                raise ValueError(
                    f"layer {layer.layer_number} has {name}={own!r} in a config of its own, but "
                    f"the model's has {wanted!r}; make them equal before you build the model"
                )


def check_not_hybrid(view: ModelView, feature: str) -> None:
    """For what goes by Hugging Face's names, in which a layer is an attention and an MLP."""
    if is_hybrid_model(core := view.cores[0]):
        raise ValueError(
            f"{feature} needs Hugging Face's names, which rlcore does not have for the layers of "
            f"a {type(core).__name__}"
        )
