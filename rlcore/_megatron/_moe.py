"""Megatron's MoE routers: the scale and the log of their auxiliary losses, and what their expert bias counts."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._override import override
from ._versions import installed_version, patch, patch_before
from ._view import ModelView

_HAS_METRICS_TRACKER = (0, 18, 0)


def routers(view: ModelView) -> list[Any]:
    return [module for module in view.modules() if hasattr(module, "apply_z_loss")]


@patch
def unscale_auxiliary_losses(router: Any, undo: contextlib.ExitStack) -> None:
    """In per-token mode, routers multiply their losses by a token count that depends on the layout and the version."""
    undo.enter_context(override(router, calculate_per_token_loss=False))


@patch_before((0, 20, 0))
def reshape_expert_bias_mask(router: Any, undo: contextlib.ExitStack) -> None:
    """The expert bias combines a padding mask [tokens] with a routing map [tokens, experts], and fails."""
    count = router._apply_expert_bias

    def count_with_column_mask(routing_map: Tensor, padding_mask: Tensor | None = None) -> None:
        count(routing_map, padding_mask=None if padding_mask is None else padding_mask.reshape(-1, 1))

    undo.enter_context(override(router, _apply_expert_bias=count_with_column_mask))


@patch
def skip_fillers_in_expert_bias(router: Any, undo: contextlib.ExitStack, has_tokens: Callable[[], bool]) -> None:
    """A filler cannot be masked whole, or the router would divide by zero. So its count has to be skipped."""
    count = router._apply_expert_bias

    def count_real_tokens(*args: Any, **kwargs: Any) -> None:
        if has_tokens():
            count(*args, **kwargs)

    undo.enter_context(override(router, _apply_expert_bias=count_real_tokens))


@patch
def set_z_loss_coefficient(router: Any, coefficient: float) -> None:
    """The z-loss is a mean over one rank's tokens, and only its coefficient can weigh that rank against the others."""
    router.config.moe_z_loss_coeff = coefficient


def set_auxiliary_loss_scale(view: ModelView, scale: Tensor) -> None:
    """For the backward passes that follow. The optimizer's loss scale is applied on top."""
    from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

    scale_loss = view.config.grad_scale_func
    scale = scale.reshape(1)
    MoEAuxLossAutoScaler.set_loss_scale(scale if scale_loss is None else scale_loss(scale))


@patch
def take_auxiliary_losses() -> dict[str, Tensor]:
    """Empties Megatron's global log, which does not tell microbatches apart. Returns sums over this rank's layers."""
    from megatron.core.transformer.moe import moe_utils

    if installed_version() >= _HAS_METRICS_TRACKER:
        log = moe_utils.get_moe_metrics_tracker().metrics
        sums = {name: entry.values.sum() for name, entry in log.items()}
    else:
        log = moe_utils.get_moe_layer_wise_logging_tracker()
        sums = {name: entry["values"].sum() for name, entry in log.items()}
    log.clear()
    return sums
