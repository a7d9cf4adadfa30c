"""Which device a rank works on, and which one its messages must be on."""

from __future__ import annotations

import torch
import torch.distributed as dist

from ._groups import Group

_cpu_mode = False


def own_device(device_type: str) -> torch.device:
    """This rank's device of a type."""
    if device_type == "cpu":
        return torch.device("cpu")
    return torch.device(device_type, torch.get_device_module(device_type).current_device())


def wire_device(group: Group, device: torch.device | None = None) -> torch.device:
    """Where data from `device` (the CPU if None) must be for `group` to carry it."""
    served = {pair.split(":")[0] for pair in dist.get_backend_config(group).split(",")}
    if dist.get_backend(group) == "gloo":  # it has no point-to-point calls for CUDA tensors
        served = {"cpu"}
    if device is not None and device.type in served:
        return device
    return own_device("cpu" if "cpu" in served else min(served))


def enter_cpu_mode() -> None:
    """From now on, rlcore leaves this process's GPUs alone."""
    global _cpu_mode
    _cpu_mode = True


def in_cpu_mode() -> bool:
    return _cpu_mode
