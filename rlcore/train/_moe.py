"""Gives MoE auxiliary losses one strength on every layout.

The objective is the sum over layers and microbatches of the auxiliary loss times the microbatch's share of the
scored tokens. The shares add up to 1 over ranks and accumulated calls, and a filler's is 0. Megatron keeps the loss
scale and its log in globals, so both are switched whenever a microbatch starts its forward or its backward.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._collectives import group_rank, group_size
from .._override import override
from ..batching._placement import Placement
from ._metrics import MetricLog
from ._model import ModelView


class AuxiliaryLosses:
    def __init__(self, view: ModelView, gradient_factor: float) -> None:
        self._view, self._gradient_factor = view, gradient_factor
        self._routers = [module for module in view.modules() if hasattr(module, "apply_z_loss")]
        self._z_coefficient = view.config.moe_z_loss_coeff
        self._shards = group_size(view.tp) * group_size(view.cp)
        self._log = MetricLog()
        self._share: Tensor | float = 0.0
        self._z_share, self._has_rows = 1.0, False

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for router in self._routers:  # what per-token mode multiplies by differs between Megatron versions
                stack.enter_context(override(router, calculate_per_token_loss=False))
                count = functools.partial(self._count_for_expert_bias, router._apply_expert_bias)
                stack.enter_context(override(router, _apply_expert_bias=count))
                stack.enter_context(override(router.config, moe_z_loss_coeff=self._z_coefficient))
            _take_logged()
            yield
            self._collect()

    def begin(self, placement: Placement, core: Any, share: Tensor) -> tuple[dict[str, Tensor], Callable[..., None]]:
        """Returns the model's keywords, and a hook to run when this microbatch's backward starts."""
        from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

        view, config = self._view, self._view.config
        real = int(placement.lengths.sum())
        own = np.split(placement.padding, view.sequence_shards, 1)[group_rank(view.tp) % view.sequence_shards]
        keywords, z_share = {}, 1.0
        if real:  # otherwise the router would divide by zero
            padding = placement.padding if core.pre_process else own  # only the first stage shards it by itself
            keywords["padding_mask"] = torch.as_tensor(padding, device=view.device)
            z_share = max(1, int((~own).sum())) * self._shards / real  # the z-loss is a mean over this rank's tokens

        def switch(*_: Any) -> None:
            self._collect()
            self._share, self._z_share, self._has_rows = share, z_share, real > 0 and not placement.is_filler
            scale = (share * self._gradient_factor).reshape(1)
            MoEAuxLossAutoScaler.set_loss_scale(
                scale if config.grad_scale_func is None else config.grad_scale_func(scale)
            )
            for router in self._routers if self._z_coefficient else ():
                router.config.moe_z_loss_coeff = self._z_coefficient * z_share

        switch()
        return keywords, switch

    def metrics(self) -> dict[str, float]:
        """Each loss without its coefficient, as a mean over the MoE layers."""
        view = self._view
        self._log.add({"layers": len(self._routers) / (self._shards * group_size(view.dp))})
        sums = self._log.reduce([*view.replica, view.dp], view.device)
        layers = round(sums.pop("layers"))
        return {f"moe_{name}": value / layers for name, value in sums.items()}

    def _count_for_expert_bias(self, count: Any, routing_map: Tensor, padding_mask: Tensor | None = None) -> None:
        if self._has_rows and padding_mask is not None:
            count(routing_map, padding_mask=padding_mask.reshape(-1, 1))  # 0.16 forgets to give it this shape

    def _collect(self) -> None:
        for name, value in _take_logged().items():
            self._log.add({name: value * self._share * (self._z_share / self._shards if name == "z_loss" else 1)})


def _take_logged() -> dict[str, Tensor]:
    """Empties Megatron's log of auxiliary losses, and returns their sums over this rank's layers."""
    from megatron.core.transformer.moe import moe_utils

    if hasattr(moe_utils, "get_moe_metrics_tracker"):
        log = moe_utils.get_moe_metrics_tracker().metrics
        sums = {name: entry.values.sum() for name, entry in log.items()}
    else:
        log = moe_utils.get_moe_layer_wise_logging_tracker()
        sums = {name: entry["values"].sum() for name, entry in log.items()}
    log.clear()
    return sums
