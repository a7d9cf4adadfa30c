"""What a `GPTModel` lacks when it is built without random weights, to be filled from a checkpoint."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ._versions import patch, patch_before


@patch_before((0, 17, 0))
def define_router_gemm() -> None:
    """Without Transformer Engine, the router reads the name `te_general_gemm`, which was never defined."""
    from megatron.core.transformer.moe import moe_utils

    vars(moe_utils).setdefault("te_general_gemm", None)


@patch
def mark_sharded_parameters(model: Any) -> None:
    """Megatron marks sharded parameters only while it draws random weights, and the gradient norm needs the marks."""
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding

    for module in model.modules():
        if not isinstance(module, ColumnParallelLinear | RowParallelLinear | VocabParallelEmbedding):
            continue
        dim = 1 if isinstance(module, RowParallelLinear) else 0
        for parameter in module.parameters(recurse=False):
            if dim < parameter.ndim:  # a row-parallel bias is whole on every rank
                vars(parameter).update(tensor_model_parallel=True, partition_dim=dim, partition_stride=1)


@patch
def reduce_experts_over_tp(model: Any) -> None:
    """Without expert parallelism, DDP does not sum the gradients of experts that each TP rank holds whole."""
    config = model.config
    if config.expert_tensor_parallel_size == config.tensor_model_parallel_size:
        return
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            parameter.allreduce = False  # reduce over the experts' own data-parallel group, which here spans TP


@patch
def set_rotary_frequencies(model: Any, inverse_frequencies: Tensor) -> None:
    """`GPTModel` takes no linear RoPE factor of a checkpoint's kind, and only some of Llama 3's parameters."""
    model.rotary_pos_emb.inv_freq = inverse_frequencies
