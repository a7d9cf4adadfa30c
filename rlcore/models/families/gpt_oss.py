"""gpt-oss: attention sinks, alternating windows, and clamped experts with biases."""

from __future__ import annotations

from typing import Any, ClassVar

from torch import Tensor

from .._family import Family, StoredTensor, TensorNames, expert_settings, refuse, window_settings

_QUICK_GELU_ALPHA = 1.702


def _alternate_gate_and_up(parameter: Tensor) -> Tensor:
    """Megatron has all rows of the gate, then all of up.

    The checkpoint has them as columns, in turns.
    """
    return parameter.unflatten(0, (2, -1)).permute(*range(parameter.ndim, -1, -1))


class GptOss(Family):
    model_type = "gpt_oss"
    class_name = "GptOss"
    tensors: ClassVar[TensorNames] = {
        **Family.tensors,
        "self_attention.core_attention.softmax_offset": [StoredTensor("self_attn.sinks", 0)],
        "mlp.router.weight": [StoredTensor("mlp.router.weight")],
        "mlp.router.bias": [StoredTensor("mlp.router.bias")],
        "mlp.experts.linear_fc1.weight": [
            StoredTensor("mlp.experts.gate_up_proj", 1, arrange=_alternate_gate_and_up)
        ],
        "mlp.experts.linear_fc1.bias": [
            StoredTensor("mlp.experts.gate_up_proj_bias", 0, arrange=_alternate_gate_and_up)
        ],
        "mlp.experts.linear_fc2.weight": [
            StoredTensor("mlp.experts.down_proj", 0, arrange=Tensor.t)
        ],
        "mlp.experts.linear_fc2.bias": [StoredTensor("mlp.experts.down_proj_bias")],
    }

    @property
    def output_bias(self) -> bool:
        return self.config.attention_bias

    def settings(self) -> dict[str, Any]:
        from megatron.core.fusions.fused_bias_geglu import quick_gelu

        config = self.config
        alpha = getattr(config, "swiglu_alpha", _QUICK_GELU_ALPHA)
        refuse({f"swiglu_alpha={alpha}": alpha != _QUICK_GELU_ALPHA})
        sizes = {"experts": config.num_local_experts, "columns": config.intermediate_size}
        return {
            **super().settings(),
            **window_settings(config.sliding_window, config.layer_types),
            **expert_settings(config, **sizes, is_sparse=lambda _: True),
            "softmax_type": "learnable",
            "add_qkv_bias": config.attention_bias,
            "add_bias_linear": True,
            "activation_func": quick_gelu,
            "activation_func_clamp_value": getattr(config, "swiglu_limit", 7.0),
            "glu_linear_offset": 1.0,
        }
