"""Whole tensors under Hugging Face names, from any layout, gathered in buckets with a few
collectives each.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._distributed import Group, group_rank, group_size
from ..._entry import entry_point
from ..._megatron import ModelView, view_or_raise
from ..._memory import as_bytes
from ._listing import Part
from ._naming import Piece
from ._planning import Exported, Planned, plan_export


@entry_point
def export_weights(model: Any, *, stack_experts: bool = False) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors under the names of a Hugging Face checkpoint, in which each expert usually has
    its own.

    transformers stacks experts in memory. With `stack_experts`, the names and shapes are those of
    its model's `named_parameters()`. Either way, a tied `lm_head` is left out and adapters are
    merged. The embedding comes first, then the layers in order, then the final norm and the head.
    Of a multimodal checkpoint, these are the text model's tensors, under the whole model's names.

    Every rank of the model must iterate to the end, and each gets every tensor, as a copy on its
    device. A model whose tensors are not laid out as its family's is refused. One that you built
    counts as a Llama or a Qwen.
    """
    view = view_or_raise(model)
    return _copies(view, plan_export(view, stack_experts))


def _copies(view: ModelView, listing: list[Exported]) -> Iterator[tuple[str, Tensor]]:
    """A bucket is assembled for the first of its tensors, and freed with the last."""
    waiting: dict[str, Tensor] = {}
    for name, _shape, planned in listing:
        if name not in waiting:
            waiting.update(planned.bucket.unpack(assemble(view, planned)))
        shares_memory = len(planned.bucket.names) > 1
        yield name, waiting.pop(name).clone() if shares_memory else waiting.pop(name).detach()


def assemble(view: ModelView, planned: Planned, *, may_alias: bool = False) -> Tensor:
    """The bucket's flat data, on every rank of the model.

    With `may_alias`, it can be a parameter's own memory.
    """
    parts = planned.parts
    if may_alias and len(parts) == 1 and _is_whole_here(view, parts[0]):
        flat = parts[0].piece.value().contiguous().view(-1)
    else:
        flat, start = planned.bucket.empty(view.device), 0
        for (ep_rank, group), members in itertools.groupby(
            parts, lambda part: (part.ep_rank, part.piece.group)
        ):
            run = list(members)
            sizes = [math.prod(part.shape) for part in run]
            region = flat[start : start + sum(sizes)]
            start += len(region)
            # 1. The ranks that hold these parts join their tensor-parallel shards.
            if ep_rank is None or ep_rank == group_rank(view.groups.ep):
                targets = [
                    target.view(part.shape)
                    for target, part in zip(region.split_with_sizes(sizes), run)
                ]
                _join_shards([part.piece for part in run], targets, group)
            # 2. Experts go to the other expert-parallel ranks.
            if ep_rank is not None:
                _broadcast(region, ep_rank, view.groups.ep)
    # 3. The bucket goes to the other stages.
    _broadcast(flat, planned.stage, view.pp)
    return flat


def _is_whole_here(view: ModelView, part: Part) -> bool:
    on_every_rank = part.ep_rank is None or group_size(view.groups.ep) == 1
    return on_every_rank and group_size(part.piece.group) == 1 and part.shape == part.piece.shape


def _join_shards(pieces: list[Piece], targets: list[Tensor], group: Group) -> None:
    """One broadcast from each rank. An all-gather would need a second bucket to receive into."""
    if group_size(group) == 1:
        _copy_values(pieces, targets)
        return
    for rank in range(group_size(group)):
        places = [shard_of(target, piece, rank) for piece, target in zip(pieces, targets)]
        is_own = rank == group_rank(group)
        in_place = len(places) == 1 and places[0].is_contiguous()
        if in_place:
            message, sections = places[0], places
        else:
            sizes = [place.numel() for place in places]
            message = places[0].new_empty(sum(sizes))
            sections = [
                section.view(place.shape)
                for section, place in zip(message.split_with_sizes(sizes), places)
            ]
        if is_own:
            _copy_values(pieces, sections)
        _broadcast(message, rank, group)
        if not in_place:
            for place, section in zip(places, sections):
                place.copy_(section)
        message = section = sections = None  # type: ignore[assignment]  # freed before the next is made


def _copy_values(pieces: list[Piece], sections: Sequence[Tensor]) -> None:
    """Those that need no rearranging, such as thousands of experts, take one call and on a GPU a
    few launches.
    """
    targets, sources = [], []
    for piece, section in zip(pieces, sections):
        if piece.adapter is None and piece.view.shape == section.shape:
            targets.append(section)
            sources.append(piece.view)
        else:
            section.copy_(piece.value()[: len(section)])  # without the vocabulary's padding
    if targets:
        torch._foreach_copy_(targets, sources)


def shard_of(whole: Tensor, piece: Piece, rank: int) -> Tensor:
    """What a rank of the piece's group holds of the whole tensor, less the vocabulary's padding."""
    start, stop = piece.span(rank)
    return (
        whole
        if stop - start == whole.shape[piece.dim]
        else whole.narrow(piece.dim, start, stop - start)
    )


def _broadcast(data: Tensor, rank: int, group: Group) -> None:
    if group_size(group) > 1 and data.numel():
        dist.broadcast(as_bytes(data), dist.get_global_rank(group, rank), group)
