"""Megatron's schedule for the learning rate, from the few numbers that a run chooses."""

from __future__ import annotations

from typing import Any

from .._checks import check_choice, check_int, check_positive
from .._megatron.step import optimizer_links


def make_scheduler(
    optimizer: Any,
    *,
    warmup_steps: int = 0,
    total_steps: int | None = None,
    decay: str | None = None,
    min_lr: float = 0.0,
) -> Any:
    """Megatron's `OptimizerParamScheduler`, to pass to `optimizer_step` and to checkpoints.

    The first `warmup_steps` updates rise evenly towards the optimizer's `lr`, and none has a rate
    of 0. The rate then stays there or, given `total_steps`, falls to `min_lr` after that many
    updates in all. `decay` is "cosine", the default, or "linear". Weight decay stays as it is.
    """
    config = optimizer_links(optimizer)[0].config
    check_int("warmup_steps", warmup_steps, 0)
    check_int("total_steps", total_steps, 1, optional=True)
    if total_steps is not None and total_steps <= warmup_steps:
        raise ValueError(
            f"total_steps={total_steps} includes the warm-up, so it must be above {warmup_steps}"
        )
    check_choice("decay", decay, ("cosine", "linear", None))
    check_positive("min_lr", min_lr, or_zero=True)
    if min_lr > config.lr:
        raise ValueError(f"min_lr={min_lr} is above the optimizer's lr of {config.lr}")
    if total_steps is None and (min_lr or decay):
        raise ValueError("decay and min_lr need total_steps, without which the rate never falls")
    if config.min_lr not in (None, min_lr):  # Megatron would let that one win
        raise ValueError(f"min_lr={min_lr}, but the optimizer was made with {config.min_lr}")
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    return OptimizerParamScheduler(
        optimizer,
        init_lr=config.lr / (warmup_steps + 1),
        max_lr=config.lr,
        min_lr=min_lr,
        lr_warmup_steps=warmup_steps,
        lr_decay_steps=total_steps or warmup_steps + 1,
        lr_decay_style=(decay or "cosine") if total_steps else "constant",
        start_wd=config.weight_decay,
        end_wd=config.weight_decay,
        wd_incr_steps=1,
        wd_incr_style="constant",
    )
