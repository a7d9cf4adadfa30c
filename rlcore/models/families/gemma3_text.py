"""Gemma 3's text model: norms around both halves of a layer, and two kinds of RoPE."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from .._family import Family, refuse, window_settings


def gelu_tanh(hidden: Tensor) -> Tensor:
    return nn.functional.gelu(hidden, approximate="tanh")


class Gemma3Text(Family):
    model_type = "gemma3_text"
    class_name = "Gemma3"
    waived_checks = ("hidden_act",)  # transformers reads hidden_activation
    rope_by_layer_type = True
    layer_norms: ClassVar[Mapping[str, str]] = {
        "before_attention": "input_layernorm",
        "after_attention": "post_attention_layernorm",
        "before_mlp": "pre_feedforward_layernorm",
        "after_mlp": "post_feedforward_layernorm",
    }

    @property
    def output_bias(self) -> bool:
        return self.config.attention_bias

    def scales(self) -> dict[str, float]:
        return {"embedding": self.config.hidden_size**0.5}

    def settings(self) -> dict[str, Any]:
        config, activation = self.config, self.config.hidden_activation
        refuse(
            {
                f"hidden_activation={activation!r}": activation != "gelu_pytorch_tanh",
                "attn_logit_softcapping": config.attn_logit_softcapping is not None,
                "final_logit_softcapping": config.final_logit_softcapping is not None,
                "use_bidirectional_attention": config.use_bidirectional_attention,
            }
        )
        return {
            **super().settings(),
            **window_settings(config.sliding_window, config.layer_types),
            "activation_func": gelu_tanh,
            "layernorm_zero_centered_gamma": True,
            "qk_layernorm": True,
            "add_qkv_bias": config.attention_bias,
            "softmax_scale": config.query_pre_attn_scalar**-0.5,
        }
