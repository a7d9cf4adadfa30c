"""Qwen3: a norm on each query and key head."""

from __future__ import annotations

from typing import Any

from .._family import Family, window_settings


class Qwen3(Family):
    model_type = "qwen3"
    class_name = "Qwen3"

    @property
    def output_bias(self) -> bool:
        return self.config.attention_bias

    def settings(self) -> dict[str, Any]:
        windows = window_settings(self.config.sliding_window, self.config.layer_types)
        return (
            super().settings()
            | windows
            | {"qk_layernorm": True, "add_qkv_bias": self.config.attention_bias}
        )
