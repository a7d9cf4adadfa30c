"""Which part of which Hugging Face tensor each local parameter holds.

Loading and exporting both read this.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..._distributed import Group, group_rank, group_size
from ..._megatron import ModelView
from ..._megatron.step import check_not_hybrid
from .._family import Family, StoredTensor, TensorNames

EMBEDDING, LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"

_LAYER = re.compile(r"decoder\.layers\.(?P<index>\d+)\.(?P<rest>.+)")
_STORED_LAYER = re.compile(r"model\.layers\.(?P<index>\d+)\.")
_EXPERT = re.compile(
    r"mlp\.experts\.(?:local_experts\.(?P<sequential>\d+)\.)?(?P<parameter>linear_fc\d\.(?:weight|bias))(?P<grouped>\d*)"
)


class Stack(NamedTuple):
    """The tensor in which transformers holds all experts: [experts, parts x a piece's
    rows, ...].
    """

    name: str
    part: int
    parts: int
    always: bool  # whether files too hold only the stack


class Fused(NamedTuple):
    """A stored tensor that holds several projections, one after another along its rows."""

    name: str
    start: int  # the first row of this one
    rows: int  # of them all


class BlockPart(NamedTuple):
    """Of a parameter that consists of equal blocks."""

    name: str  # its tensor's, or one of its own if that has other parts too
    stored_in: str
    rows: int  # in each block


class Piece(NamedTuple):
    name: str
    view: Tensor  # shares the parameter's memory
    shape: tuple[int, ...]  # of the view, laid out as Hugging Face does
    group: Group = None  # the ranks that hold its slices along `dim`, in order
    dim: int = 0
    # Where those slices begin and end, unless they are equal. A view's further rows are padding.
    bounds: tuple[int, ...] | None = None
    expert: int | None = None  # this rank's index of it; `name` then has {} for the global one
    stack: Stack | None = None
    fused: Fused | None = None  # `name` is then that which a separate tensor would have
    # Computes what an adapter adds to it, in float32 and in `shape`.
    adapter: Callable[[], Tensor] | None = None

    def value(self) -> Tensor:
        """In `shape`, with its adapter merged. It may share the parameter's memory."""
        stored = self.view if self.view.shape == self.shape else self.view.reshape(self.shape)
        return stored if self.adapter is None else (stored + self.adapter()).to(stored.dtype)

    def span(self, rank: int) -> tuple[int, int]:
        """Where the slice of a rank of its group starts and stops."""
        if self.bounds is not None:
            return self.bounds[rank], self.bounds[rank + 1]
        return self.shape[self.dim] * rank, self.shape[self.dim] * (rank + 1)

    @property
    def whole_shape(self) -> tuple[int, ...]:
        if self.bounds is None and group_size(self.group) == 1:
            return self.shape
        _, length = self.span(group_size(self.group) - 1)
        return (*self.shape[: self.dim], length, *self.shape[self.dim + 1 :])

    def fill(self, own: Tensor) -> None:
        """With this rank's slice."""
        if len(own) < self.shape[0]:
            self.view[len(own) :] = 0
            self.view[: len(own)] = own
        else:
            self.view.copy_(own.reshape(self.view.shape))


def depth_of(name: str) -> float:
    """Where a Hugging Face tensor is in the model: before the layers, in one, or after them."""
    if layer := _STORED_LAYER.match(name):
        return int(layer["index"])
    return -1 if name == EMBEDDING else math.inf


def family_of(view: ModelView) -> Family | None:
    """None for a model that `load_pretrained` did not build."""
    return view.record.source.family if view.record.source else None


def global_expert(piece: Piece, view: ModelView) -> int | None:
    if piece.expert is None:
        return None
    return (
        group_rank(view.groups.ep) * view.config.num_moe_experts // group_size(view.groups.ep)
        + piece.expert
    )


def local_pieces(view: ModelView) -> Iterator[Piece]:
    """An adapter is no piece of its own, but part of the one that it adds to."""
    check_not_hybrid(view, "exporting or loading weights")
    own = view.adapters()
    deltas = {
        f"{adapter.prefix}{part}.weight": functools.partial(adapter.delta, name, part)
        for adapter in own
        for name in adapter.sizes
        for part in adapter.projections[name]
        if adapter.enabled
    }
    for piece in _base_pieces(
        view, skipped={id(factor) for adapter in own for factor in adapter.parameters()}
    ):
        yield piece._replace(adapter=deltas[piece.name]) if piece.name in deltas else piece


def _base_pieces(view: ModelView, skipped: set[int]) -> Iterator[Piece]:
    tensors = (family_of(view) or Family).tensors
    for core in view.cores:
        prefixes = [f"model.layers.{layer.layer_number - 1}." for layer in core.decoder.layers]
        for name, tensor in _weights(core, tensors):
            if id(tensor) in skipped:
                continue
            value = tensor.detach()
            if layer := _LAYER.fullmatch(name):
                yield from _layer_pieces(
                    prefixes[int(layer["index"])], layer["rest"], value, view, tensors
                )
            elif name == "embedding.word_embeddings.weight":
                yield _vocabulary_piece("model.embed_tokens.weight", value, view)
            elif name == "decoder.final_layernorm.weight":
                yield Piece("model.norm.weight", value, tuple(value.shape))
            elif name in ("output_layer.weight", "output_layer.bias") and view.has_value_head:
                yield Piece(name.replace("output_layer", "score"), value, tuple(value.shape))
            elif name == "output_layer.weight":
                yield _vocabulary_piece("lm_head.weight", value, view)
            else:
                raise ValueError(f"the parameter {name!r} has no Hugging Face name")


def _weights(core: Any, tensors: TensorNames) -> Iterator[tuple[str, Tensor]]:
    """All parameters, a shared one under both of its names, and the buffers that the
    family names.
    """
    for prefix, module in core.named_modules(remove_duplicate=False):
        for name, parameter in module._parameters.items():  # noqa: SLF001 (torch's)
            if parameter is not None:
                yield f"{prefix}.{name}".removeprefix("."), parameter
        for name, buffer in module._buffers.items():  # noqa: SLF001
            layer = _LAYER.fullmatch(f"{prefix}.{name}")
            if buffer is not None and layer and layer["rest"] in tensors:
                yield layer[0], buffer


def _check_rows(name: str, value: Tensor, wanted: int, view: ModelView) -> None:
    """A layer that the user replaced may be sharded in another way, or not at all."""
    if (rows := len(value) * group_size(view.tp)) != wanted:
        raise ValueError(f"{name!r} would have {rows} rows, but the model's sizes imply {wanted}")


def _vocabulary_piece(name: str, value: Tensor, view: ModelView) -> Piece:
    unpadded = view.stored_vocab_size
    _check_rows(name, value, getattr(view.cores[0], "vocab_size", unpadded), view)
    bounds = tuple(min(rank * len(value), unpadded) for rank in range(group_size(view.tp) + 1))
    return Piece(name, value, tuple(value.shape), view.tp, bounds=bounds)


def _layer_pieces(
    prefix: str, name: str, value: Tensor, view: ModelView, tensors: TensorNames
) -> Iterator[Piece]:
    key, expert, group = name, None, view.tp
    if match := _EXPERT.fullmatch(name):
        if not (index := match["sequential"] or match["grouped"]):
            raise ValueError(
                f"the parameter {prefix + name!r} holds several experts, "
                "and has no Hugging Face name"
            )
        key, expert, group = "mlp.experts." + match["parameter"], int(index), view.groups.expt_tp
    if not (held := tensors.get(key)):
        raise ValueError(f"the parameter {prefix + name!r} has no Hugging Face name")
    if key.startswith("self_attention.linear_qkv.") and len(held) == 3:
        yield from _qkv_pieces(prefix, name, value, view, held)
        return
    if held[0].rows is not None:
        yield from _block_pieces(prefix, value, view, held)
        return

    layer, _, kind = key.rpartition(".")
    fuses_several = kind in ("weight", "bias") and (
        layer.endswith(".linear_qkv")
        or (layer.endswith(".linear_fc1") and view.config.gated_linear_unit)
    )
    if fuses_several and len(held) == 1 and not held[0].arrange:
        if expert is None and key in Family.tensors:
            yield from _fuse(
                prefix + held[0].name, _layer_pieces(prefix, name, value, view, Family.tensors)
            )
            return
        if held[0].dim is not None and group_size(group) > 1:
            raise ValueError(
                f"{prefix + held[0].name!r} fuses several projections, "
                "so tp would cut it in the wrong places"
            )
    parts = value.chunk(len(held)) if len(held) > 1 else [value]
    for number, (stored, part) in enumerate(zip(held, parts)):
        part, dim = stored.arrange(part) if stored.arrange else part, stored.dim or 0
        shape = tuple(part.shape)
        if part.ndim > value.ndim:
            shape = (*shape[:dim], shape[dim] * shape[dim + 1], *shape[dim + 2 :])
        own_name, stack = prefix + stored.name, None
        if expert is not None and "{}" not in own_name:
            own_name, stack = own_name + "[{}]", Stack(own_name, 0, 1, always=True)
        elif expert is not None and stored.stack:
            stack = Stack(prefix + stored.stack, number, len(held), always=False)
        yield Piece(
            own_name, part, shape, None if stored.dim is None else group, dim, None, expert, stack
        )


def _fuse(name: str, separate: Iterable[Piece]) -> Iterator[Piece]:
    pieces = list(separate)
    sizes = [piece.whole_shape[0] for piece in pieces]
    for piece, start in zip(pieces, itertools.accumulate([0, *sizes])):
        yield piece._replace(fused=Fused(name, start, sum(sizes)))


def block_parts(view: ModelView, held: Sequence[StoredTensor]) -> list[BlockPart]:
    family, names, parts = family_of(view), [stored.name for stored in held], []
    for number, stored in enumerate(held):
        assert family is not None and stored.rows is not None
        module, _, kind = stored.name.rpartition(".")
        name = stored.name if names.count(stored.name) == 1 else f"{module}_{number}.{kind}"
        parts.append(BlockPart(name, stored.name, stored.rows(family.config)))
    return parts


def _block_pieces(
    prefix: str, value: Tensor, view: ModelView, held: Sequence[StoredTensor]
) -> Iterator[Piece]:
    parts = block_parts(view, held)
    sizes = [part.rows for part in parts]
    by_tensor: dict[str, list[Piece]] = defaultdict(list)
    for part, own in zip(parts, value.unflatten(0, (-1, sum(sizes))).split(sizes, 1)):
        shape = own.shape[0] * own.shape[1], *own.shape[2:]
        by_tensor[part.stored_in].append(Piece(prefix + part.name, own, shape, view.tp))
    for name, pieces in by_tensor.items():
        yield from pieces if len(pieces) == 1 else _fuse(prefix + name, pieces)


def qkv_rows(view: ModelView) -> dict[str, int]:
    """What `linear_qkv` has for each key-value head."""
    config, size = view.config, view.config.kv_channels
    queries = size * config.num_attention_heads // config.num_query_groups
    attentions = (layer.self_attention for layer in view.attention_layers())
    if any(hasattr(attention, "gates_follow_queries") for attention in attentions):
        queries *= 2
    return {"q_proj": queries, "k_proj": size, "v_proj": size}


def _qkv_pieces(
    prefix: str, name: str, value: Tensor, view: ModelView, held: Sequence[StoredTensor]
) -> Iterator[Piece]:
    """Megatron stores each key-value head next to its queries, and cuts these blocks'
    rows evenly.
    """
    config, tp = view.config, group_size(view.tp)
    blocks = config.num_query_groups
    sizes = list(qkv_rows(view).values())
    _check_rows(prefix + name, value, sum(sizes) * blocks, view)
    if blocks % tp == 0:
        for stored, part in zip(held, value.unflatten(0, (-1, sum(sizes))).split(sizes, 1)):
            yield Piece(
                prefix + stored.name,
                part,
                (part.shape[0] * part.shape[1], *part.shape[2:]),
                view.tp,
            )
        return

    # With more ranks than blocks, a rank holds a part of one, and may have no rows of some of the
    # three.
    cuts = [divmod(rank * len(value), sum(sizes)) for rank in range(tp + 1)]
    bounds = [
        tuple(block * size + min(max(row - first, 0), size) for block, row in cuts)
        for size, first in zip(sizes, itertools.accumulate([0, *sizes]))
    ]
    rank = group_rank(view.tp)
    for stored, own_bounds, part in zip(
        held, bounds, value.split([own[rank + 1] - own[rank] for own in bounds])
    ):
        yield Piece(prefix + stored.name, part, tuple(part.shape), view.tp, bounds=own_bounds)
