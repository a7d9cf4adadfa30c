"""Qwen3-MoE: Qwen3's attention, and experts under a softmax router."""

from __future__ import annotations

from typing import Any

from .._family import Family, expert_settings, window_settings


def qwen_experts(config: Any) -> dict[str, Any]:
    """`expert_settings` from the fields that Qwen's families share."""

    def is_sparse(layer: int) -> bool:
        is_due = (layer + 1) % config.decoder_sparse_step == 0
        return is_due and layer not in config.mlp_only_layers

    sizes = {"experts": config.num_experts, "columns": config.moe_intermediate_size}
    return expert_settings(config, **sizes, is_sparse=is_sparse)


class Qwen3Moe(Family):
    model_type = "qwen3_moe"
    class_name = "Qwen3Moe"

    @property
    def output_bias(self) -> bool:
        return self.config.attention_bias

    def settings(self) -> dict[str, Any]:
        config = self.config
        settings = super().settings() | window_settings(config.sliding_window)
        settings |= {"qk_layernorm": True, "add_qkv_bias": config.attention_bias}
        if config.num_experts <= 0:
            return settings
        settings |= qwen_experts(config)
        return settings | {"moe_router_pre_softmax": not config.norm_topk_prob}
