"""Fills in the planner's cost model from a model's sizes. docs/reference/packing.md explains it."""

from __future__ import annotations

from typing import Any

from .._attention import is_flash_attention_2
from .._distributed import group_size
from .._megatron import ModelView
from .._megatron.step import cache_entries_per_token, has_part, is_recurrent
from ..batching import CostModel
from ._traits import ProcessorTraits

# What a microbatch costs however small it is, in tokens: it reads the weights, adds to their
# gradients and, on a GPU, waits for its launches.
_MICROBATCH_ON_CPU = 32
_MICROBATCH_ON_GPU = 512
# Attention gets fewer operations a second out of a GPU than a linear layer does.
_ATTENTION_INEFFICIENCY = 1.5
_OWED_BYTES = 4  # of each number in the gradient of a carried key or value


def estimate_costs(
    view: ModelView, traits: ProcessorTraits, max_tokens: int, *, training: bool
) -> CostModel:
    """For this rank's layers, which must have an attention that rlcore knows."""
    config = view.config
    queries = config.num_attention_heads * config.kv_channels
    keys = config.num_query_groups * config.kv_channels
    inner = config.ffn_hidden_size
    if config.num_moe_experts:
        inner = config.moe_router_topk * config.moe_ffn_hidden_size
        inner += config.moe_shared_expert_intermediate_size or 0
    mlp = (3 if config.gated_linear_unit else 2) * inner

    # A layer of a hybrid model has only one of the two parts. A stage without any gets one layer.
    attention = 2 * queries + 2 * keys
    parts = [
        (_mixer_width(layer, attention), mlp if has_part(layer, "mlp") else 0)
        for layer in view.layers()
    ]
    parts = [each for each in parts if any(each)]
    attending = len(view.attention_layers()) if parts else 1
    parts = parts or [(attention, mlp)]

    # A token takes one multiply-add for each weight, and a pair two for each query channel.
    weights = config.hidden_size * sum(map(sum, parts))
    pair = 2 * queries * attending
    # The numbers that each layer keeps of a token for its backward, at least.
    activations = [sum(2 * config.hidden_size + width for width in own if width) for own in parts]
    carried, owed = _carried_memory(view, traits, max_tokens, activations, training)
    return CostModel(
        microbatch=_MICROBATCH_ON_CPU if view.device.type == "cpu" else _MICROBATCH_ON_GPU,
        pair=_ATTENTION_INEFFICIENCY * pair / weights,
        carried=carried,
        owed=owed,
        flash_attention_2=is_flash_attention_2(),
    )


def _mixer_width(layer: Any, of_attention: int) -> int:
    """The outputs of its first projection and the inputs of its last."""
    if not has_part(layer, "self_attention"):
        return 0
    if not is_recurrent(layer.self_attention):
        return of_attention
    sizes = layer.self_attention.sizes
    return sizes.key_heads * (sum(sizes.rows.values()) + sizes.rows["v"])


def _carried_memory(
    view: ModelView, traits: ProcessorTraits, max_tokens: int, by_layer: list[int], training: bool
) -> tuple[float, float]:
    """The bytes that a carried position holds, and those of its gradient alone, each over the bytes
    of a computed position.

    A microbatch of whole rows has few scored tokens, and one of their tails has little else. So
    the head's cached logits count on both sides.
    """
    config, layers, per_layer = view.config, len(view.layers()), max(by_layer)
    size = config.params_dtype.itemsize
    # In the numbers of a whole layer. Each context-parallel rank holds all carried positions.
    entries = cache_entries_per_token(view) * group_size(view.tp) * group_size(view.cp)
    if not training:
        return entries / per_layer, entries / per_layer  # a pass holds the keys that it keeps

    if config.recompute_granularity == "full":
        # Each layer's input, and one layer's activations and their gradients.
        computed = size * (layers * config.hidden_size + 2 * per_layer)
        carried = entries * (size + _OWED_BYTES)
    else:
        computed = size * sum(by_layer)
        carried = entries * (2 * size + _OWED_BYTES)  # a reader keeps a copy for its backward
    logits = 0.0
    if view.is_last_stage and not view.has_value_head:
        ranks = group_size(view.tp) * group_size(view.cp)
        logits = min(size * view.vocab_size, traits.cache_bytes * ranks / max_tokens)
    return (carried + logits) / (computed + logits), entries * _OWED_BYTES / computed
