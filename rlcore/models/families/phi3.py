"""Phi-3 and Phi-4: one tensor for q, k and v, and one for gate and up."""

from __future__ import annotations

from typing import Any, ClassVar

from .._family import Family, StoredTensor, TensorNames, refuse, window_settings


class Phi3(Family):
    model_type = "phi3"
    class_name = "Phi3"
    partial_rotary = True
    adapts_fused = True
    tensors: ClassVar[TensorNames] = {
        **Family.tensors,
        "self_attention.linear_qkv.weight": [StoredTensor("self_attn.qkv_proj.weight", 0)],
        "mlp.linear_fc1.weight": [StoredTensor("mlp.gate_up_proj.weight", 0)],
    }

    def settings(self) -> dict[str, Any]:
        # Megatron's `hidden_dropout` would drop from the embeddings too.
        refuse({f"resid_pdrop={self.config.resid_pdrop}": self.config.resid_pdrop})
        return super().settings() | window_settings(self.config.sliding_window)
