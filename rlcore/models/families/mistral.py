"""Mistral: a Llama with an optional sliding window."""

from __future__ import annotations

from typing import Any

from .._family import Family, window_settings


class Mistral(Family):
    model_type = "mistral"
    class_name = "Mistral"

    def settings(self) -> dict[str, Any]:
        config, layer_types = self.config, getattr(self.config, "layer_types", None)
        # With layer_types, transformers loads the folder as a Ministral, in which only some layers
        # slide.
        return super().settings() | window_settings(config.sliding_window, layer_types)
