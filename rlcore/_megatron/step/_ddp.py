"""Megatron's DDP: when gradients are reduced, how they add up over calls, and when the weights are
whole.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ..._checks import warn_once
from ..._distributed import Group, group_size
from .._record import record_of
from .._versions import patch
from .._view import ModelView, unwrap
from .._weight_state import WeightState
from ._frozen import tied_copies


def gradient_buffers(chunk: Any) -> list[Any]:
    """The flat buffers of Megatron's DDP. On any other module, `buffers` is a method."""
    if not hasattr(chunk, "expert_parallel_buffers"):
        return []
    return [*chunk.buffers, *chunk.expert_parallel_buffers]


def ddp_setting(chunk: Any, name: str) -> bool:
    """False for a chunk that is not wrapped."""
    return bool(getattr(getattr(chunk, "ddp_config", None), name, False))


@patch
@contextlib.contextmanager
def whole_parameters(chunks: list[Any], *, gather: bool = True) -> Iterator[None]:
    """Under `overlap_param_gather`, an optimizer step leaves each rank with only its shard of the
    new weights.

    This gathers them (a data-parallel collective) and keeps DDP's hooks quiet meanwhile. Afterwards
    the weights count as not gathered, since Megatron would otherwise miss a step that comes before
    the next backward.
    """
    overlapped = [chunk for chunk in chunks if ddp_setting(chunk, "overlap_param_gather")]
    groups = [
        group
        for chunk in overlapped
        for group in chunk.bucket_groups + chunk.expert_parallel_bucket_groups
    ]
    for group in groups:
        # This only waits, for a gather that may predate the step.
        if group.param_gather_handle is not None:
            group.start_param_sync(force_sync=True)
        if gather:
            with torch.no_grad():
                group.start_param_sync(force_sync=True)
        group.param_gather_dispatched = True
    try:
        yield
    finally:
        for group in groups:
            group.param_gather_dispatched = False


def gather_parameters(chunks: list[Any]) -> None:
    """Makes the weights whole, and waits for any gather that is still writing to them."""
    with whole_parameters(chunks):
        pass


def _is_wrapped(view: ModelView) -> bool:
    return hasattr(view.chunks[0], "finish_grad_sync")


def gradient_factor(view: ModelView) -> int:
    """Undoes the mean that DDP takes over data- and context-parallel ranks."""
    return 1 if view.config.calculate_per_token_loss else group_size(view.dp) * group_size(view.cp)


def _reduced_chunks(view: ModelView) -> list[Any]:
    """The wrapped ones whose last backward ended in a reduction."""
    reduced = [
        chunk
        for chunk, core in zip(view.chunks, view.cores)
        if record_of(core).gradients_are_reduced
    ]
    return reduced if _is_wrapped(view) else []


def _note_reduced(view: ModelView, reduced: bool, *, awaited: bool = False) -> None:
    for core in view.cores:
        record_of(core).gradients_are_reduced = reduced
        record_of(core).gradients_await_reduction = awaited


def holds_reduced_gradients(view: ModelView) -> bool:
    return _holds_gradients(_reduced_chunks(view))


def _holds_gradients(chunks: list[Any]) -> bool:
    buffers = [buffer for chunk in chunks for buffer in gradient_buffers(chunk)]
    return any(bool(bound != 0) for buffer in buffers for bound in buffer.grad_data.aminmax())


class _Settling:
    """One of DDP's methods after which no gradient waits for a reduction.

    It refers to the chunk weakly, so that a dropped model is still freed at once.
    """

    def __init__(self, chunk: Any, name: str) -> None:
        self._chunk, self._name = weakref.ref(chunk), name
        self._override = vars(chunk).get(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        chunk = self._chunk()
        method = self._override or functools.partial(getattr(type(chunk), self._name), chunk)
        result = method(*args, **kwargs)
        core = unwrap(chunk)
        if record_of(core).gradients_await_reduction:
            record_of(core).gradients_await_reduction = False
            WeightState([core]).note_change()  # Megatron updates an expert bias right after
        return result


@patch
def await_reduction(chunk: Any) -> None:
    """DDP does not record whether its gradients are reduced, and a caller may reduce them."""
    for name in ("finish_grad_sync", "zero_grad_buffer"):
        if not isinstance(vars(chunk).get(name), _Settling):
            setattr(chunk, name, _Settling(chunk, name))
    record_of(unwrap(chunk)).gradients_await_reduction = True


def _needs_reduction(view: ModelView) -> bool:
    """Whether this rank's gradients are only a part of some weight's."""
    if group_size(view.dp) * group_size(view.cp) > 1:
        return True
    if any(copy.requires_grad for copy in tied_copies(view)):
        return True
    if group_size(view.tp) == 1:
        return False
    return view.config.sequence_parallel or any(
        parameter.requires_grad and ("q_layernorm" in name or "k_layernorm" in name)
        for core in view.cores
        for name, parameter in core.named_parameters()
    )


def check_reduced(view: ModelView) -> None:
    """Before a step. Otherwise each rank would apply its own part of the gradient."""
    waiting = [chunk for chunk in view.chunks if record_of(unwrap(chunk)).gradients_await_reduction]
    if waiting and _needs_reduction(view) and _holds_gradients(waiting):
        raise RuntimeError(
            "the gradients have not been reduced, since the last training call had "
            "sync_grads=False or failed. They are kept: make one more call with sync_grads=True, "
            "or drop them with zero_grad_buffer() on each chunk"
        )


def check_reducible(view: ModelView, sync_grads: bool, holds_reduced: bool) -> None:
    config = view.config
    if holds_reduced and not sync_grads:
        raise ValueError(
            "sync_grads=False would mix unreduced gradients into the reduced ones of an earlier "
            "call; "
            "call zero_grad_buffer() on each chunk first, or pass sync_grads=False to that call too"
        )
    if not sync_grads and config.defer_embedding_wgrad_compute:
        raise ValueError(
            "defer_embedding_wgrad_compute loses the head's gradient under sync_grads=False"
        )
    needs_reduction = _needs_reduction(view)
    if needs_reduction and not _is_wrapped(view):
        remedy = "wrap the model with rlcore.wrap_ddp or Megatron's DDP"
        raise ValueError(f"on this layout gradients need a reduction; {remedy}")
    if _is_wrapped(view):
        for chunk in view.chunks:
            _check_frozen_before_wrapping(chunk, needs_reduction)


def _check_frozen_before_wrapping(chunk: Any, needs_reduction: bool) -> None:
    """DDP looks once at which parameters train."""
    if not hasattr(chunk, "params_with_grad"):  # one of the FSDP wrappers
        return
    remedy = "add, freeze and unfreeze parameters before wrap_ddp"
    known = set(chunk.params_with_grad)
    overlaps = ddp_setting(chunk, "overlap_grad_reduce") or ddp_setting(
        chunk, "overlap_param_gather"
    )
    for name, parameter in unwrap(chunk).named_parameters():
        if parameter.requires_grad and parameter not in known:
            message = f"{name} trains, but DDP and Megatron's optimizer do not know of it; {remedy}"
            if needs_reduction:
                raise ValueError(message)
            warn_once(message)  # a torch optimizer would find its gradient
            return
        if overlaps and parameter in known and not parameter.requires_grad:
            raise ValueError(
                f"{name} is frozen, but DDP's overlap would wait for its gradient; {remedy}"
            )


@patch
def drop_aliased_grads(parameters: list[nn.Parameter]) -> None:
    """Megatron's float32 optimizer leaves `grad` pointing at `main_grad`, which DDP would then add
    to itself.
    """
    for parameter in parameters:
        if parameter.grad is parameter.main_grad:  # type: ignore[attr-defined]
            parameter.grad = None


@patch
@contextlib.contextmanager
def accumulating(
    view: ModelView, sync_grads: bool, holds_reduced: bool
) -> Iterator[dict[str, Any]]:
    """Yields the config settings for a training call.

    Reducing a gradient twice would multiply it, so any that an earlier call reduced is set aside
    and added at the end.
    """
    view.weights.note_change()
    if not _is_wrapped(view):
        yield {"finalize_model_grads_func": None}
        return
    from megatron.core.distributed import finalize_model_grads

    finalize = view.config.finalize_model_grads_func or finalize_model_grads
    parameters = [p for chunk in view.chunks for p in chunk.parameters() if hasattr(p, "main_grad")]
    drop_aliased_grads(parameters)
    earlier = [parameter.main_grad.clone() for parameter in parameters] if holds_reduced else []
    for chunk in _reduced_chunks(view):
        chunk.zero_grad_buffer()
    _note_reduced(view, False)
    for chunk in view.chunks:
        await_reduction(chunk)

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
        _note_reduced(view, True)
    else:
        with no_sync():
            yield {"finalize_model_grads_func": None, "no_sync_func": None, "grad_sync_func": None}
    for parameter, gradient in zip(parameters, earlier):
        parameter.main_grad += gradient


def snapshot_gradients(view: ModelView) -> Callable[[], None]:
    """Returns a function that puts them back as they are now.

    It keeps a copy unless they are all zero.
    """
    parameters = [p for chunk in view.chunks for p in chunk.parameters() if p.requires_grad]
    gradients = [getattr(parameter, "main_grad", parameter.grad) for parameter in parameters]
    nonzero = [gradient.any() for gradient in gradients if gradient is not None]
    all_zero = not nonzero or not torch.stack(nonzero).any()
    copies = [None if all_zero or gradient is None else gradient.clone() for gradient in gradients]
    were_reduced = bool(_reduced_chunks(view))
    awaited = view.record.gradients_await_reduction

    def restore() -> None:
        if _is_wrapped(view):
            for chunk in view.chunks:
                chunk.zero_grad_buffer()
            _note_reduced(view, were_reduced, awaited=awaited)
        for parameter, copy in zip(parameters, copies):
            if not hasattr(parameter, "main_grad"):
                parameter.grad = copy
            elif copy is not None:
                parameter.main_grad.copy_(copy)

    return restore


def parameter_gather_groups(chunks: list[Any]) -> list[Group]:
    """Orthogonal groups whose product covers the ranks that `gather_parameters` waits for."""
    overlapped = [chunk for chunk in chunks if ddp_setting(chunk, "overlap_param_gather")]
    if not overlapped:
        return []
    # The replicas of experts may lie across TP.
    has_experts = any(chunk.expert_parallel_buffers for chunk in overlapped)
    return [overlapped[0].tp_group if has_experts else None, overlapped[0].dp_cp_group]
