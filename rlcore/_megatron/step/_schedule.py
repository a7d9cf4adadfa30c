"""Megatron's pipeline schedules, on microbatches of any shape."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._distributed import group_size
from ..._override import override
from .._versions import patch
from .._view import ModelView, wrappers
from ._ddp import gradient_factor
from ._leftovers import drop_inference_tensors, release_dispatched_on_error


def microbatch_count(view: ModelView, fewest: int) -> int:
    """The first count from `fewest` up that the schedule accepts."""
    if len(view.chunks) == 1:
        return max(1, fewest)
    group = view.config.microbatch_group_size_per_vp_stage
    count = max(group, fewest)
    while 0 < count % group < group_size(view.pp):
        count += 1
    return count


@patch
def pipeline_settings(view: ModelView) -> dict[str, Any]:
    """Stages must exchange their shapes, and under virtual pipelining must not batch their sends.

    With two stages the next and the previous rank are the same, and batched sends swap activations
    and gradients.
    """
    settings = {"variable_seq_lengths": True, "overlap_p2p_comm": False}
    if len(view.chunks) > 1:
        settings |= {
            "batch_p2p_comm": False,
            "overlap_p2p_comm": True,
            "overlap_p2p_comm_warmup_flush": False,
        }
    return settings


def run_schedule(
    view: ModelView,
    forward: Callable[[int, Any], Tensor],
    count: int,
    *,
    training: bool,
    settings: dict[str, Any],
) -> None:
    """Runs `forward(index, chunk)` for `count` microbatches, with `settings` in force in the
    model's config.

    On the last stage, `forward` returns a loss. The gradient that results is that of their plain
    sum over microbatches and replicas: what the schedule and DDP divide by is cancelled here.
    """
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

    scale = gradient_factor(view) * (1 if view.config.calculate_per_token_loss else count)

    # Not a closure, or the traceback of an error would hold all that `forward` does.
    forward_step = functools.partial(_forward_step, forward, scale)
    drop_inference_tensors(view.cores[0])
    stages = group_size(view.pp)
    schedule = get_forward_backward_func(stages, len(view.chunks) if len(view.chunks) > 1 else None)
    with _configured(view, pipeline_settings(view) | settings), release_dispatched_on_error(view):
        schedule(
            forward_step_func=forward_step,
            data_iterator=[iter(range(count)) for _ in view.chunks],
            model=view.chunks,
            num_microbatches=count,
            # Unused: the stages exchange their shapes.
            seq_length=group_size(view.tp) * group_size(view.cp),
            micro_batch_size=1,
            forward_only=not training,
            p2p_communicator=P2PCommunicator(view.pp, view.config) if stages > 1 else None,
            pg_collection=view.groups,
        )


@patch
def without_backward(core: Any, output: Tensor) -> Tensor:
    """For an `output` that has no graph. The schedule runs a backward all the same, and the stage
    before waits for the gradient of what it has sent, which this makes zero.
    """
    received = core.decoder.input_tensor
    if core.pre_process:
        received = output.new_zeros(0, requires_grad=True)
    return output + received[:0].sum()


def _forward_step(
    forward: Callable[[int, Any], Tensor], scale: int, indices: Iterator[int], chunk: Any, *_: Any
) -> tuple[Tensor, Any]:
    return forward(next(indices), chunk), functools.partial(_scale_loss, scale)


def _scale_loss(scale: int, loss: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
    tokens = torch.ones((), dtype=torch.int, device=loss.device)
    return loss * scale, tokens, {}


@contextlib.contextmanager
def _configured(view: ModelView, settings: dict[str, Any]) -> Iterator[None]:
    """A wrapper may hold a config of its own."""
    layers = [layer for chunk in view.chunks for layer in wrappers(chunk)]
    configs = {id(layer.config): layer.config for layer in layers if hasattr(layer, "config")}
    with contextlib.ExitStack() as stack:
        for config in configs.values():
            stack.enter_context(override(config, **settings))
        yield
