"""The few collectives that rlcore is built on. Here a group of None is a group of one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Group = Any  # a ProcessGroup, which some builds of torch do not define


def group_size(group: Group) -> int:
    return 1 if group is None else group.size()


def group_rank(group: Group) -> int:
    return 0 if group is None else group.rank()


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat uint8 view, of a copy unless `tensor` is contiguous. Every back end moves bytes; not so every dtype."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def wire_device(group: Group, device: torch.device | None = None) -> torch.device:
    """Where data from `device` (the CPU if None) must be for `group` to carry it."""
    served = {pair.split(":")[0] for pair in dist.get_backend_config(group).split(",")}
    if dist.get_backend(group) == "gloo":  # it has no point-to-point calls for CUDA tensors
        served = {"cpu"}
    if device is not None and device.type in served:
        return device
    return own_device("cpu" if "cpu" in served else min(served))


def own_device(device_type: str) -> torch.device:
    """This rank's device of a type."""
    if device_type == "cpu":
        return torch.device("cpu")
    return torch.device(device_type, torch.get_device_module(device_type).current_device())


def all_gather(tensors: Sequence[Tensor], group: Group) -> list[Tensor]:
    """Stacks each tensor over the group, as [ranks, ...], in one collective whatever their dtypes."""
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
