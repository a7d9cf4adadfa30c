"""What Megatron's optimizer holds for each parameter: moments, and float32 master weights."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._entry import lasting_tensors
from ..._memory import is_offloaded
from .._versions import patch
from .._view import ModelView, unwrap
from ..step import is_hybrid, optimizer_links, steppers_of, torch_optimizers
from ._stores import PrecisionAwareStore, Store


class OptimizerPart(NamedTuple):
    """The part of one parameter that this rank's optimizer updates."""

    parameter: Tensor
    start: int  # in the flattened parameter
    store: Store
    # Which of the distributed optimizer's instances; None if every replica holds it.
    copy: int | None
    bucket: str = ""  # the distributed optimizer's name for the bucket
    bucket_start: int = 0
    bucket_size: int = 0


@patch
def optimizer_parts(optimizer: Any) -> Iterator[OptimizerPart]:
    """Megatron's own sharded state depends on the layout or passes through one rank, and needs a
    step to exist.
    """
    links = optimizer_links(optimizer)
    for number, link in enumerate(links):
        if link.optimizer is None:
            continue
        if hasattr(link, "model_param_group_index_map"):
            yield from _distributed_parts(link, f"chained_{number}." if len(links) > 1 else "")
            continue
        halves = (parameter for group in getattr(link, "float16_groups", ()) for parameter in group)
        parameter_of = {parameter.main_param: parameter for parameter in halves}
        stores = _Stores(link)
        for master in _masters(link.optimizer):
            parameter = parameter_of.get(master, master)
            yield OptimizerPart(parameter, 0, stores.of(parameter, 0, master), copy=None)


def _distributed_parts(link: Any, prefix: str) -> Iterator[OptimizerPart]:
    prefix += f"optimizer.distributed.dp_group_idx_{link.data_parallel_group_idx}"
    # `model_param_group_index_map` misses that float32 parameters are moved to the front of their
    # group.
    parameters = [*link.model_fp32_groups, *link.model_float16_groups]
    if link.config.use_precision_aware_optimizer_no_fp8_or_ds_fp8:
        masters = [*link.shard_fp32_groups, *link.shard_float16_groups]
    else:
        masters = [*link.shard_fp32_groups, *link.shard_fp32_from_float16_groups]
    stores = _Stores(link)
    for parameter, master in zip(
        itertools.chain(*parameters), itertools.chain(*masters), strict=True
    ):
        ranges = link._get_model_param_range_map(parameter)
        buffer, _, bucket = link.model_param_gbuf_map[parameter]
        yield OptimizerPart(
            parameter,
            ranges["param"].start,
            stores.of(parameter, ranges["param"].start, master),
            copy=link.distributed_optimizer_instance_id,
            bucket=f"{prefix}.gbuf_idx_{buffer}.bucket_idx_{bucket}",
            bucket_start=ranges["gbuf_world_in_bucket"].start,
            bucket_size=link.buffers[buffer].buckets[bucket].numel_unpadded,
        )


class _Stores:
    """Finds where one link keeps the state of each weight."""

    def __init__(self, link: Any) -> None:
        self._link = link
        self._stepper_of = {
            updated: stepper
            for stepper in steppers_of(link.optimizer)
            for updated in _masters(stepper)
        }

    def of(self, parameter: Tensor, start: int, given: Tensor) -> Store:
        """`given` is what Megatron has given its torch optimizer for this part of the parameter."""
        inner = self._link.optimizer
        weight = parameter.detach().view(-1)[start : start + given.numel()]
        if is_hybrid(inner):
            updated = inner.param_to_inner_param[given]
            mirror = given if given.dtype != parameter.dtype else None
            return Store(weight, self._stepper_of[updated], updated, mirror)
        kind = PrecisionAwareStore if self._link.config.use_precision_aware_optimizer else Store
        return kind(weight, inner, given)


def _masters(inner: Any) -> list[Tensor]:
    """What a torch optimizer updates."""
    return [master for group in inner.param_groups for master in group["params"]]


def _inner_optimizers(optimizer: Any) -> list[Any]:
    return [link.optimizer for link in optimizer_links(optimizer) if link.optimizer is not None]


def adam_steps(optimizer: Any) -> int:
    """torch's Adam counts for each parameter, and the fused ones for each group. 0 on a rank with
    nothing to train.
    """
    for stepper in itertools.chain(*map(steppers_of, _inner_optimizers(optimizer))):
        groups = [group for group in stepper.param_groups if group["params"]]
        for holder in (*stepper.state.values(), *groups):
            if "step" in holder:
                return int(holder["step"])
    return 0


@lasting_tensors()
def set_adam_steps(optimizer: Any, steps: int) -> None:
    """The last part of a load."""
    for inner in _inner_optimizers(optimizer):
        for stepper in steppers_of(inner):
            _set_steps(stepper, steps)
        if is_hybrid(inner):
            _show_steppers_state(inner)


def _set_steps(stepper: Any, steps: int) -> None:
    for group in stepper.param_groups:
        if isinstance(stepper, torch.optim.Adam | torch.optim.AdamW):
            group.pop("step", None)  # the offloading optimizer leaves its own count here
            stepped = [master for master in group["params"] if stepper.state[master]]
            for master in stepped:
                device = master.device if group.get("fused") or group.get("capturable") else "cpu"
                stepper.state[master]["step"] = torch.tensor(
                    float(steps), dtype=torch.float32, device=device
                )
        elif "betas" in group and group["params"]:
            group["step"] = steps


def _show_steppers_state(hybrid: Any) -> None:
    """As the offloading optimizer does after each step."""
    for group in hybrid.param_groups:
        group.pop("step", None)  # it would overwrite FusedAdam's count
    for stepper in steppers_of(hybrid):
        # The next call adds a key to each state, and Adam would take an empty one for ready.
        without_state = [updated for updated, state in stepper.state.items() if not state]
        for updated in without_state:
            del stepper.state[updated]
    hybrid._sync_sub_optimizers_state_to_hdo()


def _keeps_own_masters(optimizer: Any) -> bool:
    """Whether they lie within the torch optimizer, where `main_param` does not show them."""
    config = getattr(optimizer, "config", None)
    settings = ("use_precision_aware_optimizer", "optimizer_cpu_offload")
    return any(getattr(config, setting, False) for setting in settings)


def check_master_weights(view: ModelView, optimizer: Any) -> None:
    """Refuses unless `reload_master_weights` would reach every master weight, which each step
    writes back.
    """
    held = {id(own) for inner in torch_optimizers(optimizer) for own in _masters(inner)}
    # None stands for one that another replica has, or that the torch optimizer keeps.
    masters = [
        parameter.main_param for parameter in view.parameters() if hasattr(parameter, "main_param")
    ]
    shown = [own for own in masters if own is not None]
    hidden = len(shown) < len(masters) or view.record.is_updated_on_host
    if any(id(own) not in held for own in shown) or (hidden and not _trains(optimizer, view)):
        raise ValueError(
            "the next step would undo this load from its master weights; "
            "pass the model's optimizer="
        )
    if _keeps_own_masters(optimizer):
        shown += [x for part in optimizer_parts(optimizer) for x in part.store.tensors()]
    if any(map(is_offloaded, shown)):
        raise RuntimeError(
            "the optimizer is offloaded; call rlcore.prepare_for_training(model, optimizer) first"
        )


def _trains(optimizer: Any, view: ModelView) -> bool:
    if not hasattr(optimizer, "reload_model_params"):
        return False
    links = optimizer_links(optimizer)
    # A distributed optimizer knows its model, and any other holds the parameters themselves.
    cores = {unwrap(chunk) for link in links for chunk in getattr(link, "model_chunks", ())}
    held = {own for inner in torch_optimizers(optimizer) for own in _masters(inner)}
    trained = [parameter for parameter in view.parameters() if parameter.requires_grad]
    return cores.issuperset(view.cores) or held.issuperset(trained)


@patch
def reload_master_weights(optimizer: Any) -> None:
    """After the weights have changed.

    `reload_model_params` passes over the masters in FusedAdam, and in Megatron 0.16 over some of
    those on the host.
    """
    if _keeps_own_masters(optimizer):
        for part in optimizer_parts(optimizer):
            part.store.reload_master()
    elif hasattr(optimizer, "reload_model_params"):
        optimizer.reload_model_params()
