"""Megatron's MoE routers: their auxiliary losses, what their expert bias counts, and which experts
they choose.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from ..._override import Overrides, override
from .._versions import installed_version, patch, patch_before
from .._view import ModelView
from ._hybrid import hybrid_moe_configs, is_hybrid_model

_HAS_METRICS_TRACKER = (0, 18, 0)


def routers(view: ModelView) -> list[Any]:
    return [module for module in view.modules() if hasattr(module, "apply_z_loss")]


@patch
def unscale_auxiliary_losses(router: Any, undo: contextlib.ExitStack) -> None:
    """In per-token mode, routers multiply their losses by a token count that depends on the layout
    and the version.
    """
    undo.enter_context(override(router, calculate_per_token_loss=False))


@patch_before((0, 20, 0))
def reshape_expert_bias_mask(router: Any, undo: contextlib.ExitStack) -> None:
    """The expert bias combines a padding mask [tokens] with a routing map [tokens, experts], and
    fails.
    """
    count = router._apply_expert_bias

    def count_with_column_mask(routing_map: Tensor, padding_mask: Tensor | None = None) -> None:
        count(
            routing_map, padding_mask=None if padding_mask is None else padding_mask.reshape(-1, 1)
        )

    undo.enter_context(override(router, _apply_expert_bias=count_with_column_mask))


@patch
def skip_fillers_in_expert_bias(
    router: Any, undo: contextlib.ExitStack, has_tokens: Callable[[], bool]
) -> None:
    """A filler cannot be masked whole, or the router would divide by zero.

    So its count has to be skipped.
    """
    count = router._apply_expert_bias

    def count_real_tokens(*args: Any, **kwargs: Any) -> None:
        if has_tokens():
            count(*args, **kwargs)

    undo.enter_context(override(router, _apply_expert_bias=count_real_tokens))


@patch
def set_z_loss_coefficient(router: Any, coefficient: float) -> None:
    """The z-loss is a mean over one rank's tokens, and only its coefficient can weigh that rank
    against the others.
    """
    router.config.moe_z_loss_coeff = coefficient


def set_auxiliary_loss_scale(view: ModelView, scale: Tensor) -> None:
    """For the backward passes that follow. The optimizer's loss scale is applied on top."""
    from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

    scale_loss = view.config.grad_scale_func
    scale = scale.reshape(1)
    MoEAuxLossAutoScaler.set_loss_scale(scale if scale_loss is None else scale_loss(scale))


@patch
def take_auxiliary_losses() -> dict[str, Tensor]:
    """Empties Megatron's global log, which does not tell microbatches apart.

    Returns sums over this rank's layers.
    """
    from megatron.core.transformer.moe import moe_utils

    if installed_version() >= _HAS_METRICS_TRACKER:
        log = moe_utils.get_moe_metrics_tracker().metrics
        sums = {name: entry.values.sum() for name, entry in log.items()}
    else:
        log = moe_utils.get_moe_layer_wise_logging_tracker()
        sums = {name: entry["values"].sum() for name, entry in log.items()}
    log.clear()
    return sums


class Steering:
    """Stands in for one router's `RouterReplay`.

    Its tensors are [tokens, k], for the tokens that the router sees.
    """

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


def moe_layer_numbers(view: ModelView) -> list[int]:
    """Of the whole model, counted from 1 as Megatron does.

    They make the layer axis of recorded routes.
    """
    config, core = view.config, view.cores[0]
    if is_hybrid_model(core):
        return list(hybrid_moe_configs(core))
    pattern = config.moe_layer_freq if config.num_moe_experts else []
    if isinstance(pattern, int):
        pattern = [index % pattern == 0 for index in range(config.num_layers)]
    return [number for number, is_moe in enumerate(pattern, 1) if is_moe]


def why_not_steerable(view: ModelView) -> str | None:
    """From the configs alone, so that stages without a router give the same answer."""
    config = view.config
    if not moe_layer_numbers(view):
        return "routed experts need an MoE model, and this one is dense"
    for number, own in hybrid_moe_configs(view.cores[0]).items():
        for name in ("num_moe_experts", "moe_router_topk"):
            if getattr(own, name) != getattr(config, name):
                return f"routes have one shape, but layer {number} has a {name} of its own"
    obstacles = {
        # These choose experts without asking `RouterReplay`.
        "moe_router_load_balancing_type": config.moe_router_load_balancing_type
        in ("sinkhorn", "quantile_balancing"),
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
    if reason := why_not_steerable(view):
        raise ValueError(reason)
    numbers = moe_layer_numbers(view)
    for router in routers(view):
        if router.layer_number not in numbers:
            raise ValueError(
                f"layer {router.layer_number} has experts, "
                "which the config's moe_layer_freq does not say"
            )


@patch
@contextlib.contextmanager
def steer_routers(view: ModelView) -> Iterator[dict[int, Steering]]:
    """Megatron's `RouterReplay` keeps a global list and a queue, and the fused router skips it
    silently.

    Yields this rank's routers by their index among the model's MoE layers.
    """
    overrides = Overrides()
    steerings = add_steerings(view, overrides)
    with overrides.applied():
        yield steerings


def add_steerings(view: ModelView, overrides: Overrides) -> dict[int, Steering]:
    numbers, steerings = moe_layer_numbers(view), {}
    for router in routers(view):
        steering = steerings[numbers.index(router.layer_number)] = Steering()
        overrides.add(router, router_replay=steering)
        overrides.add(router.config, moe_router_fusion=False)
    return steerings
