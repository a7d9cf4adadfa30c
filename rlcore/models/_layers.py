"""The layers that rlcore builds a decoder from. Its own are right under sequence parallelism."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._distributed import all_reduce_sum, group_rank, group_size, megatron_group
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


class NormOverHeads(Norm):
    """RMSNorm over all of a token's query heads, or key heads, of which a TP rank sees some.

    Each rank holds the whole weight and uses a part. Megatron sums the gradient over the ranks, as
    it does for any `q_layernorm` and `k_layernorm`.
    """

    def __init__(self, config: Any, hidden_size: int, eps: float, heads: int) -> None:
        """`hidden_size` is that of one head, and `heads` counts those of all ranks."""
        super().__init__(config, heads * hidden_size, eps)
        self._group = megatron_group("tensor_model")
        # With more ranks than key heads, neighbours have the same one.
        self._start = group_rank(self._group) * heads // group_size(self._group) * hidden_size

    def forward(self, hidden: Tensor) -> Tensor:
        """[s, b, this rank's heads, d]"""
        own, ranks = hidden.flatten(-2), group_size(self._group)
        if ranks == 1:
            return super().forward(own).view_as(hidden)
        own, weight = own.float(), self.weight.narrow(0, self._start, own.shape[-1]).float()
        mean_square = _SumOverRanks.apply(own.square().mean(-1, keepdim=True), self._group) / ranks
        scale = 1 + weight if self.zero_centered_gamma else weight
        return (own * (mean_square + self.eps).rsqrt() * scale).to(hidden.dtype).view_as(hidden)


class _SumOverRanks(torch.autograd.Function):
    """Each rank uses the sum for its own part of the result, so the gradient is summed too."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return all_reduce_sum(part.clone(memory_format=torch.contiguous_format), group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(gradient, ctx.group), None


class ResidualAdd(nn.Module):
    """In place of Megatron's bias-dropout-add, with a norm or a scale on what is added."""

    def __init__(self, config: Any, norm: type | None, scale: float) -> None:
        super().__init__()
        sizes = {"hidden_size": config.hidden_size, "eps": config.layernorm_epsilon}
        self.norm = None if norm is None else norm(config=config, **sizes)
        self.scale = scale

    def forward(self, training: bool, fused: bool) -> Callable[..., Tensor]:
        """As `get_bias_dropout_add`, it returns the function that adds."""
        from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add

        return functools.partial(self._add, get_bias_dropout_add(training, fused))

    def _add(
        self,
        add: Callable[..., Tensor],
        branch: tuple[Tensor, Tensor | None],
        residual: Tensor,
        dropout: float,
    ) -> Tensor:
        output, bias = branch
        output = output if bias is None else output + bias
        output = output if self.norm is None else self.norm(output)
        return add((output if self.scale == 1 else output * self.scale, None), residual, dropout)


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
