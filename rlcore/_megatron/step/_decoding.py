"""Turns a training model's layers into decoding ones, for the length of a call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from ..._attention import Rotation
from ..._distributed import group_size
from ..._override import override
from ...ops import few_rows_linear
from .._versions import patch
from .._view import ModelView
from ._attention import check_attention_settings, is_self_attention, sinks_of, window_of
from ._settings import check_experts_take_ragged_input

# From a layer's number, its rotated query and key, its value, its window and its sinks, to the
# attention's output.
Attend = Callable[[int, Tensor, Tensor, Tensor, int | None, Tensor | None], Tensor]


def check_decodable(view: ModelView) -> None:
    config = view.config
    check_attention_settings(config)
    check_experts_take_ragged_input(view)
    for name in (
        "mtp_num_layers",
        "fp8",
        "fp4",
        "moe_expert_capacity_factor",
        "apply_query_key_layer_scaling",
    ):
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
                raise ValueError(
                    f"generation does not support the attention layer {type(attention).__name__}"
                )


def cache_entries_per_token(view: ModelView) -> int:
    """How many numbers this rank's layers keep of a token's keys and values."""
    layers = [layer.self_attention for layer in view.layers()]
    return sum(
        own.num_query_groups_per_partition * (own.key_hidden_size + own.val_hidden_size)
        for own in layers
    )


@patch
@contextlib.contextmanager
def few_rows_products(view: ModelView) -> Iterator[None]:
    """Megatron's linear layers go through autograd functions, and a product that is slow for a few
    rows.
    """
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

    with contextlib.ExitStack() as stack:
        # Without sequence parallelism or autograd, `_forward_impl` does one local product and
        # nothing else.
        if not view.config.sequence_parallel:
            for layer in view.modules():
                if type(layer) in (ColumnParallelLinear, RowParallelLinear):
                    stack.enter_context(override(layer, _forward_impl=few_rows_linear))
        # On one rank, the same holds for the whole `forward` of a linear layer in the decoder.
        in_decoders = [layer for core in view.cores for layer in core.decoder.modules()]
        for layer in in_decoders:
            if (
                "_forward_impl" in vars(layer)
                and "forward" not in vars(layer)
                and group_size(layer.tp_group) == 1
            ):
                weight, bias = layer.weight, layer.bias
                added, returned = (None, bias) if layer.skip_bias_add else (bias, None)
                stack.enter_context(
                    override(
                        layer, forward=functools.partial(_local_linear, weight, added, returned)
                    )
                )
        yield


def _local_linear(
    weight: Tensor, added: Tensor | None, returned: Tensor | None, x: Tensor
) -> tuple[Tensor, Any]:
    return few_rows_linear(x, weight, added), returned


@patch
@contextlib.contextmanager
def replace_attention(view: ModelView, attend: Attend) -> Iterator[Callable[[Tensor, int], None]]:
    """Megatron's static cache has one length for all sequences, and its RoPE ignores
    `position_ids`.

    Yields the function to call before each pass, with each token's position and a bound above them
    all.
    """
    config = view.config
    rotary = [core for core in view.cores if core.position_embedding_type == "rope"]
    rotations: dict[Any, Rotation] = {}

    @functools.lru_cache(maxsize=len(rotary))
    def angles(core: Any, length: int) -> Tensor:
        return core.rotary_pos_emb.get_emb(length)

    def set_positions(positions: Tensor, longest: int) -> None:
        for core in rotary:
            table = angles(core, 1 << longest.bit_length())
            rotations[core] = Rotation(
                table[positions], config.rotary_interleaved, config.params_dtype
            )

    def forward_of(core: Any, layer: Any) -> Callable[..., Tensor]:
        number = layer.layer_number
        skips_rope = config.no_rope_freq and config.no_rope_freq[number - 1]
        window, sinks = window_of(config, number), sinks_of(layer.self_attention.core_attention)

        def forward(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
            if core in rotations and not skips_rope:
                query, key = rotations[core](query), rotations[core](key)
            return attend(number, query, key, value, window, sinks)

        return forward

    with contextlib.ExitStack() as stack:
        for core in rotary:
            stack.enter_context(override(core.rotary_pos_emb, forward=lambda *_, **__: None))
        for core in view.cores:
            for layer in core.decoder.layers:
                stack.enter_context(
                    override(layer.self_attention.core_attention, forward=forward_of(core, layer))
                )
        yield set_positions
