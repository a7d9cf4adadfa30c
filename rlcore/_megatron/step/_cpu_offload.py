"""The optimizer of `optimizer_cpu_offload`.

It hands each weight to an optimizer on the host or to one on the device, mostly as a float32 copy.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._versions import installed_version, patch
from ._optimizer import torch_optimizers


def is_hybrid(inner: Any) -> bool:
    return hasattr(inner, "sub_optimizers")


def steppers_of(inner: Any) -> list[Any]:
    """The optimizers that do the arithmetic for one of `torch_optimizers`."""
    return inner.sub_optimizers if is_hybrid(inner) else [inner]


class OptimizersByPlace(NamedTuple):
    """Torch optimizers, by where their tensors are. In CPU mode, no device would tell."""

    device: list[Any]
    host: list[Any]


def placement_of(optimizer: Any) -> OptimizersByPlace:
    placement = OptimizersByPlace([], [])
    for inner in torch_optimizers(optimizer):
        placement.device.append(inner)
        if is_hybrid(inner):
            placement.host.extend(inner.cpu_optimizers)
            placement.device.extend(filter(None, [inner.gpu_optimizer]))
    return placement


def offload_needs_precision_aware() -> bool:
    return installed_version() >= (0, 21, 0)


@patch
def make_offloading_optimizer(config: Any, chunks: list[Any], **groups: Any) -> Any:
    """`get_megatron_optimizer`, mended for float32 weights.

    Megatron 0.16 refuses their shards, which are views. It also hands no gradient to those that
    stay on the device, so that they would silently not train.
    """
    from megatron.core.optimizer import get_megatron_optimizer

    with _accepting_views():
        optimizer = get_megatron_optimizer(config, chunks, **groups)
    for inner in filter(is_hybrid, torch_optimizers(optimizer)):
        inner.register_step_pre_hook(_hand_over_gradients)
    return optimizer


@contextlib.contextmanager
def _accepting_views() -> Iterator[None]:
    from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer

    def add_param_group(hybrid: Any, group: dict[str, Any]) -> None:
        for shard in group["params"]:
            if not shard.is_leaf:
                shard.retain_grad()
        torch.optim.Optimizer.add_param_group(hybrid, group)

    HybridDeviceOptimizer.add_param_group = add_param_group
    try:
        yield
    finally:
        del HybridDeviceOptimizer.add_param_group


def _hand_over_gradients(hybrid: Any, *_: Any) -> None:
    for shard, updated in hybrid.param_to_inner_param.items():
        if updated is shard and isinstance(getattr(shard, "decoupled_grad", None), Tensor):
            shard.grad = shard.decoupled_grad
