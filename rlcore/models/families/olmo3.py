"""OLMo 3: norms after attention and MLP, and over the whole of the queries and of the keys."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from .._family import Family, window_settings


class Olmo3(Family):
    model_type = "olmo3"
    class_name = "Olmo3"
    rope_by_layer_type = True
    qk_norm_spans_heads = True
    layer_norms: ClassVar[Mapping[str, str]] = {
        "after_attention": "post_attention_layernorm",
        "after_mlp": "post_feedforward_layernorm",
    }

    @property
    def output_bias(self) -> bool:
        return self.config.attention_bias

    def settings(self) -> dict[str, Any]:
        return {
            **super().settings(),
            **window_settings(self.config.sliding_window, self.config.layer_types),
            "qk_layernorm": True,
            "add_qkv_bias": self.config.attention_bias,
        }
