"""When gradients are reduced, and how they add up over calls."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from .._collectives import group_size
from ._model import ModelView, gradient_buffers

_reduced: weakref.WeakSet[Any] = weakref.WeakSet()  # chunks whose last backward ended in a reduction
_backward_calls: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def backward_calls(view: ModelView) -> int:
    """Grows whenever the weights may be about to change."""
    return _backward_calls.get(view.cores[0], 0)


def _is_wrapped(view: ModelView) -> bool:
    return hasattr(view.chunks[0], "finish_grad_sync")


def gradient_factor(view: ModelView) -> int:
    """Undoes the mean that DDP takes over data- and context-parallel ranks."""
    return 1 if view.config.calculate_per_token_loss else group_size(view.dp) * group_size(view.cp)


def holds_reduced_gradients(view: ModelView) -> bool:
    buffers = [buffer for chunk in view.chunks if chunk in _reduced for buffer in gradient_buffers(chunk)]
    return any(bool(bound != 0) for buffer in buffers for bound in buffer.grad_data.aminmax())


def check_reducible(view: ModelView, sync_grads: bool, holds_reduced: bool) -> None:
    config, core = view.config, view.cores[0]
    if holds_reduced and not sync_grads:
        raise ValueError(
            "sync_grads=False would mix unreduced gradients into the reduced ones of an earlier call; "
            "call zero_grad_buffer() on each chunk first, or pass sync_grads=False to that call too"
        )
    if not sync_grads and config.defer_embedding_wgrad_compute:
        raise ValueError("defer_embedding_wgrad_compute loses the head's gradient under sync_grads=False")
    needs_reduction = (
        group_size(view.dp) * group_size(view.cp) > 1
        or (group_size(view.pp) > 1 and getattr(core, "share_embeddings_and_output_weights", False))
        or (group_size(view.tp) > 1 and (config.sequence_parallel or config.qk_layernorm))
    )
    if needs_reduction and not _is_wrapped(view):
        raise ValueError(
            "on this layout gradients need a reduction; wrap the model with rlcore.wrap_ddp or Megatron's DDP"
        )


@contextlib.contextmanager
def accumulating(view: ModelView, sync_grads: bool, holds_reduced: bool) -> Iterator[dict[str, Any]]:
    """Yields the config settings for a training call.

    Reducing a gradient twice would multiply it, so any that an earlier call reduced is set aside and added at the end.
    """
    _backward_calls[view.cores[0]] = backward_calls(view) + 1
    if not _is_wrapped(view):
        yield {"finalize_model_grads_func": None}
        return
    from megatron.core.distributed import finalize_model_grads

    finalize = view.config.finalize_model_grads_func or finalize_model_grads
    parameters = [p for chunk in view.chunks for p in chunk.parameters() if hasattr(p, "main_grad")]
    for parameter in parameters:
        if parameter.grad is parameter.main_grad:  # left by a float32 optimizer; DDP would add it to itself
            parameter.grad = None
    earlier = [parameter.main_grad.clone() for parameter in parameters] if holds_reduced else []
    for chunk in view.chunks:
        if chunk in _reduced:
            _reduced.remove(chunk)
            chunk.zero_grad_buffer()

    @contextlib.contextmanager
    def no_sync() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for chunk in view.chunks:
                stack.enter_context(chunk.no_sync())
            yield

    def finalize_unscaled(model: Any, _num_tokens: Any = None, **options: Any) -> None:
        finalize(model, None, **options)  # the loss has already divided by its totals

    if sync_grads:
        yield {"finalize_model_grads_func": finalize_unscaled, "no_sync_func": no_sync}
        _reduced.update(view.chunks)
    else:
        with no_sync():
            yield {"finalize_model_grads_func": None, "no_sync_func": None, "grad_sync_func": None}
    for parameter, gradient in zip(parameters, earlier):
        parameter.main_grad += gradient
