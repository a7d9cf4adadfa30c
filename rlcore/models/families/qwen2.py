"""Qwen2 and Qwen2.5: biases on queries, keys and values."""

from __future__ import annotations

from typing import Any

from .._family import Family, window_settings


class Qwen2(Family):
    model_type = "qwen2"
    class_name = "Qwen2"

    def settings(self) -> dict[str, Any]:
        windows = window_settings(self.config.sliding_window, self.config.layer_types)
        return super().settings() | windows | {"add_qkv_bias": True}
