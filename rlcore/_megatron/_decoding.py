"""Turns a training model's layers into decoding ones, for the length of a pass."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from .._attention import Rotation
from .._override import override
from ..ops import few_rows_linear
from ._settings import check_experts_take_ragged_input, check_plain_attention, is_self_attention
from ._versions import patch
from ._view import ModelView

# From a layer's number and its rotated query, key and value, to the attention's output.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def check_decodable(view: ModelView) -> None:
    config = view.config
    check_plain_attention(config)
    check_experts_take_ragged_input(view)
    for name in ("mtp_num_layers", "fp8", "fp4", "moe_expert_capacity_factor", "apply_query_key_layer_scaling"):
        if getattr(config, name, None):
            raise ValueError(f"generation does not support {name}")
    if view.is_last_stage and view.has_value_head:
        raise ValueError("a model with a value head cannot generate")
    for core in view.cores:
        positions = getattr(core, "position_embedding_type", None)
        if positions not in ("rope", "learned_absolute", "none"):
            raise ValueError(f"generation does not support position_embedding_type={positions!r}")
        for layer in core.decoder.layers:
            attention = getattr(layer, "self_attention", layer)
            if not is_self_attention(attention):
                raise ValueError(f"generation does not support the attention layer {type(attention).__name__}")


def plain_linears(view: ModelView) -> list[Any]:
    """The layers that, without autograd, do one local product and nothing else in `_forward_impl`."""
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

    if view.config.sequence_parallel:
        return []
    return [layer for layer in view.modules() if type(layer) in (ColumnParallelLinear, RowParallelLinear)]


@patch
@contextlib.contextmanager
def few_rows_products(linears: list[Any]) -> Iterator[None]:
    """Megatron's linear layers go through an autograd function, and a product that is slow for a few rows."""
    with contextlib.ExitStack() as stack:
        for linear in linears:
            stack.enter_context(override(linear, _forward_impl=few_rows_linear))
        yield


@patch
@contextlib.contextmanager
def replace_attention(view: ModelView, attend: Attend, positions: Tensor, longest: int) -> Iterator[None]:
    """Megatron's static cache has one length for all sequences, and its RoPE ignores `position_ids`.

    `positions` holds each token's, all below `longest`.
    """
    config = view.config

    def forward(
        number: int, rotate: Rotation | None, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        if rotate is not None:
            query, key = rotate(query), rotate(key)
        return attend(number, query, key, value)

    with contextlib.ExitStack() as stack:
        for core in view.cores:
            rotation = None
            if core.position_embedding_type == "rope":
                angles = core.rotary_pos_emb.get_emb(max(1, longest))[positions]
                rotation = Rotation(angles, config.rotary_interleaved, config.params_dtype)
                stack.enter_context(override(core.rotary_pos_emb, forward=lambda *_, **__: None))
            for layer in core.decoder.layers:
                number = layer.layer_number
                skips_rope = config.no_rope_freq and config.no_rope_freq[number - 1]
                own = functools.partial(forward, number, None if skips_rope else rotation)
                stack.enter_context(override(layer.self_attention.core_attention, forward=own))
        yield
