"""The whole tensors of a model, and which pieces make up each.

Export and `load_weights` both start from this.
"""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from ..._distributed import Settings, Shape, collectively, group_rank, group_size
from ..._hashing import digest
from ..._megatron import ModelView
from .._unportable import CHANGE_THE_TENSORS, settings_in_use
from ._naming import Piece, family_of, local_pieces


class Part(NamedTuple):
    """A tensor as a checkpoint with separate experts has it."""

    name: str
    shape: Shape
    piece: Piece  # for another rank's expert, the piece of this rank that has the same place
    ep_rank: int | None  # that holds it, if it is an expert's


class Whole(NamedTuple):
    """A tensor under its final name. Its data is that of its parts, end to end."""

    name: str
    shape: Shape
    parts: list[Part]


def list_pieces(view: ModelView) -> list[Piece]:
    """Refuses a model whose tensors do not mean what its family's do.

    Without a family, that is Llama or Qwen.
    """
    family = family_of(view)
    usual = family.settings() if family else {}
    unusual = settings_in_use(
        view.config, [name for name in CHANGE_THE_TENSORS if name not in usual]
    )
    for name, value in ({"gated_linear_unit": True} | usual).items():
        if (
            name in (*CHANGE_THE_TENSORS, "gated_linear_unit")
            and getattr(view.config, name) != value
        ):
            unusual.append(f"{name}={getattr(view.config, name)!r}")
    if unusual:
        whose = family.class_name if family else "Llama or Qwen"
        raise ValueError(f"with {', '.join(unusual)}, the model's tensors are not those of {whose}")
    pieces = list(local_pieces(view))
    for (name, expert), count in Counter((piece.name, piece.expert) for piece in pieces).items():
        if count > 1:
            raise ValueError(
                f"{count} of the model's parameters would be named {name.format(expert)!r}"
            )
    if buffers := sorted(set(_unnamed_buffers(view, pieces))):
        warnings.warn(
            f"buffers have no Hugging Face name, and are left out: {', '.join(buffers)}",
            stacklevel=1,
        )
    return pieces


def _unnamed_buffers(view: ModelView, pieces: list[Piece]) -> Iterator[str]:
    """Of those that a `state_dict` has."""
    named = {piece.view.data_ptr() for piece in pieces}
    for module in view.modules():
        for name, buffer in module._buffers.items():  # noqa: SLF001 (torch's)
            is_saved = buffer is not None and name not in module._non_persistent_buffers_set  # noqa: SLF001
            if is_saved and buffer.data_ptr() not in named:
                yield f"{type(module).__name__}.{name}"


def transpose_stacks(pieces: Iterable[Piece], stacks: Collection[str]) -> Iterator[Piece]:
    """For files in which these stacks of experts have their last two axes swapped."""
    for piece in pieces:
        if piece.stack is not None and piece.stack.name in stacks:
            yield piece._replace(view=piece.view.T, shape=piece.shape[::-1], dim=1 - piece.dim)
        else:
            yield piece


def is_tied(view: ModelView) -> bool:
    return bool(view.cores[0].share_embeddings_and_output_weights)


def compare_models(
    ranks: collectively, view: ModelView, pieces: list[Piece], options: Settings
) -> None:
    """Ranks that were given a policy and a critic would wait for each other, or mix the two."""
    if all(group_size(group) == 1 for group in view.all_ranks):
        return
    sizes = {
        name: getattr(view.config, name) for name in ("params_dtype", "num_layers", "hidden_size")
    }
    ranks.compare(sizes | {"without_lora": view.weights.adapters_off} | options)
    listing = repr([(piece.name, piece.whole_shape, piece.view.dtype) for piece in pieces])
    tensors = {"the number of the model's tensors": f"{len(pieces)} (checksum {digest(listing):x})"}
    ranks.compare(tensors, team=group_rank(view.pp))


def list_parts(view: ModelView, pieces: list[Piece]) -> list[Part]:
    """Of this pipeline stage: first what is not an expert's, then the experts of each
    rank in turn.
    """
    parts = [
        Part(piece.name, piece.whole_shape, piece, None) for piece in pieces if piece.expert is None
    ]
    experts = [
        (piece, piece.expert, piece.whole_shape) for piece in pieces if piece.expert is not None
    ]
    ranks = group_size(view.groups.ep) if experts else 0
    for ep_rank in range(ranks):
        first = ep_rank * view.config.num_moe_experts // ranks
        parts += [
            Part(piece.name.format(first + index), shape, piece, ep_rank)
            for piece, index, shape in experts
        ]
    return parts


def list_wholes(parts: list[Part], stack_experts: bool) -> list[Whole]:
    """Experts are stacked as transformers holds them, or else separate wherever checkpoints have
    them so.
    """
    wholes = []
    stacks: dict[tuple[str, int], dict[tuple[int | None, ...], Part]] = defaultdict(dict)
    fused: dict[str, Whole] = {}
    for part in parts:
        stack = part.piece.stack
        if part.piece.fused is not None:
            name, _, rows = part.piece.fused
            whole = fused.setdefault(name, Whole(name, (rows, *part.shape[1:]), []))
            whole.parts.append(part)
        elif stack is not None and (stack_experts or stack.always):
            stacks[stack.name, stack.parts][part.ep_rank, part.piece.expert, stack.part] = part
        else:
            wholes.append(Whole(part.name, part.shape, [part]))
    for (name, per_expert), by_place in stacks.items():
        members = [by_place[place] for place in sorted(by_place)]
        rows, *others = members[0].shape
        wholes.append(
            Whole(name, (len(members) // per_expert, per_expert * rows, *others), members)
        )
    return [*wholes, *fused.values()]
