"""Turns a training model's layers into decoding ones, for the length of a call."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._attention import Rotation
from ..._override import Overrides
from ...ops import few_rows_linear
from .._versions import patch
from .._view import ModelView
from ._attention import check_attention_settings, is_self_attention, sinks_of, window_of
from ._ddp import whole_parameters
from ._direct import call_layers_directly
from ._hybrid import is_mlp_layer
from ._known import KnownModules, is_autocasting
from ._mixers import recurrent_mixers
from ._moe import Steering, add_steerings
from ._recurrence import is_recurrent
from ._rotary import own_angles_of
from ._settings import check_experts_take_ragged_input
from ._snapshot import Snapshot

# From a layer's number, its rotated query and key, its value, its window and its sinks, to the
# attention's output.
Attend = Callable[[int, Tensor, Tensor, Tensor, int | None, Tensor | None], Tensor]
# From a layer's number and the arguments of its `core_recurrence` to that module's output.
Recur = Callable[..., Tensor]


def check_decodable(view: ModelView) -> None:
    config = view.config
    for mixer in recurrent_mixers(view):
        raise ValueError(f"generation does not support Megatron's {type(mixer).__name__}")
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
        if getattr(core, "hybrid_layer_config_list", None):  # the engine reads the model's config
            raise ValueError("generation does not support hybrid_layer_config_list; use a pattern")
        positions = getattr(core, "position_embedding_type", None)
        if positions not in ("rope", "learned_absolute", "none"):
            raise ValueError(f"generation does not support position_embedding_type={positions!r}")
        for layer in core.decoder.layers:
            attention = getattr(layer, "self_attention", layer)
            if not (is_self_attention(attention) or is_recurrent(attention) or is_mlp_layer(layer)):
                raise ValueError(
                    f"generation does not support the attention layer {type(attention).__name__}"
                )


def cache_entries_per_token(view: ModelView) -> int:
    """How many numbers this rank's layers keep of a token's keys and values."""
    layers = [layer.self_attention for layer in view.attention_layers()]
    return sum(
        own.num_query_groups_per_partition * (own.key_hidden_size + own.val_hidden_size)
        for own in layers
    )


class DecodingModel:
    """All that is changed on the model for decoding. It is worked out once, for many calls.

    Between calls, the model is as the trainer knows it.
    """

    def __init__(self, view: ModelView, *, steers_routers: bool) -> None:
        self._view, self._autocasting = view, is_autocasting(view.device)
        self._snapshot = snapshot = Snapshot(view)
        self._overrides = overrides = Overrides()
        snapshot.watch(vars(view.config))
        overrides.add(view.record, is_decoding=True)
        for module in snapshot.modules:
            overrides.add(module, training=False)
        few_rows_products(view, overrides)
        call_layers_directly(view, KnownModules(view, snapshot), overrides)
        self._attention = _PagedAttention(view)
        replace_attention(view, self._attention, overrides)
        for layer in view.layers():
            if is_recurrent(layer.self_attention):
                forward = functools.partial(self._attention.recur_in, layer.layer_number)
                overrides.add(layer.self_attention.core_recurrence, forward=forward)
        # By their index among the model's MoE layers.
        self.steerings: dict[int, Steering] = (
            add_steerings(view, overrides) if steers_routers else {}
        )
        # Within a call the weights stay as they are, so an adapter fuses its factors only once.
        self._fused_factors = [
            functools.cache(functools.partial(type(own).fused_factors, own))
            for own in view.adapters()
        ]
        for adapter, fused_factors in zip(view.adapters(), self._fused_factors):
            overrides.add(adapter, fused_factors=fused_factors)

    def is_current(self) -> bool:
        """Whether the modules are as they were. Their weights may have changed."""
        return self._snapshot.is_current() and self._autocasting == is_autocasting(
            self._view.device
        )

    def tensors(self) -> list[Tensor]:
        """This rank's parameters and buffers."""
        return self._snapshot.tensors()

    def check_resident(self) -> None:
        self._view.weights.check_whole()
        if self._snapshot.has_empty_parameter():
            self._view.check_resident(training=False)

    @contextlib.contextmanager
    def decoding(self, attend: Attend, recur: Recur) -> Iterator[Callable[[Tensor, int], None]]:
        """No dropout, no autograd, and these in place of each layer's attention or recurrence.

        Yields the function to call before each pass, with each token's position and a bound above
        them all.
        """
        try:
            with (
                torch.no_grad(),
                whole_parameters(self._view.chunks, gather=False),
                self._overrides.applied(),
            ):
                self._attention.attend, self._attention.recur = attend, recur
                yield self._attention.set_positions
        finally:
            self._attention.clear()
            # In C, so that a step's Python calls do not grow with the number of adapters.
            list(map(operator.methodcaller("cache_clear"), self._fused_factors))


class _PagedAttention:
    """What the layers' attention shares during a call."""

    def __init__(self, view: ModelView) -> None:
        self._config = view.config
        self.rotary = [core for core in view.cores if core.position_embedding_type == "rope"]
        # For each chunk, the parts of its table that its layers take.
        self._parts = {
            core: {own_angles_of(layer.self_attention) for layer in core.decoder.layers}
            for core in self.rotary
        }
        self.clear()

    def clear(self) -> None:
        self.attend: Any = None
        self.recur: Any = None
        self.rotations: dict[Any, Rotation] = {}
        self._angles: dict[Any, Tensor] = {}

    def recur_in(self, layer_number: int, *arguments: Any) -> Tensor:
        return self.recur(layer_number, *arguments)

    def set_positions(self, positions: Tensor, longest: int) -> None:
        config = self._config
        for core in self.rotary:
            if core not in self._angles or len(self._angles[core]) < longest:
                self._angles[core] = core.rotary_pos_emb.get_emb(1 << longest.bit_length())
            angles = self._angles[core][positions]
            for part in self._parts[core]:
                self.rotations[core, part] = Rotation(
                    part.of(angles) if part else angles,
                    config.rotary_interleaved,
                    config.params_dtype,
                )


@patch
def few_rows_products(view: ModelView, overrides: Overrides) -> None:
    """Megatron's linear layers go through autograd functions, and a product that is slow for a few
    rows.

    This serves those that keep their `forward`, such as the output layer.
    """
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

    # Without sequence parallelism or autograd, `_forward_impl` does one local product and nothing
    # else.
    if not view.config.sequence_parallel:
        for layer in view.modules():
            is_plain = type(layer) in (ColumnParallelLinear, RowParallelLinear)
            if is_plain and "_forward_impl" not in vars(layer):
                overrides.add(layer, _forward_impl=few_rows_linear)


@patch
def replace_attention(view: ModelView, paged: _PagedAttention, overrides: Overrides) -> None:
    """Megatron's static cache has one length for all sequences, and its RoPE ignores
    `position_ids`.
    """
    config = view.config

    def forward_of(core: Any, layer: Any) -> Callable[..., Tensor]:
        number, attention = layer.layer_number, layer.self_attention.core_attention
        skips_rope = config.no_rope_freq and config.no_rope_freq[number - 1]
        rotates = core in paged.rotary and not skips_rope
        rope = core, own_angles_of(layer.self_attention)
        window, has_sinks = window_of(config, number), sinks_of(attention) is not None

        def forward(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
            if rotates:
                query, key = paged.rotations[rope](query), paged.rotations[rope](key)
            sinks = sinks_of(attention) if has_sinks else None
            return paged.attend(number, query, key, value, window, sinks)

        return forward

    for core in paged.rotary:
        overrides.add(core.rotary_pos_emb, forward=lambda *_, **__: None)
    core_of = {layer: core for core in view.cores for layer in core.decoder.layers}
    for layer in view.attention_layers():
        forward = forward_of(core_of[layer], layer)
        overrides.add(layer.self_attention.core_attention, forward=forward)
