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
from .._view import ModelView
from ..step import optimizer_links, torch_optimizers


class OptimizerPart(NamedTuple):
    """The part of one parameter that this rank's optimizer updates."""

    parameter: Tensor
    master: Tensor  # in float32; the parameter's own memory if that is float32
    start: int  # in the flattened parameter
    state: dict[str, Any]  # the torch optimizer's, for `master`
    # Which of the distributed optimizer's instances; None if every replica holds it.
    copy: int | None
    bucket: str = ""  # the distributed optimizer's name for the bucket
    bucket_start: int = 0
    bucket_size: int = 0


def optimizer_kind(optimizer: Any) -> str:
    """Refuses an optimizer whose state is not a few float32 numbers for each weight."""
    links = optimizer_links(optimizer)
    for link in links:
        for setting in ("use_precision_aware_optimizer", "optimizer_cpu_offload"):
            if getattr(link.config, setting, False):
                raise ValueError(f"checkpoints do not support {setting}")
        if link.config.optimizer not in ("adam", "sgd"):
            raise ValueError(f"checkpoints do not support optimizer={link.config.optimizer!r}")
        if getattr(getattr(link, "ddp_config", None), "use_megatron_fsdp", False):
            raise ValueError("checkpoints do not support use_megatron_fsdp")
    return links[0].config.optimizer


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
        for master in _masters(link.optimizer):
            yield OptimizerPart(
                parameter_of.get(master, master), master, 0, link.optimizer.state[master], copy=None
            )


def _distributed_parts(link: Any, prefix: str) -> Iterator[OptimizerPart]:
    prefix += f"optimizer.distributed.dp_group_idx_{link.data_parallel_group_idx}"
    # `model_param_group_index_map` misses that float32 parameters are moved to the front of their
    # group.
    parameters = [*link.model_fp32_groups, *link.model_float16_groups]
    masters = [*link.shard_fp32_groups, *link.shard_fp32_from_float16_groups]
    for parameter, master in zip(
        itertools.chain(*parameters), itertools.chain(*masters), strict=True
    ):
        ranges = link._get_model_param_range_map(parameter)
        buffer, _, bucket = link.model_param_gbuf_map[parameter]
        yield OptimizerPart(
            parameter,
            master,
            ranges["param"].start,
            link.optimizer.state[master],
            copy=link.distributed_optimizer_instance_id,
            bucket=f"{prefix}.gbuf_idx_{buffer}.bucket_idx_{bucket}",
            bucket_start=ranges["gbuf_world_in_bucket"].start,
            bucket_size=link.buffers[buffer].buckets[bucket].numel_unpadded,
        )


def _masters(inner: Any) -> list[Tensor]:
    """What a torch optimizer updates."""
    return [master for group in inner.param_groups for master in group["params"]]


def _inner_optimizers(optimizer: Any) -> list[Any]:
    return [link.optimizer for link in optimizer_links(optimizer) if link.optimizer is not None]


def adam_steps(optimizer: Any) -> int:
    """torch's Adam counts for each parameter, and the fused ones for each group. 0 on a rank with
    nothing to train.
    """
    for inner in _inner_optimizers(optimizer):
        groups = [group for group in inner.param_groups if group["params"]]
        for holder in (*inner.state.values(), *groups):
            if "step" in holder:
                return int(holder["step"])
    return 0


@lasting_tensors()
def set_adam_steps(optimizer: Any, steps: int) -> None:
    for inner in _inner_optimizers(optimizer):
        for group in inner.param_groups:
            if isinstance(inner, torch.optim.Adam | torch.optim.AdamW):
                stepped = [master for master in group["params"] if inner.state[master]]
                for master in stepped:
                    device = (
                        master.device if group.get("fused") or group.get("capturable") else "cpu"
                    )
                    inner.state[master]["step"] = torch.tensor(
                        float(steps), dtype=torch.float32, device=device
                    )
            elif "betas" in group and group["params"]:
                group["step"] = steps


def check_master_weights(view: ModelView, optimizer: Any) -> None:
    """Refuses unless `optimizer.reload_model_params()` would reach every master weight, which each
    step writes back.
    """
    held = {id(own) for inner in torch_optimizers(optimizer) for own in _masters(inner)}
    masters = [
        parameter.main_param for parameter in view.parameters() if hasattr(parameter, "main_param")
    ]
    if masters and (
        optimizer is None or any(own is not None and id(own) not in held for own in masters)
    ):
        raise ValueError(
            "the next step would undo this load from its master weights; "
            "pass the model's optimizer="
        )
    if getattr(getattr(optimizer, "config", None), "use_precision_aware_optimizer", False):
        raise ValueError(
            "use_precision_aware_optimizer cannot reload its master weights; load before making it"
        )
    if any(own is not None and is_offloaded(own) for own in masters):
        raise RuntimeError(
            "the optimizer is offloaded; call rlcore.prepare_for_training(model, optimizer) first"
        )
