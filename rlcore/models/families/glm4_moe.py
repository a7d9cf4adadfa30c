"""GLM-4.5 and its successors: partial rotary positions, and sigmoid-routed experts."""

from __future__ import annotations

from typing import Any

from ._sigmoid_moe import SigmoidMoe


class Glm4Moe(SigmoidMoe):
    model_type = "glm4_moe"
    class_name = "Glm4Moe"
    partial_rotary = True

    def settings(self) -> dict[str, Any]:
        attention = {
            "add_qkv_bias": self.config.attention_bias,
            "qk_layernorm": self.config.use_qk_norm,
        }
        return super().settings() | attention
