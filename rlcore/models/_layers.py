"""The layers that rlcore builds a decoder from. Its own are right under sequence parallelism."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .._megatron import define_router_gemm, quiet_fallbacks
from .._megatron.build import uses_transformer_engine
from .._megatron.step import CausalAttention


def _replicated(value: Tensor, config: Any) -> nn.Parameter:
    """A parameter that every TP rank holds whole.

    Megatron sums its gradient if each saw only part of the tokens.
    """
    parameter = nn.Parameter(value.to(config.params_dtype))
    parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
    return parameter


class Norm(nn.Module):
    """RMSNorm or LayerNorm, as the config says."""

    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        # The weight is then the scale less 1. The name is Transformer Engine's.
        self.zero_centered_gamma = config.layernorm_zero_centered_gamma
        neutral = 0.0 if self.zero_centered_gamma else 1.0
        self.weight = _replicated(torch.full((hidden_size,), neutral), config)
        self.bias = (
            None
            if config.normalization == "RMSNorm"
            else _replicated(torch.zeros(hidden_size), config)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        # 16 bits would round away most of a small weight beside the 1.
        scale = 1 + self.weight.float() if self.zero_centered_gamma else self.weight
        hidden = hidden.to(scale.dtype)
        if self.bias is None:
            normed = nn.functional.rms_norm(hidden, scale.shape, scale, self.eps)
        else:
            bias = self.bias.to(scale.dtype)
            normed = nn.functional.layer_norm(hidden, scale.shape, scale, bias, self.eps)
        return normed.to(self.weight.dtype)


class ReplicatedLinear(nn.Module):
    """Every TP rank holds it whole. Its weights are zero until they are loaded."""

    def __init__(self, config: Any, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.weight = _replicated(torch.zeros(outputs, inputs, dtype=config.params_dtype), config)
        self.bias = _replicated(torch.zeros(outputs), config) if bias else None

    def forward(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden, self.weight, self.bias)


class ValueHead(nn.Module):
    """One float32 value per token, in place of a `GPTModel`'s `output_layer`.

    The model's embeddings must be untied.

    Starts from the same small weights on every rank. `group` is the tensor-parallel group, by
    default Megatron's.
    """

    out_features = 1
    gather_output = False  # GPTModel asks its output layer

    def __init__(self, config: Any, group: Any = None) -> None:
        super().__init__()
        self._sequence_parallel, self._group = config.sequence_parallel, group
        weight = torch.randn(
            1, config.hidden_size, generator=torch.Generator().manual_seed(0), device="cpu"
        )
        self.weight = _replicated(weight / (config.hidden_size + 1), config)
        self.bias = _replicated(weight.new_zeros(1), config)

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        values = nn.functional.linear(hidden.float(), self.weight.float(), self.bias.float())
        if self._sequence_parallel:
            from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

            values = gather_from_sequence_parallel_region(
                values, tensor_parallel_output_grad=False, group=self._group
            )
        return values, None


def layer_spec(config: Any, vp_stage: int | None = None) -> Any:
    """A `transformer_layer_spec` for `GPTModel` that can pack and do sequence and context
    parallelism.

    For a 16-bit model on CUDA, it has Transformer Engine's layers if that is installed. Otherwise
    it has rlcore's attention and norm: Transformer Engine's fused attention takes no float32.
    """
    use_te = uses_transformer_engine(config.params_dtype)
    with quiet_fallbacks():
        from megatron.core.models.gpt import gpt_layer_specs

        define_router_gemm()
        block = gpt_layer_specs.get_gpt_decoder_block_spec(
            config, use_te, config.normalization, vp_stage=vp_stage
        )
    if not use_te:
        block.layer_norm = Norm
        for layer in block.layer_specs:
            attention = layer.submodules.self_attention.submodules
            layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = Norm
            attention.core_attention = CausalAttention
            if config.qk_layernorm:
                attention.q_layernorm = attention.k_layernorm = Norm
    return block
