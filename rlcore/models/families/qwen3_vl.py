"""Qwen3-VL's text models: Qwen3 and Qwen3-MoE without windows.

Their RoPE has an axis each for time, height and width. On text all three hold the token's position,
which makes it the plain one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from .._family import Family, StoredTensor, TensorNames
from .qwen3_moe import qwen_experts


class Qwen3VL(Family):
    model_type = "qwen3_vl"
    class_name = "Qwen3VL"
    text_config = "text_config"
    prefixes: ClassVar[Mapping[str, str]] = {"model.language_model.": "model."}

    @property
    def output_bias(self) -> bool:
        return self.config.attention_bias

    def settings(self) -> dict[str, Any]:
        attention = {"qk_layernorm": True, "add_qkv_bias": self.config.attention_bias}
        return super().settings() | attention


class Qwen3VLMoe(Qwen3VL):
    model_type = "qwen3_vl_moe"
    class_name = "Qwen3VLMoe"
    tensors: ClassVar[TensorNames] = {
        **Family.tensors,
        "mlp.experts.linear_fc1.weight": [StoredTensor("mlp.experts.gate_up_proj", 0)],
        "mlp.experts.linear_fc2.weight": [StoredTensor("mlp.experts.down_proj", 1)],
    }

    def settings(self) -> dict[str, Any]:
        config = self.config
        if config.num_experts <= 0:
            return super().settings()
        # Its router normalises the chosen experts' weights, whatever `norm_topk_prob` says.
        return super().settings() | qwen_experts(config)

    def is_transposed(self, name: str, shape: Sequence[int]) -> bool:
        """The hub's stacks are, and those of transformers 5 are not. It too goes by the shape."""
        hidden_axis = {"gate_up_proj": 2, "down_proj": 1}.get(name.partition(".experts.")[2])
        if hidden_axis is None or len(shape) != 3:
            return False
        return shape[hidden_axis] != self.config.hidden_size == shape[3 - hidden_axis]
