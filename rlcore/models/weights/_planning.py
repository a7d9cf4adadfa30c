"""Which tensors share a bucket, and in which order they leave the model."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import torch

from ..._checks import check_type
from ..._distributed import (
    Bucket,
    Shape,
    collectively,
    default_bucket_bytes,
    gather_objects,
    group_rank,
    group_size,
)
from ..._megatron import ModelView
from ..._megatron.step import gather_parameters
from ._listing import (
    Part,
    Whole,
    compare_models,
    is_tied,
    list_parts,
    list_pieces,
    list_wholes,
    transpose_stacks,
)
from ._naming import LM_HEAD, Piece, depth_of
from ._prefixes import exported_prefixes, inverted, replace_prefix

# A full bucket has at least this many tensors. Packing larger ones costs more than it saves.
_LEAST_TENSORS = 8


class Planned(NamedTuple):
    bucket: Bucket
    stage: int
    parts: list[Part]  # empty on the other stages

    @property
    def is_sharded(self) -> bool:
        """If so, `assemble` holds one rank's shards beside the bucket."""
        return any(group_size(part.piece.group) > 1 for part in self.parts)


class Exported(NamedTuple):
    """A tensor of an export, and the bucket that brings it."""

    name: str
    shape: Shape
    planned: Planned


def exportable_pieces(view: ModelView) -> list[Piece]:
    view.check_resident(training=False)
    tied = is_tied(view)
    return [piece for piece in list_pieces(view) if not (tied and piece.name == LM_HEAD)]


def plan_export(view: ModelView, stack_experts: bool) -> list[Exported]:
    """All tensors, layer by layer. Every rank of the model calls it, and gets the same order.

    An inference server holds a layer's tensors until it has them all, so any other order could
    make it hold most of the model twice.
    """
    bucket_bytes = default_bucket_bytes(view.device)
    if len(view.chunks) > 1:  # virtual stages take turns, so each stage can have a bucket open
        bucket_bytes //= group_size(view.pp)
    wholes = _own_wholes(view, bucket_bytes, stack_experts)
    listed = {
        name: Exported(name, shape, planned)
        for planned in _plan_all_stages(view, wholes, bucket_bytes)
        for name, shape in zip(planned.bucket.names, planned.bucket.shapes)
    }
    stages = gather_objects([whole.name for whole in wholes], [view.pp])
    to_causal = inverted(exported_prefixes(view, in_memory=stack_experts))
    names = [name for stage in stages for name in stage]
    names.sort(key=lambda name: depth_of(replace_prefix(name, to_causal)))
    return [listed[name] for name in names]


def plan_buckets(
    view: ModelView, bucket_bytes: int, stack_experts: bool, **agreed: int
) -> list[Planned]:
    """Buckets to be sent as they are, the same on every rank of the model.

    Tensors that are sharded alike follow each other, which takes the fewest collectives. Each kind
    fills its buckets layer by layer. Only a bucket with a single tensor may exceed `bucket_bytes`.
    """
    wholes = _own_wholes(view, bucket_bytes, stack_experts, **agreed)
    kinds = _grouped(wholes, lambda part: (part.ep_rank is None, part.piece.group))
    return _plan_all_stages(view, [whole for kind in kinds for whole in kind], bucket_bytes)


def _own_wholes(
    view: ModelView, bucket_bytes: int, stack_experts: bool, **agreed: int
) -> list[Whole]:
    """Those of this stage, layer by layer, once the ranks agree and the parameters are whole."""
    with collectively(view.all_ranks) as ranks:
        check_type("stack_experts", stack_experts, bool)
        pieces = exportable_pieces(view)
        if view.record.source and not stack_experts:
            pieces = list(transpose_stacks(pieces, view.record.source.transposed))
        prefixes = exported_prefixes(view, in_memory=stack_experts)
        options = {
            "stack_experts": stack_experts,
            "bucket_bytes": bucket_bytes,
            "the prefixes of the tensors' names": sorted(prefixes.values()),
        }
        compare_models(ranks, view, pieces, options | agreed)
    gather_parameters(view.chunks)
    wholes = list_wholes(list_parts(view, pieces), stack_experts)
    wholes.sort(key=lambda whole: depth_of(whole.name))
    return [whole._replace(name=replace_prefix(whole.name, prefixes)) for whole in wholes]


def _plan_all_stages(view: ModelView, wholes: list[Whole], bucket_bytes: int) -> list[Planned]:
    own = [
        _lay_out(members, group_rank(view.pp))
        for of_one_dtype in _grouped(wholes, lambda part: part.piece.view.dtype)
        for members in _fill_buckets(of_one_dtype, bucket_bytes)
    ]
    plan = []
    for stage, buckets in enumerate(gather_objects([planned.bucket for planned in own], [view.pp])):
        is_own = stage == group_rank(view.pp)
        plan += own if is_own else [Planned(bucket, stage, []) for bucket in buckets]
    return plan


def _fill_buckets(wholes: list[Whole], bucket_bytes: int) -> Iterator[list[Whole]]:
    members: list[Whole] = []
    room = bucket_bytes
    for whole in wholes:
        size = math.prod(whole.shape) * _dtype_of(whole).itemsize
        if size * _LEAST_TENSORS >= bucket_bytes:
            yield [whole]
            continue
        if size > room:
            yield members
            members, room = [], bucket_bytes
        members.append(whole)
        room -= size
    if members:
        yield members


def _lay_out(members: list[Whole], stage: int) -> Planned:
    """Tensors that the same ranks hold become neighbours, and so share their collectives."""
    runs = _grouped(members, lambda part: (part.ep_rank, part.piece.group))
    wholes = [whole for run in runs for whole in run]
    names, shapes = [whole.name for whole in wholes], [whole.shape for whole in wholes]
    parts = [part for whole in wholes for part in whole.parts]
    return Planned(Bucket(_dtype_of(wholes[0]), names, shapes), stage, parts)


def _grouped(wholes: list[Whole], key: Callable[[Part], Hashable]) -> list[list[Whole]]:
    """By the key of each one's first part. Groups and members stay in their order."""
    groups: dict[Hashable, list[Whole]] = {}
    for whole in wholes:
        groups.setdefault(key(whole.parts[0]), []).append(whole)
    return list(groups.values())


def _dtype_of(whole: Whole) -> torch.dtype:
    return whole.parts[0].piece.view.dtype
