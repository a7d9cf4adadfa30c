"""Megatron's optimizer for a model, and its step."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from .._checks import check_positive
from .._distributed import collectively, differ_from_megatrons
from .._entry import entry_point
from .._megatron import (
    ModelView,
    allow_optimizer_config_without_te,
    quiet_fallbacks,
    view_or_raise,
    weight_shards,
)
from .._megatron.step import (
    check_reduced,
    ddp_setting,
    is_megatrons_scheduler,
    loss_scalers,
    make_offloading_optimizer,
    offload_needs_precision_aware,
    optimizer_kind,
    optimizer_links,
    step_if_finite,
    torch_optimizers,
)


@entry_point
def make_optimizer(model: Any, *, lr: float, **optimizer_config: Any) -> Any:
    """Megatron's optimizer for a model that `wrap_ddp` has wrapped. Every rank must call it.

    Precision and sharding are read from the model, and a float16 model gets loss scaling.
    `optimizer_config` goes to Megatron's `OptimizerConfig`, whose defaults are Adam with
    `weight_decay=0.01` and `clip_grad=1.0`. It warns if `save_checkpoint` would refuse the result.
    """
    view = view_or_raise(model)
    with quiet_fallbacks():
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    allow_optimizer_config_without_te()
    with collectively(view.all_ranks) as ranks:
        check_positive("lr", lr, or_zero=True)
        if not all(hasattr(chunk, "ddp_config") for chunk in view.chunks):
            raise ValueError(
                "Megatron's optimizer needs a model in DDP; call rlcore.wrap_ddp first"
            )
        view.check_resident(training=True)
        from_model = {name: getattr(view.config, name) for name in ("bf16", "fp16", "params_dtype")}
        for name in ("use_distributed_optimizer", "overlap_param_gather"):
            from_model[name] = ddp_setting(view.chunks[0], name)
        for name, value in from_model.items():
            if optimizer_config.get(name, value) != value:
                raise ValueError(
                    f"{name}={optimizer_config[name]}, but the model and its DDP have {value}"
                )
        config = OptimizerConfig(lr=lr, **_with_memory_settings(from_model | optimizer_config))
        numbers = {name: x for name, x in vars(config).items() if isinstance(x, int | float | str)}
        ranks.compare(numbers | {"config_logger_dir": None})

    groups = (
        {"pg_collection": view.groups, "use_gloo_process_groups": False}
        if _has_own_groups(view)
        else {}
    )
    make = make_offloading_optimizer if config.optimizer_cpu_offload else get_megatron_optimizer
    optimizer = make(config, view.chunks, **groups)
    view.record.is_updated_on_host = config.optimizer_cpu_offload
    param_groups = [group for inner in torch_optimizers(optimizer) for group in inner.param_groups]
    for group in param_groups:
        # Only Megatron's scheduler would spare norms and biases.
        group["weight_decay"] *= group.get("wd_mult", 1.0)
        # Megatron's scheduler would take a None for its own, and fail after warm-up.
        if group.get("min_lr", 0) is None:
            del group["min_lr"]
    if loss_scalers(optimizer):
        for core in view.cores:
            core.config.grad_scale_func = optimizer.scale_loss
    _warn_if_it_cannot_be_saved(view, optimizer)
    return optimizer


def _with_memory_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Checks `optimizer_cpu_offload` and `use_precision_aware_optimizer`, and completes them."""
    offloads = settings.get("optimizer_cpu_offload", False)
    if offloads and offload_needs_precision_aware():
        settings = {"use_precision_aware_optimizer": True} | settings
    needs_sharding = settings.get("use_precision_aware_optimizer") or (
        offloads and settings["params_dtype"] != torch.float32
    )
    if needs_sharding and not settings["use_distributed_optimizer"]:
        name = "optimizer_cpu_offload" if offloads else "use_precision_aware_optimizer"
        raise ValueError(f"{name} needs a model from wrap_ddp(..., shard_optimizer=True)")
    fraction = settings.get("optimizer_offload_fraction")
    if (offloads and fraction is None) or (fraction and not offloads):
        warnings.warn(
            "the optimizer moves nothing to the host unless you pass both "
            "optimizer_cpu_offload=True and an optimizer_offload_fraction, such as 1.0",
            stacklevel=4,
        )
    elif fraction and not 0 <= fraction <= 1:
        warnings.warn(
            f"optimizer_offload_fraction={fraction} is not from 0 to 1, "
            "so the optimizer moves all weights to the host or none",
            stacklevel=4,
        )
    return settings


def _warn_if_it_cannot_be_saved(view: ModelView, optimizer: Any) -> None:
    """Otherwise the run would learn it at its first save, hours later."""
    try:
        optimizer_kind(optimizer)
        weight_shards(view)
    except Exception as error:  # a model of any class may train, whatever this makes of it
        warnings.warn(f"save_checkpoint will refuse this run: {error}", stacklevel=4)
        return
    if view.config.fp8:  # its state comes with the first forward pass
        warnings.warn(
            "save_checkpoint will refuse this run if its FP8 recipe keeps scales between steps, "
            "as delayed scaling does",
            stacklevel=4,
        )


def _has_own_groups(view: ModelView) -> bool:
    own = {"tensor_model": view.tp, "context": view.cp, "pipeline_model": view.pp, "data": view.dp}
    return differ_from_megatrons(own)


@entry_point
def optimizer_step(model: Any, optimizer: Any, scheduler: Any = None) -> dict[str, Any]:
    """Updates the weights, advances the scheduler by one, and zeroes the gradients.

    Every rank must call it.

    Returns `grad_norm`, before clipping, and `updated`. If the norm is not finite, `updated` is
    False, and the weights and the scheduler stay as they are. `scheduler` is Megatron's
    `OptimizerParamScheduler` or one of torch's. It refuses gradients that
    `megatron_forward_backward` has left unreduced.
    """
    view = view_or_raise(model)

    with collectively(view.all_ranks):
        links = optimizer_links(optimizer)
        view.check_resident(training=True)
        if not all(hasattr(chunk, "zero_grad_buffer") for chunk in view.chunks):
            raise ValueError("model must be the chunks that wrap_ddp returned")
        if (
            isinstance(getattr(scheduler, "optimizer", None), torch.optim.Optimizer)
            and len(links) > 1
        ):
            raise ValueError(
                "a torch scheduler drives one torch optimizer, but the experts have another; "
                "use Megatron's OptimizerParamScheduler"
            )
        check_reduced(view)

    view.weights.note_change()
    updated, grad_norm = step_if_finite(optimizer)
    if updated and is_megatrons_scheduler(scheduler):
        scheduler.step(1)
    elif updated and scheduler is not None:
        scheduler.step()
    for chunk in view.chunks:
        chunk.zero_grad_buffer()
    optimizer.zero_grad()
    return {"grad_norm": grad_norm, "updated": updated}
