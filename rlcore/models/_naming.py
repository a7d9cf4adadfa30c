"""Which part of which Hugging Face tensor each local parameter holds. Loading and exporting both read this."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._distributed import Group, group_rank, group_size
from .._megatron import ModelView, adapters

_REPLICATED = {
    "input_layernorm.weight": "input_layernorm.weight",
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "mlp.router.weight": "mlp.gate.weight",
}
_MLP = re.compile(
    r"mlp\.(?:experts\.(?:local_experts\.(?P<sequential_expert>\d+)\.)?)?"
    r"linear_fc(?P<layer>[12])\.weight(?P<grouped_expert>\d*)"
)


@dataclass(frozen=True)
class Piece:
    name: str
    view: Tensor  # shares the parameter's memory
    shape: tuple[int, ...]  # of the view, laid out as Hugging Face does
    group: Group = None  # the ranks that hold its equal slices along `dim`, in order
    dim: int = 0
    unpadded: int | None = None  # the true size along `dim`
    expert: int | None = None  # this rank's index of it; `name` then has {} for the global one
    adapter: Callable[[], Tensor] | None = None  # computes what an adapter adds to it, in float32 and in `shape`

    def value(self) -> Tensor:
        """In `shape`, with its adapter merged. It may share the parameter's memory."""
        stored = self.view.reshape(self.shape)
        return stored if self.adapter is None else (stored + self.adapter()).to(stored.dtype)

    @property
    def whole_shape(self) -> list[int]:
        shape = list(self.shape)
        shape[self.dim] = self.unpadded or shape[self.dim] * group_size(self.group)
        return shape


def expert_name(piece: Piece, view: ModelView) -> str:
    if piece.expert is None:
        return piece.name
    ep_rank = group_rank(view.groups.ep)
    return piece.name.format(ep_rank * view.config.num_moe_experts // group_size(view.groups.ep) + piece.expert)


def _piece(name: str, value: Tensor, group: Group = None, **options: Any) -> Piece:
    return Piece(name, value, tuple(value.shape), group, **options)


def local_pieces(view: ModelView) -> Iterator[Piece]:
    """An adapter is no piece of its own, but part of the one that it adds to."""
    own = adapters(view)
    deltas = {
        f"{adapter.prefix}{name}.weight": functools.partial(adapter.delta, name)
        for adapter in own
        for name in adapter.sizes
        if adapter.enabled
    }
    for piece in _base_pieces(view, skipped={id(factor) for adapter in own for factor in adapter.parameters()}):
        yield dataclasses.replace(piece, adapter=deltas[piece.name]) if piece.name in deltas else piece


def _base_pieces(view: ModelView, skipped: set[int]) -> Iterator[Piece]:
    for core in view.cores:
        for name, parameter in core.named_parameters(remove_duplicate=False):  # a shared one has two names
            if id(parameter) in skipped:
                continue
            value = parameter.detach()
            if layer := re.fullmatch(r"decoder\.layers\.(?P<index>\d+)\.(?P<rest>.+)", name):
                number = core.decoder.layers[int(layer["index"])].layer_number - 1
                yield from _layer_pieces(f"model.layers.{number}.", layer["rest"], value, view)
            elif name == "embedding.word_embeddings.weight":
                yield _vocabulary_piece("model.embed_tokens.weight", value, view)
            elif name == "decoder.final_layernorm.weight":
                yield _piece("model.norm.weight", value)
            elif name in ("output_layer.weight", "output_layer.bias") and view.has_value_head:
                yield _piece(name.replace("output_layer", "score"), value)
            elif name == "output_layer.weight":
                yield _vocabulary_piece("lm_head.weight", value, view)
            else:
                raise ValueError(f"the parameter {name!r} has no Hugging Face name")


def _check_rows(name: str, value: Tensor, wanted: int, view: ModelView) -> None:
    """A layer that the user replaced may be sharded in another way, or not at all."""
    if (rows := len(value) * group_size(view.tp)) != wanted:
        raise ValueError(f"{name!r} would have {rows} rows, but the model's sizes imply {wanted}")


def _vocabulary_piece(name: str, value: Tensor, view: ModelView) -> Piece:
    unpadded = view.vocab_size
    _check_rows(name, value, getattr(view.cores[0], "vocab_size", unpadded), view)
    return _piece(name, value, view.tp, unpadded=unpadded)


def _layer_pieces(prefix: str, name: str, value: Tensor, view: ModelView) -> Iterator[Piece]:
    config = view.config
    if name in _REPLICATED:
        yield _piece(prefix + _REPLICATED[name], value)
    elif name == "self_attention.linear_proj.weight":
        yield _piece(prefix + "self_attn.o_proj.weight", value, view.tp, dim=1)
    elif name in ("self_attention.linear_qkv.weight", "self_attention.linear_qkv.bias"):
        if config.num_query_groups % group_size(view.tp):
            raise ValueError(f"the model's {config.num_query_groups} key-value heads are not divisible by tp")
        # Megatron stores each key-value head next to its queries.
        sizes = [heads * config.kv_channels for heads in (config.num_attention_heads // config.num_query_groups, 1, 1)]
        _check_rows(prefix + name, value, sum(sizes) * config.num_query_groups, view)
        for letter, part in zip("qkv", value.unflatten(0, (-1, sum(sizes))).split(sizes, 1)):
            shape = (part.shape[0] * part.shape[1], *part.shape[2:])
            yield Piece(f"{prefix}self_attn.{letter}_proj.{name.rpartition('.')[2]}", part, shape, view.tp)
    elif mlp := _MLP.fullmatch(name):
        index = mlp["sequential_expert"] or mlp["grouped_expert"]
        if ".experts." in name and not index:
            raise ValueError(f"the parameter {prefix + name!r} holds several experts, and has no Hugging Face name")
        expert = int(index) if index else None
        prefix += "mlp." if expert is None else "mlp.experts.{}."
        group = view.tp if expert is None else view.groups.expt_tp
        if mlp["layer"] == "2":
            yield _piece(prefix + "down_proj.weight", value, group, dim=1, expert=expert)
        else:
            for half, part in zip(("gate", "up"), value.chunk(2)):
                yield _piece(f"{prefix}{half}_proj.weight", part, group, expert=expert)
    else:
        raise ValueError(f"the parameter {prefix + name!r} has no Hugging Face name")
