"""Records which experts a router chooses, and makes it choose given ones."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from .._override import override
from ._moe import routers
from ._versions import patch
from ._view import ModelView


class Steering:
    """Stands in for one router's `RouterReplay`. Its tensors are [tokens, k], for the tokens that the router sees."""

    def __init__(self) -> None:
        self.given: Tensor | None = None  # a token whose entries are -1 is routed as usual
        self.chosen: Tensor | None = None  # in the last pass

    def get_replay_topk(
        self,
        scores: Tensor,
        topk: int,
        num_groups: int | None = None,
        group_topk: int | None = None,
        default_compute_topk: Callable[..., tuple[Tensor, Tensor]] | None = None,
    ) -> tuple[Tensor, Tensor]:
        assert default_compute_topk is not None
        values, experts = default_compute_topk(scores, topk, num_groups, group_topk)
        if self.given is not None:
            experts = experts.where(self.given < 0, self.given)
            values = scores.gather(1, experts)  # so the router still gets its gradient
        self.chosen = experts
        return values, experts


def moe_layer_numbers(config: Any) -> list[int]:
    """Of the whole model, counted from 1 as Megatron does. They make the layer axis of recorded routes."""
    pattern = config.moe_layer_freq if config.num_moe_experts else []
    if isinstance(pattern, int):
        pattern = [index % pattern == 0 for index in range(config.num_layers)]
    return [number for number, is_moe in enumerate(pattern, 1) if is_moe]


def why_not_steerable(config: Any) -> str | None:
    """From the config alone, so that stages without a router give the same answer."""
    if not moe_layer_numbers(config):
        return "routed experts need an MoE model, and this one is dense"
    obstacles = {
        # These choose experts without asking `RouterReplay`.
        "moe_router_load_balancing_type": config.moe_router_load_balancing_type in ("sinkhorn", "quantile_balancing"),
        # A router would see a part of the tokens at a time.
        "mlp_chunks_for_training": getattr(config, "mlp_chunks_for_training", 1) > 1,
        # A captured router runs no Python.
        "cuda_graph_impl": getattr(config, "cuda_graph_impl", "none") != "none",
    }
    for name, applies in obstacles.items():
        if applies:
            return f"routes cannot be recorded or replayed under {name}={getattr(config, name)!r}"
    return None


def check_steerable(view: ModelView) -> None:
    if reason := why_not_steerable(view.config):
        raise ValueError(reason)
    numbers = moe_layer_numbers(view.config)
    for router in routers(view):
        if router.layer_number not in numbers:
            raise ValueError(f"layer {router.layer_number} has experts, which the config's moe_layer_freq does not say")


@patch
@contextlib.contextmanager
def steer_routers(view: ModelView) -> Iterator[dict[int, Steering]]:
    """Megatron's `RouterReplay` keeps a global list and a queue, and the fused router skips it silently.

    Yields this rank's routers by their index among the model's MoE layers.
    """
    numbers, steerings = moe_layer_numbers(view.config), {}
    with contextlib.ExitStack() as stack:
        for router in routers(view):
            steering = steerings[numbers.index(router.layer_number)] = Steering()
            stack.enter_context(override(router, router_replay=steering))
            stack.enter_context(override(router.config, moe_router_fusion=False))
        yield steerings
