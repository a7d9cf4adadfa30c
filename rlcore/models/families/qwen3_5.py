"""Qwen3.5 and Qwen3-Next: a gated delta net in most layers, and gated attention in the others."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

from .._delta_net import DeltaNetSizes, GatedDeltaNet
from .._family import Family, StoredTensor, TensorNames, expert_settings, mlp_tensors, refuse
from .._gated_attention import gated_attention
from .qwen3_moe import qwen_experts


def _sizes(config: Any) -> DeltaNetSizes:
    return DeltaNetSizes(
        key_heads=config.linear_num_key_heads,
        values_per_key=config.linear_num_value_heads // config.linear_num_key_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        width=config.linear_conv_kernel_dim,
    )


def _by_key_head(name: str, parts: str) -> StoredTensor:
    """It has these of the letters in `DeltaNetSizes.rows` for each key head."""

    def rows(config: Any) -> int:
        return sum(_sizes(config).rows[part] for part in parts)

    return StoredTensor(f"linear_attn.{name}.weight", 0, rows=rows)


class Qwen3_5Text(Family):
    model_type = "qwen3_5_text"
    class_name = "Qwen3_5"
    partial_rotary = True
    layer_types = ("full_attention", "linear_attention")
    prefixes: ClassVar = {"model.language_model.": "model."}
    tensors: ClassVar[TensorNames] = {
        **Family.tensors,
        **mlp_tensors("mlp.shared_experts", "mlp.shared_expert"),
        "mlp.shared_experts.gate_weight": [StoredTensor("mlp.shared_expert_gate.weight")],
        "self_attention.in_proj.layer_norm_weight": [StoredTensor("input_layernorm.weight")],
        "self_attention.in_proj.weight": [
            *(_by_key_head("in_proj_qkv", part) for part in "qkv"),
            *(_by_key_head(f"in_proj_{part}", part) for part in "zba"),
        ],
        "self_attention.filters": [_by_key_head("conv1d", part) for part in "qkv"],
        "self_attention.A_log": [StoredTensor("linear_attn.A_log", 0)],
        "self_attention.dt_bias": [StoredTensor("linear_attn.dt_bias", 0)],
        "self_attention.norm_weight": [StoredTensor("linear_attn.norm.weight")],
        "self_attention.out_proj.weight": [StoredTensor("linear_attn.out_proj.weight", 1)],
    }

    @property
    def output_bias(self) -> bool:
        return self.config.attention_bias

    def settings(self) -> dict[str, Any]:
        config = self.config
        keys, values = config.linear_num_key_heads, config.linear_num_value_heads
        refuse({f"linear_num_value_heads={values} with {keys} key heads": values % keys})
        return super().settings() | {
            "add_qkv_bias": config.attention_bias,
            "qk_layernorm": True,
            "attention_output_gate": True,
            "layernorm_zero_centered_gamma": True,
            "hetereogenous_dist_checkpoint": True,  # Megatron's spelling
        }

    def edit_layer(self, layer: Any, megatron_config: Any) -> None:
        config, spec = self.config, layer.self_attention
        linears = spec.submodules.linear_qkv, spec.submodules.linear_proj  # before they get biases
        super().edit_layer(layer, megatron_config)
        if (count := megatron_config.num_layers) > len(config.layer_types):
            raise ValueError(f"num_layers={count}, but the model has {len(config.layer_types)}")

        class ByLayerType:  # layers share their spec, and Megatron would not call a function
            def __new__(cls, *, layer_number: int, **options: Any) -> Any:
                if config.layer_types[layer_number - 1] == "full_attention":
                    return gated_attention()(layer_number=layer_number, **options)
                return GatedDeltaNet(options.pop("config"), _sizes(config), *linears, **options)

        layer.self_attention = dataclasses.replace(spec, module=ByLayerType)
        # So that a checkpoint names the norm alike, whether or not Transformer Engine has fused it.
        layer.sharded_state_dict_keys_map["self_attention.in_proj.layer_norm_"] = (
            "self_attention.linear_qkv.layer_norm_"
        )

    def why_left_out(self, name: str) -> str | None:
        if name.startswith("mtp."):
            return "the multi-token prediction layer is left out; only speculative decoding uses it"
        return None


class Qwen3_5MoeText(Qwen3_5Text):
    model_type = "qwen3_5_moe_text"
    class_name = "Qwen3_5Moe"

    def settings(self) -> dict[str, Any]:
        config = self.config
        sizes = {"experts": config.num_experts, "columns": config.moe_intermediate_size}
        return {
            **super().settings(),
            **expert_settings(config, **sizes, is_sparse=lambda _: True),
            **_shared_expert(config),
            # No layer is dense, but Megatron wants a size.
            "ffn_hidden_size": config.shared_expert_intermediate_size,
        }


class Qwen3Next(Qwen3_5Text):
    model_type = "qwen3_next"
    class_name = "Qwen3Next"
    prefixes: ClassVar = {}
    tensors: ClassVar[TensorNames] = {
        **Qwen3_5Text.tensors,
        "self_attention.in_proj.weight": [
            _by_key_head("in_proj_qkvz", "qkvz"),
            _by_key_head("in_proj_ba", "ba"),
        ],
    }

    def settings(self) -> dict[str, Any]:
        config = self.config
        if config.num_experts <= 0:
            return super().settings()
        router = {"moe_router_pre_softmax": not config.norm_topk_prob}
        return super().settings() | qwen_experts(config) | _shared_expert(config) | router


def _shared_expert(config: Any) -> dict[str, Any]:
    return {
        "moe_shared_expert_intermediate_size": config.shared_expert_intermediate_size or None,
        "moe_shared_expert_gate": True,
    }
