"""What verl asks of an engine in one call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tensordict import NonTensorData
from torch import Tensor

from ..._megatron import ModelView


@dataclass(frozen=True, kw_only=True)
class VerlCall:
    engine: Any
    view: ModelView
    data: Any  # a TensorDict of this replica's rows, which also holds the call's options
    loss_function: Callable[..., Any] | None
    training: bool
    has_value_head: bool
    skip_zero_advantages: bool
    share_prefixes: bool | None

    def option(self, name: str, default: Any = None) -> Any:
        value = self.data.get(name, default)
        return value.data if isinstance(value, NonTensorData) else value

    def options(self) -> dict[str, Any]:
        """All entries of `data` that are not per row."""
        items = self.data.items()
        return {name: value.data for name, value in items if isinstance(value, NonTensorData)}

    def is_jagged(self, name: str) -> bool:
        value = self.data.get(name, None)
        return isinstance(value, Tensor) and value.is_nested

    @property
    def loss_name(self) -> str | None:
        """Of one of verl's own loss functions."""
        function = self.loss_function
        while isinstance(function, functools.partial):
            function = function.func
        is_verls = getattr(function, "__module__", None) == "verl.workers.utils.losses"
        return getattr(function, "__name__", None) if is_verls else None

    @property
    def loss_config(self) -> Any:
        """verl's trainers bind it with `functools.partial`."""
        return getattr(self.loss_function, "keywords", {}).get("config")

    @property
    def policy_loss_mode(self) -> str:
        return self.loss_config.policy_loss.get("loss_mode", "vanilla")

    @property
    def skips_rows(self) -> bool:
        """Whether rows without an advantage are left out. In "dro", they have a gradient."""
        if not (self.skip_zero_advantages and self.training and self.loss_name == "ppo_loss"):
            return False
        config = self.loss_config
        return not (config.use_kl_loss or config.entropy_coeff or self.policy_loss_mode == "dro")

    @property
    def replay_mode(self) -> str | None:
        """verl's "R2" or "R3", if this call records or replays routes."""
        mode = self.engine.engine_config.router_replay.mode
        is_on = self.option("enable_routing_replay") and not self.has_value_head
        return mode if is_on and mode != "disabled" else None

    @property
    def records_routes(self) -> bool:
        is_first_pass = not self.training and self.option("routed_experts") is None
        return self.replay_mode == "R2" and is_first_pass

    @property
    def replays_routes(self) -> bool:
        return self.replay_mode is not None and not self.records_routes
