"""Llama, and the many models that are saved as one."""

from __future__ import annotations

from typing import Any

from .._family import Family


class Llama(Family):
    model_type = "llama"
    class_name = "Llama"

    @property
    def output_bias(self) -> bool:
        return self.config.attention_bias

    def settings(self) -> dict[str, Any]:
        biases = {
            "add_qkv_bias": self.config.attention_bias,
            "add_bias_linear": self.config.mlp_bias,
        }
        return super().settings() | biases
