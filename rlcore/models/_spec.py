"""Which modules Megatron builds a decoder from."""

from __future__ import annotations

from typing import Any

from .._megatron import CausalAttention, define_router_gemm, quiet_fallbacks, uses_transformer_engine
from ._family import Family
from ._layers import Norm


def layer_spec(config: Any, vp_stage: int | None = None) -> Any:
    """A `transformer_layer_spec` for `GPTModel` that can pack and do sequence and context parallelism.

    For a 16-bit model on CUDA, it has Transformer Engine's layers if that is installed. Otherwise it has rlcore's
    attention and norm: Transformer Engine's fused attention takes no float32.
    """
    use_te = uses_transformer_engine(config.params_dtype)
    with quiet_fallbacks():
        from megatron.core.models.gpt import gpt_layer_specs

        define_router_gemm()
        block = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_te, config.normalization, vp_stage=vp_stage)
    if not use_te:
        block.layer_norm = Norm
        for layer in block.layer_specs:
            attention = layer.submodules.self_attention.submodules
            layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = Norm
            attention.core_attention = CausalAttention
            if config.qk_layernorm:
                attention.q_layernorm = attention.k_layernorm = Norm
    return block


def family_spec(family: Family, config: Any, vp_stage: int | None) -> Any:
    block = layer_spec(config, vp_stage)
    for layer in {id(layer): layer.submodules for layer in block.layer_specs}.values():  # layers share their specs
        # Transformer Engine's attention takes windows and sinks only with some kernels, and not with its usual CP.
        if config.window_size or config.softmax_type != "vanilla":
            layer.self_attention.submodules.core_attention = CausalAttention
        family.edit_layer(layer, config)
    return block
