"""The few collectives that rlcore is built on."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._memory import as_bytes
from ._devices import wire_device
from ._groups import Group, group_rank, group_size


def all_gather(tensors: Sequence[Tensor], group: Group) -> list[Tensor]:
    """Stacks each tensor over the group, as [ranks, ...], in one collective whatever
    their dtypes.
    """
    size = group_size(group)
    if size == 1:
        return [tensor.detach()[None] for tensor in tensors]
    parts = [as_bytes(tensor) for tensor in tensors]
    message = torch.cat([torch.nn.functional.pad(part, (0, -len(part) % 16)) for part in parts])
    received = message.new_empty(size, len(message))
    if len(message):
        dist.all_gather(list(received), message, group=group)
    gathered, start = [], 0
    for tensor, part in zip(tensors, parts):
        piece = as_bytes(received[:, start : start + len(part)])
        gathered.append(piece.view(tensor.dtype).view(size, *tensor.shape))
        start += len(part) + -len(part) % 16
    return gathered


def all_reduce_sum(tensor: Tensor, group: Group) -> Tensor:
    """In place, on a contiguous tensor."""
    if group_size(group) > 1:
        dist.all_reduce(tensor, group=group)
    return tensor


def gather_objects(value: Any, groups: Sequence[Group]) -> list[Any]:
    """Every rank's value, over the product of orthogonal groups, with the last group outermost."""
    values = [value]
    for group in groups:
        if group_size(group) == 1:
            continue
        data = torch.frombuffer(bytearray(pickle.dumps(values)), dtype=torch.uint8)
        data = data.to(wire_device(group))
        (sizes,) = all_gather([data.new_full((), len(data), dtype=torch.int64)], group)
        padded = torch.nn.functional.pad(data, (0, int(sizes.max()) - len(data)))
        (pickles,) = all_gather([padded], group)
        # Pickle stops at its own end mark, so the padding does no harm.
        values = [item for part in pickles.cpu().numpy() for item in pickle.loads(part)]
    return values


def exchange_records(
    outgoing: Sequence[Sequence[Mapping[str, Tensor]]], group: Group
) -> list[list[dict[str, Tensor]]]:
    """Sends `outgoing[rank]` to each rank of the group, and returns what each has sent here.

    The tensors arrive on the host, in one all-to-all whatever their shapes and dtypes.
    """
    layouts = [
        [{name: (tuple(x.shape), x.dtype) for name, x in record.items()} for record in part]
        for part in outgoing
    ]
    incoming = [
        list(map(_empty_record, by_target[group_rank(group)]))
        for by_target in gather_objects(layouts, [group])
    ]
    sent, sent_sizes = _as_pieces(outgoing)
    received, received_sizes = _as_pieces(incoming)
    device = wire_device(group)
    message = torch.cat([torch.empty(0, dtype=torch.uint8, device="cpu"), *sent]).to(device)
    answer = message.new_empty(sum(received_sizes))
    dist.all_to_all_single(answer, message, received_sizes, sent_sizes, group=group)
    for piece, data in zip(received, answer.cpu().split(list(map(len, received)))):
        piece.copy_(data)
    return incoming


def _empty_record(layout: Mapping[str, tuple[tuple[int, ...], torch.dtype]]) -> dict[str, Tensor]:
    return {
        name: torch.empty(shape, dtype=dtype, device="cpu")
        for name, (shape, dtype) in layout.items()
    }


def _as_pieces(parts: Sequence[Sequence[Mapping[str, Tensor]]]) -> tuple[list[Tensor], list[int]]:
    """The bytes of every tensor, and how many bytes each part has."""
    pieces = [[as_bytes(x) for record in part for x in record.values()] for part in parts]
    return [piece for part in pieces for piece in part], [sum(map(len, part)) for part in pieces]


def all_reduce_max(numbers: Sequence[int], groups: Sequence[Group]) -> list[int]:
    """Of a few integers on the host, over the product of orthogonal groups."""
    reduced = None
    for group in groups:
        if group_size(group) > 1:
            device = wire_device(group)
            reduced = (
                torch.tensor(numbers, dtype=torch.int64, device=device)
                if reduced is None
                else reduced.to(device)
            )
            dist.all_reduce(reduced, dist.ReduceOp.MAX, group)
    return list(numbers) if reduced is None else reduced.tolist()
