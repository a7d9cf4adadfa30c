"""Qwen3-MoE: Qwen3's attention, and experts under a softmax router."""

from __future__ import annotations

from typing import Any

from .._family import Family, expert_settings, window_settings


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

        def is_sparse(layer: int) -> bool:
            return (
                layer not in config.mlp_only_layers
                and (layer + 1) % config.decoder_sparse_step == 0
            )

        sizes = {"experts": config.num_experts, "columns": config.moe_intermediate_size}
        settings |= expert_settings(config, **sizes, is_sparse=is_sparse)
        return settings | {"moe_router_pre_softmax": not config.norm_topk_prob}
