"""The state of training beside the weights: optimizer, scheduler and random streams."""

from __future__ import annotations

import random
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy
import torch
from torch import Tensor

from .._entry import lasting_tensors
from .._megatron import ModelView
from .._megatron.state import (
    MASTER,
    OptimizerPart,
    Shard,
    optimizer_parts,
    random_states,
    set_random_states,
    shards_of_range,
)
from .._megatron.step import is_megatrons_scheduler, loss_scalers, optimizer_kind, torch_optimizers
from .._memory import is_offloaded
from ._tensors import Blocks

# What schedulers write to a parameter group.
_SCHEDULED = ("lr", "weight_decay", "betas", "momentum")
# What tells groups apart on any layout.
_GROUP_KIND = ("wd_mult", "lr_mult", "is_decoupled_lr", "default_config")


def checked_parts(view: ModelView, optimizer: Any, *, loading: bool = False) -> list[OptimizerPart]:
    view.check_resident(training=False, loading=loading)
    if optimizer is None:
        return []
    optimizer_kind(optimizer)
    parts = list(optimizer_parts(optimizer))
    parameters = set(view.parameters())
    for part in parts:
        if part.parameter not in parameters:
            raise ValueError("the optimizer belongs to another model")
        if any(map(is_offloaded, part.store.tensors())):
            raise RuntimeError(
                "the optimizer is offloaded; call rlcore.prepare_for_training(model, "
                "optimizer) first"
            )
    return parts


def state_names(part: OptimizerPart, moments: list[str]) -> list[str]:
    return [*moments, MASTER] if part.store.has_master else moments


def state_shards(
    part: OptimizerPart, name: str, values: Tensor, weights: dict[int, list[Shard]]
) -> Iterator[Shard]:
    """A moment or the master weights, laid out as the weights are, so that they load on any
    layout.
    """
    for shard in shards_of_range(weights[part.parameter.data_ptr()], values, part.start):
        replica = shard.replica if part.copy is None else (*shard.replica[:-1], part.copy)
        yield replace(shard, key=f"optimizer.{name}.{shard.key}", replica=replica)


def read_state(parts: list[OptimizerPart], weights: dict[int, list[Shard]]) -> Iterator[Shard]:
    """One tensor at a time, since state in 16 bits is widened on the device."""
    for part in parts:
        for name in state_names(part, part.store.moments()):
            yield from state_shards(part, name, part.store.read(name), weights)


def restore_state(
    part: OptimizerPart,
    moments: list[str],
    stored: dict[str, Blocks],
    weights: dict[int, list[Shard]],
) -> None:
    """The weights must be in place."""
    part.store.reset(moments)
    if not part.store.has_master:
        part.store.reload_master()
    for name in state_names(part, moments):
        with part.store.writing(name) as values:
            for shard in state_shards(part, name, values, weights):
                stored[shard.key].fill(shard)


def _groups(optimizer: Any) -> Iterator[tuple[list[Any], dict[str, Any], dict[str, Any]]]:
    """Each parameter group's kind, the group, and what its optimizer was made with."""
    for inner in torch_optimizers(optimizer):
        for group in inner.param_groups:
            yield [group.get(name) for name in _GROUP_KIND], group, _scheduled(inner.defaults)


def _scheduled(group: dict[str, Any]) -> dict[str, Any]:
    """A schedule that is written in numpy leaves its scalars here."""
    return {name: _without_numpy(group[name]) for name in _SCHEDULED if name in group}


def _without_numpy(value: Any) -> Any:
    if type(value) is dict:
        return {name: _without_numpy(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy, value))
    return value.tolist() if isinstance(value, numpy.generic | numpy.ndarray) else value


def rank_state(view: ModelView, optimizer: Any, scheduler: Any) -> dict[str, Any]:
    """The small things, as plain data."""
    scalers = [] if optimizer is None else loss_scalers(optimizer)
    return {
        "random": random_states(view.device),
        "python_random": random.getstate(),
        "numpy_random": _without_numpy(numpy.random.get_state()),
        "groups": [
            (kind, _scheduled(group), made_with) for kind, group, made_with in _groups(optimizer)
        ],
        "loss_scaler": scalers[0].state_dict() if scalers else {},
        "scheduler": None if scheduler is None else _without_numpy(scheduler.state_dict()),
    }


def restore_random(view: ModelView, state: dict[str, Any]) -> None:
    set_random_states(state["random"], view.device)
    random.setstate(state["python_random"])
    numpy.random.set_state(state["numpy_random"])


def restore_scheduler(scheduler: Any, state: dict[str, Any]) -> None:
    if not is_megatrons_scheduler(scheduler):
        scheduler.load_state_dict(state)
        # torch keeps the present rates in the optimizer, whose state may not be loaded.
        if isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler) and "_last_lr" in state:
            for group, rate in zip(scheduler.optimizer.param_groups, scheduler.get_last_lr()):
                group["lr"] = rate
        return
    before = dict(vars(scheduler))
    scheduler.num_steps = 0  # loading adds to it
    try:
        scheduler.load_state_dict(state)
    except AssertionError as error:
        vars(scheduler).update(before)
        scheduler.step(0)
        raise ValueError(f"the checkpoint has another schedule: {error}") from None
    scheduler.step(0)  # loading sets the groups before it has read the weight decay's schedule


@lasting_tensors()
def restore_settings(optimizer: Any, scheduler: Any, state: dict[str, Any]) -> None:
    """The loss scale, and each group's learning rate.

    Expert parallelism splits groups, so they match by kind.
    """
    for scaler in loss_scalers(optimizer):
        if state["loss_scaler"]:
            scaler.load_state_dict(
                state["loss_scaler"] | {"scale": state["loss_scaler"]["scale"].clone()}
            )
    if is_megatrons_scheduler(scheduler):
        # The scheduler has set the groups, and may have been told to override the checkpoint's
        # schedule.
        return
    seen: list[Any] = []
    for kind, group, made_with in _groups(optimizer):
        alike = [
            (values, first) for stored_kind, values, first in state["groups"] if stored_kind == kind
        ]
        if alike:
            values, first_made_with = alike[min(seen.count(kind), len(alike) - 1)]
            group.update(values)
            changed = [
                name
                for name, value in first_made_with.items()
                if made_with.get(name, value) != value
            ]
            for name in changed:
                message = (
                    f"the optimizer was made with {name}={made_with[name]}, "
                    "but goes on with the checkpoint's"
                )
                warnings.warn(
                    f"{message}; to change that, set it in optimizer.param_groups now", stacklevel=1
                )
        seen.append(kind)
