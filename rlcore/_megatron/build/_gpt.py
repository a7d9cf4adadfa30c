"""What a `GPTModel` lacks when it is built to be filled from a checkpoint, and the place for an
adapter.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from .._versions import patch

# A key in checkpoints' manifests. Under other words, a stored value would no longer be compared.
YARN_FACTOR_KEY = "YaRN's attention factor"


@patch
def mark_sharded_parameters(model: Any) -> None:
    """Megatron marks sharded parameters only while it draws random weights, and the gradient norm
    needs the marks.
    """
    from megatron.core.tensor_parallel import (
        ColumnParallelLinear,
        RowParallelLinear,
        VocabParallelEmbedding,
    )

    for module in model.modules():
        if not isinstance(
            module, ColumnParallelLinear | RowParallelLinear | VocabParallelEmbedding
        ):
            continue
        dim = 1 if isinstance(module, RowParallelLinear) else 0
        for parameter in module.parameters(recurse=False):
            if dim < parameter.ndim:  # a row-parallel bias is whole on every rank
                vars(parameter).update(
                    tensor_model_parallel=True, partition_dim=dim, partition_stride=1
                )


@patch
def reduce_experts_over_tp(model: Any) -> None:
    """Without expert parallelism, DDP does not sum the gradients of experts that each TP rank holds
    whole.

    With or without it, the bias of such an expert's second layer is marked for one more sum, over
    TP.
    """
    config = model.config
    if config.expert_tensor_parallel_size == config.tensor_model_parallel_size:
        return
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            # Reduce over the experts' own data-parallel group, which here spans TP.
            parameter.allreduce = False
            parameter.sequence_parallel = False


@patch
def skip_collectives_of_whole_experts(model: Any) -> None:
    """Without expert parallelism, an expert's output is a view from a sum over one rank.

    Adding its bias then fails.
    """
    from megatron.core.tensor_parallel import RowParallelLinear

    if model.config.expert_tensor_parallel_size != 1:
        return
    for module in model.modules():
        if isinstance(module, RowParallelLinear) and module.is_expert:
            module.explicit_expert_comm = True


@patch
def set_rotary_frequencies(model: Any, inverse_frequencies: Tensor) -> None:
    """`GPTModel` takes only some of the parameters of a checkpoint's RoPE.

    Fewer frequencies rotate fewer columns.
    """
    model.rotary_pos_emb.inv_freq = inverse_frequencies


@patch
def scale_rotated_columns(core_attention: Any, width: int, factor: float) -> None:
    """YaRN scales the rotated columns of queries and keys.

    Megatron takes no given factor, and its fused RoPE none.

    Scaling the queries twice gives the same scores.
    """
    core_attention.checkpoint_settings = {YARN_FACTOR_KEY: round(factor, 6)}
    core_attention.register_forward_pre_hook(functools.partial(_scale_queries, width, factor**2))


def _scale_queries(
    width: int, factor: float, _module: Any, arguments: tuple[Any, ...]
) -> tuple[Any, ...]:
    query, *others = arguments
    if width == query.shape[-1]:
        return query * factor, *others
    return torch.cat([query[..., :width] * factor, query[..., width:]], -1), *others


@patch
def set_bias(linear: type, bias: bool) -> type:
    """For a layer spec: the same linear layer, with or without a bias.

    `add_bias_linear` decides for all at once.
    """
    return with_options(linear, bias=bias)


def with_options(module: type, **options: Any) -> type:
    """For a layer spec: the same module, built with these arguments whatever Megatron passes."""

    class Builder:  # Megatron would not call a function
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            return module(*args, **kwargs | options)

    return Builder


@patch
def remove_norm(layer: Any, *, before: str) -> None:
    """From a layer spec, the norm before the "attention" or the "mlp".

    Transformer Engine has it inside the linear layer that follows.
    """
    from megatron.core.transformer.identity_op import IdentityOp

    if before == "attention":
        layer.input_layernorm = IdentityOp
        parts, name = layer.self_attention.submodules, "linear_qkv"
    else:
        layer.pre_mlp_layernorm = IdentityOp
        # Later versions of Megatron have a partial in place of the MLP's spec.
        is_partial = isinstance(layer.mlp, functools.partial)
        parts = layer.mlp.keywords["submodules"] if is_partial else layer.mlp.submodules
        name = "linear_fc1"
    linear = getattr(parts, name, None)  # experts have none here
    if getattr(linear, "__name__", None) == "TELayerNormColumnParallelLinear":
        from megatron.core.extensions.transformer_engine import TEColumnParallelLinear

        setattr(parts, name, TEColumnParallelLinear)


@patch
def in_16_bits(model: Any) -> Any:
    """`Float16Module` rounds the routers' expert bias, which they only later make float32 again."""
    from megatron.core.transformer.module import Float16Module

    routers = [
        module for module in model.modules() if getattr(module, "expert_bias", None) is not None
    ]
    biases = [router.expert_bias for router in routers]
    wrapped = Float16Module(model.config, model)
    for router, bias in zip(routers, biases):
        router.expert_bias = bias
    return wrapped


@patch
def attach_adapter(parent: Any, attribute: str, adapter: nn.Module) -> None:
    """Wrapping a layer would rename its parameters, so the adapter is its sibling, and a forward
    hook calls it.

    `adapter(input, output)` returns the layer's new output. A layer with a fused norm is made to
    return the norm's output, which is the projection's input.
    """
    layer = getattr(parent, attribute)
    parent.add_module(f"{attribute}_lora", adapter.train(parent.training))
    if hasattr(layer, "return_layernorm_output"):
        layer.return_layernorm_output = True
    layer.register_forward_hook(functools.partial(_call_adapter, adapter), prepend=True)


def _call_adapter(
    adapter: Any, layer: Any, inputs: tuple[Tensor], result: tuple[Any, ...]
) -> tuple[Tensor, Any]:
    if not getattr(layer, "return_layernorm_output", False):
        (layer_input,), (output, bias) = inputs, result
    elif len(result) == 3:
        output, bias, layer_input = result
    else:  # Megatron takes Transformer Engine's pair for the output
        (output, layer_input), bias = result
    return adapter(layer_input, output) if adapter.enabled else output, bias
