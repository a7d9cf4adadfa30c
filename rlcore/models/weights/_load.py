"""Puts whole tensors under Hugging Face names into a live model, on any layout."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from ..._checks import is_dtensor, warn_once
from ..._distributed import Shape, collectively, gather_objects, group_rank
from ..._entry import entry_point
from ..._megatron import ModelView, view_or_raise
from ..._megatron.state import check_master_weights, reload_master_weights
from ..._megatron.step import gather_parameters
from ._export import shard_of
from ._listing import compare_models, is_tied, list_parts, list_pieces, list_wholes
from ._naming import EMBEDDING, LM_HEAD, Piece, family_of
from ._prefixes import exported_prefixes, is_beside_text_model, replace_prefix

_NAMES_SHOWN = 6


@runtime_checkable
class _Update(Protocol):
    """What `receive_weights` returns.

    It knows its shapes ahead, and its sender waits until it ends or is closed.
    """

    version: int
    shapes: dict[str, Shape]

    def close(self) -> None: ...


@entry_point
def load_weights(
    model: Any,
    weights: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]],
    *,
    optimizer: Any = None,
) -> None:
    """The inverse of `export_weights`.

    Every rank of the model calls it with all the tensors, in any order.

    Experts may be separate or stacked, and a tied `lm_head` may be there or not. A missing,
    unknown, repeated or misshapen tensor raises on all ranks. If some were written by then, the
    model refuses to run until a load succeeds. An `optimizer` with float32 master weights must be
    passed, and takes the new values too.
    """
    try:
        _load(view_or_raise(model), weights, optimizer)
    finally:
        if isinstance(weights, _Update):
            weights.close()  # after a refusal, the sender must not be left waiting


def _load(view: ModelView, weights: Any, optimizer: Any) -> None:
    # Under LoRA only the adapters have master weights, and reloading would round those.
    has_masters = view.has_value_head or not view.record.has_lora
    with collectively(view.all_ranks) as ranks:
        if not isinstance(weights, Iterable) or isinstance(weights, str | bytes | Tensor):
            raise TypeError(
                f"weights must be a dict or (name, tensor) pairs, not {type(weights).__name__}"
            )
        view.check_resident(training=False, loading=True)
        pieces = list_pieces(view)
        if adapted := next((piece.name for piece in pieces if piece.adapter is not None), None):
            raise ValueError(
                f"{adapted!r} has a LoRA adapter; call load_weights before add_lora, "
                "or use load_adapter"
            )
        if has_masters:
            check_master_weights(view, optimizer)
        compare_models(ranks, view, pieces, {})
    places = _Places(view, pieces)
    with collectively(view.all_ranks):
        places.check_ahead(weights)
    gather_parameters(view.chunks)  # one that is under way would write the old weights over the new

    try:
        with collectively(view.all_ranks):
            _write_or_drain(places, weights)
            if has_masters:
                reload_master_weights(optimizer)
    except Exception:
        if any(gather_objects(places.written, view.all_ranks)):
            view.weights.begin_load()  # also on the ranks that wrote nothing
        raise
    view.weights.end_load()
    view.record.base_has_changed = True
    if places.left_out:
        warn_once(
            f"load_weights leaves out the tensors beside the text model, such as "
            f"{min(places.left_out)!r}; save_pretrained copies those of the folder that was loaded"
        )


def _write_or_drain(places: _Places, weights: Any) -> None:
    pairs = _items(weights)
    try:
        places.write_all(pairs)
    except Exception:
        # The tensors may come out of collectives, as from `export_weights`, in which other ranks
        # are waiting.
        if isinstance(weights, _Update):
            weights.close()
        else:
            with contextlib.suppress(Exception):
                deque(pairs, maxlen=0)
        raise


def _items(weights: Any) -> Iterator[Any]:
    return iter(weights.items() if isinstance(weights, Mapping) else weights)


def _read_pair(pair: Any) -> tuple[str, Tensor]:
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
        raise TypeError(f"weights must hold (name, tensor) pairs, not {type(pair).__name__}")
    name, tensor = pair
    if not isinstance(tensor, Tensor) or is_dtensor(tensor) or tensor.is_meta:
        kind = "a meta tensor" if getattr(tensor, "is_meta", False) else type(tensor).__name__
        raise TypeError(f"{name!r} must be a whole tensor with its data, not {kind}")
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        raise ValueError(f"tensor {name!r} is {tensor.dtype}; quantized weights are not supported")
    return name, tensor


class _Places:
    """Each rank knows the tensors of all stages and experts, so all find the same fault in the same
    input.
    """

    def __init__(self, view: ModelView, pieces: list[Piece]) -> None:
        self.written = False
        self.left_out: set[str] = set()  # such as a multimodal model's vision tower
        self._view, self._tied, self._family = view, is_tied(view), family_of(view)
        parts = list_parts(view, pieces)
        wholes = list_wholes(parts, stack_experts=True)
        stacks = [whole for whole in wholes if whole.parts[0].piece.stack]
        own_shapes = {whole.name: whole.shape for whole in wholes}
        own_shapes |= {part.name: part.shape for stack in stacks for part in stack.parts}
        own_stacks = {stack.name: [part.name for part in stack.parts] for stack in stacks}
        self._shapes: dict[str, Shape] = {}
        self._stacks: dict[str, list[str]] = {}
        for shapes, members in gather_objects((own_shapes, own_stacks), [view.pp]):
            self._shapes |= shapes
            self._stacks |= members
        if self._tied:
            self._shapes[LM_HEAD] = self._shapes[EMBEDDING]
        held = (None, group_rank(view.groups.ep))
        self._pieces: dict[str, list[Piece]] = {}
        for part in parts:
            if part.ep_rank in held:
                name = part.piece.fused.name if part.piece.fused else part.name
                self._pieces.setdefault(name, []).append(part.piece)
        if self._tied:  # either name fills the embedding, and the last stage's copy of it
            both = self._pieces.get(EMBEDDING, []) + self._pieces.get(LM_HEAD, [])
            self._pieces |= {EMBEDDING: both, LM_HEAD: both}

    def check_ahead(self, weights: Any) -> None:
        """Where all names and shapes are known beforehand, a refusal leaves the model as it was."""
        shapes: Iterable[tuple[str, Sequence[int]]]
        if isinstance(weights, _Update):
            shapes = weights.shapes.items()
        elif isinstance(weights, Mapping | Sequence):
            shapes = ((name, tensor.shape) for name, tensor in map(_read_pair, _items(weights)))
        else:
            return
        seen: set[str] = set()
        for name, shape in shapes:
            if not is_beside_text_model(name, self._family):
                self._admit(name, shape, seen)
        self._check_complete(seen)

    @torch.no_grad()
    def write_all(self, pairs: Iterator[Any]) -> None:
        seen: set[str] = set()
        for pair in pairs:
            self._write(*_read_pair(pair), seen)
            del pair  # or it would still be here when the next arrives
        self._check_complete(seen)

    def _admit(self, given: str, shape: Sequence[int], seen: set[str]) -> tuple[str, list[str]]:
        """Returns its name in a causal LM, and those of the separate tensors that it stands for."""
        name = replace_prefix(given, self._family.prefixes) if self._family else given
        if name not in self._shapes:
            raise ValueError(f"the model has no tensor {given!r}")
        upright = (shape[0], shape[2], shape[1]) if self._is_transposed(name, shape) else shape
        if tuple(upright) != self._shapes[name]:
            raise ValueError(
                f"tensor {given!r} is {list(shape)}, but the model's is {list(self._shapes[name])}"
            )
        members = self._stacks.get(name, [name])
        for member in members:
            if member in seen:
                raise ValueError(f"tensor {self._as_exported(member)!r} comes twice")
            seen.add(member)
        return name, members

    def _is_transposed(self, name: str, shape: Sequence[int]) -> bool:
        return self._family is not None and self._family.is_transposed(name, shape)

    def _as_exported(self, name: str) -> str:
        return replace_prefix(name, exported_prefixes(self._view, in_memory=False))

    def _check_complete(self, seen: set[str]) -> None:
        if self._tied and not seen.isdisjoint((EMBEDDING, LM_HEAD)):
            seen = seen | {EMBEDDING, LM_HEAD}
        if missing := [
            name for name in self._shapes if name not in seen and name not in self._stacks
        ]:
            names = ", ".join(map(self._as_exported, missing[:_NAMES_SHOWN])) + (
                ", ..." if len(missing) > _NAMES_SHOWN else ""
            )
            raise ValueError(f"the weights lack {len(missing)} of the model's tensors: {names}")

    def _write(self, given: str, tensor: Tensor, seen: set[str]) -> None:
        if is_beside_text_model(given, self._family):
            self.left_out.add(given)
            return
        name, members = self._admit(given, tensor.shape, seen)
        if not self.written:
            self._view.weights.begin_load()  # already now, in case of an interrupt
            self.written = True
        is_second_copy = (
            self._tied and name in (EMBEDDING, LM_HEAD) and {EMBEDDING, LM_HEAD} <= seen
        )
        wholes = [tensor]
        if name in self._stacks:
            tensor = tensor.mT if self._is_transposed(name, tensor.shape) else tensor
            wholes = [
                matrix for expert in tensor for matrix in expert.chunk(len(members) // len(tensor))
            ]
        for member, whole in zip(members, wholes):
            for piece in self._pieces.get(member, ()):
                own = whole
                if piece.fused is not None:
                    own = whole.narrow(0, piece.fused.start, piece.whole_shape[0])
                shard = shard_of(own, piece, group_rank(piece.group))
                if not is_second_copy:
                    piece.fill(shard)
                elif not piece.view[: len(shard)].equal(shard.to(piece.view)):
                    raise ValueError(
                        f"the model ties {LM_HEAD} to {EMBEDDING}, but the two tensors differ"
                    )
