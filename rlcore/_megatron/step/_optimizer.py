"""The optimizers within Megatron's, and its step."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from ..._override import override
from .._versions import patch


def torch_optimizers(optimizer: Any) -> Iterator[Any]:
    """The torch optimizers inside one of Megatron's, or a torch optimizer itself."""
    if hasattr(optimizer, "chained_optimizers"):
        for link in optimizer.chained_optimizers:
            yield from torch_optimizers(link)
    elif hasattr(optimizer, "optimizer"):
        yield from torch_optimizers(optimizer.optimizer)
    elif hasattr(optimizer, "param_groups"):
        yield optimizer
    elif optimizer is not None:
        raise TypeError(f"optimizer must be Megatron's or torch's, not {type(optimizer).__name__}")


def optimizer_links(optimizer: Any) -> list[Any]:
    """Megatron chains one optimizer for the dense weights and, under expert parallelism, one for
    the experts.
    """
    from megatron.core.optimizer import MegatronOptimizer

    if not isinstance(optimizer, MegatronOptimizer):
        raise TypeError(
            f"optimizer must be Megatron's, as from make_optimizer, not {type(optimizer).__name__}"
        )
    if not hasattr(optimizer, "chained_optimizers"):
        return [optimizer]
    return [link for inner in optimizer.chained_optimizers for link in optimizer_links(inner)]


def optimizer_kind(optimizer: Any) -> str:
    """Its name in checkpoints, which refuse state that is not a few numbers for each weight."""
    links = optimizer_links(optimizer)
    for link in links:
        for setting in ("exp_avg_dtype", "exp_avg_sq_dtype"):
            # The offloading optimizer ignores these.
            if (
                getattr(link.config, setting) == torch.uint8
                and not link.config.optimizer_cpu_offload
            ):
                raise ValueError(f"checkpoints do not support FP8 moments, as of {setting}")
        if link.config.optimizer not in ("adam", "sgd"):
            raise ValueError(f"checkpoints do not support optimizer={link.config.optimizer!r}")
        if getattr(getattr(link, "ddp_config", None), "use_megatron_fsdp", False):
            raise ValueError("checkpoints do not support use_megatron_fsdp")
    return links[0].config.optimizer


def loss_scalers(optimizer: Any) -> list[Any]:
    return [
        link.grad_scaler
        for link in optimizer_links(optimizer)
        if getattr(link, "grad_scaler", None)
    ]


@patch
def step_if_finite(optimizer: Any) -> tuple[bool, float]:
    """Whether the weights changed, and the gradient norm.

    Without a loss scaler, Megatron would apply a NaN.
    """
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
    """Each link looks for an overflow in its own gradients only, though the first one's scale
    multiplies the loss.
    """
    states = [scaler.state_dict() for scaler in scalers]
    if len(states) > 1 and states[0]:
        lowest = min(
            states, key=lambda s: (float(s["scale"]), s["hysteresis_tracker"], s["growth_tracker"])
        )
        for scaler in scalers:
            scaler.load_state_dict(lowest | {"scale": lowest["scale"].clone()})


def is_megatrons_scheduler(scheduler: Any) -> bool:
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    return isinstance(scheduler, OptimizerParamScheduler)
