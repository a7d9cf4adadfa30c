"""Decoder layers as plain calls of torch, for passes without autograd or dropout.

Each function here returns a stand-in for a module's `forward`, or None if it does not know the
module exactly. Weights are looked up in every call, so a stand-in never has an old one.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from types import NoneType
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import silu

from ..._distributed import group_size
from ..._override import Overrides
from ...ops import few_rows_linear, few_rows_rms_norm
from .._versions import patch
from .._view import ModelView
from . import _known
from ._known import KnownModules

Forward = Callable[..., Any]

# Those of a `TransformerLayer` that a model without cross-attention has no use for.
_IDLE_CHILDREN = {
    "pre_cross_attn_layernorm": _known.IDENTITY,
    "cross_attention": _known.IDENTITY,
    "cross_attn_bda": _known.IDENTITY_FUNCTION,
}
_CHILDREN = {"input_layernorm", "self_attention", "pre_mlp_layernorm", "mlp", *_IDLE_CHILDREN}
_RESIDUAL_ADDS = {"self_attn_bda", "mlp_bda"}  # Megatron's are functions, and rlcore's modules


@patch
def call_layers_directly(view: ModelView, known: KnownModules, overrides: Overrides) -> None:
    """Megatron's and Transformer Engine's modules make over 2,000 Python calls a layer, and a
    decoding pass would wait for them.

    Any module that is not known keeps its own `forward`, and every hook still runs.
    """
    direct = _Direct(known, overrides)
    for core in view.cores:
        direct.replace_within(core.decoder)


class _Direct:
    def __init__(self, known: KnownModules, overrides: Overrides) -> None:
        self._known, self._read, self._overrides = known, known.read, overrides

    def replace_within(self, module: nn.Module) -> None:
        """For a module that Megatron's or the user's code calls."""
        if forward := self._layer(module):
            self._overrides.add(module, forward=forward)
        elif forward := self._linear(module) or self._norm(module):
            self._overrides.add(module, forward=_for_plain_calls(forward, module.forward))
        else:
            for child in module.children():
                self.replace_within(child)

    def _callee(self, module: nn.Module | None) -> Forward | None:
        """What a stand-in calls in place of a norm or a linear layer. None for an identity."""
        if module is None or self._known.can_skip(module, _known.IDENTITY):
            return None
        if not self._known.has_hooks(module) and (
            forward := self._linear(module) or self._norm(module)
        ):
            return forward
        self.replace_within(module)
        return module

    def _layer(self, layer: Any) -> Forward | None:
        known = self._known
        if not (
            known.is_one_of(layer, _known.LAYER)
            and layer._modules.keys() - _RESIDUAL_ADDS == _CHILDREN
            and all(known.can_skip(getattr(layer, x), kind) for x, kind in _IDLE_CHILDREN.items())
            and (add := self._residual_add(layer, "self_attn_bda"))
            and (attention := self._attention(layer.self_attention))
        ):
            return None
        norm = self._callee(layer.input_layernorm)
        dtype, own_forward = layer.config.params_dtype, layer.forward
        second_half = self._swiglu_half(layer)
        if second_half is None:  # experts, or another activation
            second_half = layer._forward_mlp
            self.replace_within(layer.pre_mlp_layernorm)
            self.replace_within(layer.mlp)

        def forward(hidden_states: Tensor, *args: Any, **options: Any) -> Any:
            has_extras = args or not set(map(type, options.values())) <= {NoneType}
            if has_extras or hidden_states.dtype != dtype:  # from a hook or a subclass of the model
                return own_forward(hidden_states, *args, **options)
            output, bias = attention(hidden_states if norm is None else norm(hidden_states))
            return second_half(add(hidden_states, output if bias is None else output + bias)), None

        return forward

    def _residual_add(self, layer: Any, name: str) -> Forward | None:
        """From the residual stream and a branch's output, with its bias, to their sum."""
        from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add

        if self._read(layer, name) is get_bias_dropout_add:
            return operator.add
        module = layer._modules.get(name)
        if not self._known.can_skip(module, _known.OWN_RESIDUAL_ADD):
            return None
        norm, scale = self._callee(module.norm), self._read(module, "scale")

        def add(residual: Tensor, output: Tensor) -> Tensor:
            output = output if norm is None else norm(output)
            return residual + (output if scale == 1 else output * scale)

        return add

    def _attention(self, attention: Any) -> Forward | None:
        """RoPE is left to `core_attention`, which `replace_attention` stands in for."""
        if not self._known.can_skip(attention, _known.ATTENTION):
            return None
        if attention.config.num_query_groups < self._read(attention, "world_size"):
            return None  # ranks exchange their parts of a key head
        groups = self._read(attention, "num_query_groups_per_partition")
        heads = self._read(attention, "num_attention_heads_per_partition")
        size = self._read(attention, "hidden_size_per_attention_head")
        widths = [heads // groups * size, size, size]
        qkv, projection = self._callee(attention.linear_qkv), self._callee(attention.linear_proj)
        query_norm = self._callee(attention.q_layernorm)
        key_norm = self._callee(attention.k_layernorm)
        if qkv is None or projection is None:
            return None
        core = attention.core_attention
        core_has_hooks = self._known.has_hooks(core)
        options = {
            "attn_mask_type": self._read(attention, "attn_mask_type"),
            "attention_bias": None,
            "packed_seq_params": None,
        }

        def forward(hidden: Tensor) -> Any:
            mixed, _ = qkv(hidden)
            tokens, batch, _ = mixed.shape
            query, key, value = mixed.view(tokens, batch, groups, -1).split_with_sizes(widths, 3)
            query = query.reshape(tokens, batch, heads, size)
            if query_norm is not None:
                query = query_norm(query)
            if key_norm is not None:
                key = key_norm(key)
            if core_has_hooks:
                return projection(core(query, key, value, None, **options))
            return projection(core.forward(query, key, value))

        return forward

    def _swiglu_half(self, layer: Any) -> Forward | None:
        """From the attention's residual sum to the layer's output."""
        mlp = layer.mlp
        if not (
            self._known.can_skip(mlp, _known.MLP)
            and (add := self._residual_add(layer, "mlp_bda"))
            and self._read(mlp, "activation_func") is silu
            and _is_plain_swiglu(mlp.config)
        ):
            return None
        norm = self._callee(layer.pre_mlp_layernorm)
        up, down = self._callee(mlp.linear_fc1), self._callee(mlp.linear_fc2)
        if up is None or down is None:
            return None

        def forward(hidden: Tensor) -> Tensor:
            both, bias = up(hidden if norm is None else norm(hidden))
            gate, linear = (both if bias is None else both + bias).chunk(2, -1)
            output, bias = down(silu(gate).mul_(linear))
            return add(hidden, output if bias is None else output + bias)

        return forward

    def _norm(self, norm: Any) -> Forward | None:
        is_rms_norm = self._known.is_one_of(norm, _known.TE_RMS_NORM) or (
            self._known.is_one_of(norm, _known.OWN_NORM) and norm.bias is None
        )
        return self._rms_norm(norm, "weight") if is_rms_norm else None

    def _rms_norm(self, module: Any, name: str) -> Forward | None:
        parameters, eps = module._parameters, self._read(module, "eps")
        if self._read(module, "zero_centered_gamma") or eps is None or name not in parameters:
            return None
        return lambda hidden: few_rows_rms_norm(hidden, parameters[name], eps)

    def _linear(self, layer: Any) -> Forward | None:
        read, is_one_of = functools.partial(self._read, layer), self._known.is_one_of
        if is_one_of(layer, _known.COLUMN, _known.ROW):
            is_row = is_one_of(layer, _known.ROW)
            if read("gather_output") or (is_row and not read("input_is_parallel")):
                return None
            mode = None if read("explicit_expert_comm") else "row" if is_row else "column"
            has_bias, returns_bias = layer.bias is not None, read("skip_bias_add")
        elif is_one_of(layer, _known.TE_COLUMN, _known.TE_NORM_COLUMN, _known.TE_ROW):
            mode = read("parallel_mode")
            has_bias, returns_bias = read("use_bias"), read("te_return_bias")
        else:
            return None
        parameters = layer._parameters
        if parameters.get("weight") is None or (has_bias and "bias" not in parameters):
            return None  # a hook computes it
        gather, reduce = _collectives(mode, read("sequence_parallel"), read("tp_group"))
        linear = _parallel_linear(parameters, has_bias, returns_bias, gather, reduce)
        return (
            self._after_norm(layer, linear) if is_one_of(layer, _known.TE_NORM_COLUMN) else linear
        )

    def _after_norm(self, layer: Any, linear: Forward) -> Forward | None:
        read = functools.partial(self._read, layer)
        norm = self._rms_norm(layer, "layer_norm_weight")
        if (
            not norm
            or read("normalization") != "RMSNorm"
            or read("return_layernorm_output_gathered")
        ):
            return None
        returns_normed = read("return_layernorm_output")  # for an adapter

        def forward(hidden: Tensor) -> Any:
            normed = norm(hidden)
            output, bias = linear(normed)
            if not returns_normed:
                return output, bias
            return ((output, normed), None) if bias is None else (output, bias, normed)

        return forward


def _for_plain_calls(direct: Forward, own: Forward) -> Forward:
    """A stand-in takes only the hidden states, by position. Any other call is the module's."""

    def forward(*args: Any, **options: Any) -> Any:
        return own(*args, **options) if options or len(args) != 1 else direct(*args)

    return forward


def _is_plain_swiglu(config: Any) -> bool:
    return (
        config.activation_func is silu
        and config.gated_linear_unit
        and not config.glu_linear_offset
        and config.activation_func_clamp_value is None
        and getattr(config, "activation_func_tanh_clamp_scale", None) is None
    )


def _collectives(
    mode: str | None, sequence_parallel: bool, group: Any
) -> tuple[Forward | None, Forward | None]:
    """What a linear layer does to its input, and to its product."""
    from megatron.core import tensor_parallel as tp

    if mode is None or group_size(group) == 1:
        return None, None
    if mode == "column":
        gather = functools.partial(tp.gather_from_sequence_parallel_region, group=group)
        return gather if sequence_parallel else None, None
    if sequence_parallel:
        return None, functools.partial(tp.reduce_scatter_to_sequence_parallel_region, group=group)
    return None, functools.partial(tp.reduce_from_tensor_model_parallel_region, group=group)


def _parallel_linear(
    parameters: dict[str, Tensor],
    has_bias: bool,
    returns_bias: bool,
    gather: Forward | None,
    reduce: Forward | None,
) -> Forward:
    def forward(hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        bias = parameters["bias"] if has_bias else None
        added, returned = (None, bias) if returns_bias else (bias, None)
        if reduce is None:
            hidden = hidden if gather is None else gather(hidden)
            return few_rows_linear(hidden, parameters["weight"], added), returned
        output = reduce(few_rows_linear(hidden, parameters["weight"]))
        return output if added is None else output + added, returned

    return forward
