"""Gives MoE auxiliary losses one strength on every layout.

The objective is the sum over layers and microbatches of the auxiliary loss times the microbatch's
share of the scored tokens. The shares add up to 1 over ranks and accumulated calls, and a filler's
is 0. Megatron keeps the loss scale and its log in globals, so both are switched whenever a
microbatch starts its forward or its backward.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._distributed import gather_objects, group_rank, group_size
from .._megatron import ModelView
from .._megatron.step import (
    gradient_factor,
    is_hybrid_model,
    reshape_expert_bias_mask,
    routers,
    set_auxiliary_loss_scale,
    set_z_loss_coefficient,
    skip_fillers_in_expert_bias,
    take_auxiliary_losses,
    unscale_auxiliary_losses,
)
from .._override import override
from ..batching import MicrobatchLayout
from ._metrics import MetricLog, reduce_metrics


@dataclass(frozen=True)
class MicrobatchWeight:
    share: float  # of the step's scored tokens
    # Turns the z-loss, a mean over this rank's tokens, into its part of the microbatch's mean.
    z_share: float
    has_tokens: bool
    padding_mask: Tensor | None  # for the model


class AuxiliaryLosses:
    def __init__(self, view: ModelView) -> None:
        self._view = view
        self._routers = routers(view)
        self._z_coefficient = view.config.moe_z_loss_coeff
        self._shards = group_size(view.tp) * group_size(view.cp)
        self._log = MetricLog()
        self._current = MicrobatchWeight(
            share=0.0, z_share=1.0, has_tokens=False, padding_mask=None
        )

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for router in self._routers:
                unscale_auxiliary_losses(router, undo)
                reshape_expert_bias_mask(router, undo)
                skip_fillers_in_expert_bias(router, undo, lambda: self._current.has_tokens)
                undo.enter_context(override(router.config, moe_z_loss_coeff=self._z_coefficient))
            take_auxiliary_losses()  # those of earlier passes
            yield
            self._collect()

    def weigh(self, layout: MicrobatchLayout, core: Any, share: float) -> MicrobatchWeight:
        view = self._view
        tokens = layout.token_count
        if not tokens:  # with all of them masked, the router would divide by zero
            return MicrobatchWeight(share, z_share=1.0, has_tokens=False, padding_mask=None)
        shards = view.sequence_shards
        own_padding = np.split(layout.padding, shards, 1)[group_rank(view.tp) % shards]
        own_tokens = max(1, int((~own_padding).sum()))
        # Only the first stage of a GPTModel can be relied on to shard the mask by itself.
        padding = layout.padding if core.pre_process and not is_hybrid_model(core) else own_padding
        return MicrobatchWeight(
            share,
            z_share=own_tokens * self._shards / tokens,
            has_tokens=True,
            padding_mask=torch.as_tensor(padding, device=view.device),
        )

    def switch_to(self, weight: MicrobatchWeight) -> None:
        """Call it when a microbatch starts its forward, and again when it starts its backward."""
        self._collect()
        self._current = weight
        scale = weight.share * gradient_factor(self._view)
        set_auxiliary_loss_scale(self._view, torch.as_tensor(scale, device=self._view.device))
        if self._z_coefficient:
            for router in self._routers:
                set_z_loss_coefficient(router, self._z_coefficient * weight.z_share)

    def metrics(self) -> dict[str, float]:
        """Each loss without its coefficient, as a mean over the MoE layers."""
        view = self._view
        self._log.add({"layers": len(self._routers) / (self._shards * group_size(view.dp))})
        sums = reduce_metrics(gather_objects(self._log.own(view.device), view.all_ranks))
        layers = round(sums.pop("layers"))
        return {f"moe_{name}": value / layers for name, value in sums.items()}

    def _collect(self) -> None:
        weight = self._current
        for name, value in take_auxiliary_losses().items():
            part = weight.z_share / self._shards if name == "z_loss" else 1
            self._log.add({name: value * weight.share * part})
