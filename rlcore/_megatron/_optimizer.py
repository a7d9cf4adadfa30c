"""Megatron's optimizer: its step, and what it holds for each parameter."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._override import override
from ._versions import patch


class Slot(NamedTuple):
    """The part of one parameter that this rank's optimizer updates."""

    parameter: Tensor
    master: Tensor  # in float32; the parameter's own memory if that is float32
    start: int  # in the flattened parameter
    state: dict[str, Any]  # the torch optimizer's, for `master`
    copy: int | None  # which of the distributed optimizer's instances; None if every replica holds it
    bucket: str = ""  # the distributed optimizer's name for the bucket
    bucket_start: int = 0
    bucket_size: int = 0


def optimizer_links(optimizer: Any) -> list[Any]:
    """Megatron chains one optimizer for the dense weights and, under expert parallelism, one for the experts."""
    from megatron.core.optimizer import MegatronOptimizer

    if not isinstance(optimizer, MegatronOptimizer):
        raise TypeError(f"optimizer must be Megatron's, as from make_optimizer, not {type(optimizer).__name__}")
    if not hasattr(optimizer, "chained_optimizers"):
        return [optimizer]
    return [link for inner in optimizer.chained_optimizers for link in optimizer_links(inner)]


def loss_scalers(optimizer: Any) -> list[Any]:
    return [link.grad_scaler for link in optimizer_links(optimizer) if getattr(link, "grad_scaler", None)]


@patch
def step_if_finite(optimizer: Any) -> tuple[bool, float]:
    """Whether the weights changed, and the gradient norm. Without a loss scaler, Megatron would apply a NaN."""
    from megatron.core.optimizer import ChainedOptimizer

    chain = optimizer if hasattr(optimizer, "chained_optimizers") else ChainedOptimizer([optimizer])
    get_norm, update = chain.get_grad_norm, chain.step_with_ready_grads
    norms = []

    def note_norm() -> Any:
        norms.append(get_norm())
        return norms[-1]

    def update_if_finite() -> bool:
        return all(map(math.isfinite, norms)) and update()

    with override(chain, get_grad_norm=note_norm, step_with_ready_grads=update_if_finite):
        updated, norm, _ = chain.step()
    if not updated:
        _align_loss_scalers(loss_scalers(optimizer))
    return bool(updated), math.inf if norm is None else float(norm)


def _align_loss_scalers(scalers: list[Any]) -> None:
    """Each link looks for an overflow in its own gradients only, though the first one's scale multiplies the loss."""
    states = [scaler.state_dict() for scaler in scalers]
    if len(states) > 1 and states[0]:
        lowest = min(states, key=lambda s: (float(s["scale"]), s["hysteresis_tracker"], s["growth_tracker"]))
        for scaler in scalers:
            scaler.load_state_dict(lowest | {"scale": lowest["scale"].clone()})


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
def optimizer_slots(optimizer: Any) -> Iterator[Slot]:
    """Megatron's own sharded state depends on the layout or passes through one rank, and needs a step to exist."""
    links = optimizer_links(optimizer)
    for number, link in enumerate(links):
        if link.optimizer is None:
            continue
        if hasattr(link, "model_param_group_index_map"):
            yield from _distributed_slots(link, f"chained_{number}." if len(links) > 1 else "")
            continue
        halves = (parameter for group in getattr(link, "float16_groups", ()) for parameter in group)
        parameter_of = {parameter.main_param: parameter for parameter in halves}
        for master in (master for group in link.optimizer.param_groups for master in group["params"]):
            yield Slot(parameter_of.get(master, master), master, 0, link.optimizer.state[master], copy=None)


def _distributed_slots(link: Any, prefix: str) -> Iterator[Slot]:
    prefix += f"optimizer.distributed.dp_group_idx_{link.data_parallel_group_idx}"
    # `model_param_group_index_map` misses that float32 parameters are moved to the front of their group.
    parameters = [*link.model_fp32_groups, *link.model_float16_groups]
    masters = [*link.shard_fp32_groups, *link.shard_fp32_from_float16_groups]
    for parameter, master in (pair for groups in zip(parameters, masters) for pair in zip(*groups)):
        ranges = link._get_model_param_range_map(parameter)
        buffer, _, bucket = link.model_param_gbuf_map[parameter]
        yield Slot(
            parameter,
            master,
            ranges["param"].start,
            link.optimizer.state[master],
            copy=link.distributed_optimizer_instance_id,
            bucket=f"{prefix}.gbuf_idx_{buffer}.bucket_idx_{bucket}",
            bucket_start=ranges["gbuf_world_in_bucket"].start,
            bucket_size=link.buffers[buffer].buckets[bucket].numel_unpadded,
        )


def _inner_optimizers(optimizer: Any) -> list[Any]:
    return [link.optimizer for link in optimizer_links(optimizer) if link.optimizer is not None]


def adam_steps(optimizer: Any) -> int:
    """torch's Adam counts for each parameter, and the fused ones for each group. 0 on a rank with nothing to train."""
    for inner in _inner_optimizers(optimizer):
        for holder in (*inner.state.values(), *(group for group in inner.param_groups if group["params"])):
            if "step" in holder:
                return int(holder["step"])
    return 0


def set_adam_steps(optimizer: Any, steps: int) -> None:
    for inner in _inner_optimizers(optimizer):
        for group in inner.param_groups:
            if isinstance(inner, torch.optim.Adam | torch.optim.AdamW):
                for master in (master for master in group["params"] if inner.state[master]):
                    device = master.device if group.get("fused") or group.get("capturable") else "cpu"
                    inner.state[master]["step"] = torch.tensor(float(steps), dtype=torch.float32, device=device)
            elif "betas" in group and group["params"]:
                group["step"] = steps
