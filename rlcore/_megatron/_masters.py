"""The float32 copy of 16-bit weights that Megatron's optimizers keep, and write back at each step."""

from __future__ import annotations

from typing import Any

from .._storage import is_offloaded
from ._ddp import torch_optimizers
from ._view import ModelView


def check_master_weights(view: ModelView, optimizer: Any) -> None:
    """Refuses unless `optimizer.reload_model_params()` would reach every such copy."""
    held = {id(own) for inner in torch_optimizers(optimizer) for group in inner.param_groups for own in group["params"]}
    parameters = [parameter for core in view.cores for parameter in core.parameters()]
    masters = [parameter.main_param for parameter in parameters if hasattr(parameter, "main_param")]
    if masters and (optimizer is None or any(own is not None and id(own) not in held for own in masters)):
        raise ValueError("the next step would undo this load from its master weights; pass the model's optimizer=")
    if getattr(getattr(optimizer, "config", None), "use_precision_aware_optimizer", False):
        raise ValueError("use_precision_aware_optimizer cannot reload its master weights; load before making it")
    if any(own is not None and is_offloaded(own) for own in masters):
        raise RuntimeError("the optimizer is offloaded; call rlcore.prepare_for_training(model, optimizer) first")
