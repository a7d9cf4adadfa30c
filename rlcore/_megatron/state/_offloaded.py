"""The calls of Megatron's that must not start while its state is offloaded."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import UntypedStorage

from .._versions import patch
from .._view import unwrap

Refusals = dict[UntypedStorage, str]  # the error message for each storage that is away

_SAVING = ("state_dict", "sharded_state_dict", "load_state_dict")
_READING_GRADIENTS = ("prepare_grads", "get_grad_norm", "clip_grad_norm", "count_zeros")


@patch
def refuse_while_offloaded(
    chunks: list[Any], optimizer: Any, *, parameters: Refusals, gradients: Refusals, state: Refusals
) -> None:
    """Offloaded tensors refuse by themselves, but not in time for these calls.

    With nothing away, this undoes itself.

    Transformer Engine's layers and the optimizers' fused kernels take raw pointers, which no Python
    class can guard. A step would have counted itself, and a checkpoint would be half written. DDP
    would leave its group coalescing, so that later collectives silently do nothing.
    """
    for chunk in chunks:
        core = unwrap(chunk)
        _refuse(core, ("forward", *_SAVING), parameters)
        for layer in core.modules():
            if next(layer.parameters(recurse=False), None) is not None:
                _refuse(layer, ("forward",), parameters)
        for group in (
            *getattr(chunk, "bucket_groups", ()),
            *getattr(chunk, "expert_parallel_bucket_groups", ()),
        ):
            _refuse(group, ("start_param_sync",), parameters)
            _refuse(group, ("start_grad_sync", "finish_grad_sync"), gradients)
    for level in _levels(optimizer):
        _refuse(level, _READING_GRADIENTS, gradients)
        _refuse(level, ("step", "step_with_ready_grads"), gradients | state | parameters)
        _refuse(level, ("reload_model_params", *_SAVING), state | parameters)


def _levels(optimizer: Any) -> Iterator[Any]:
    """The optimizer and each one within it."""
    if optimizer is not None:
        yield optimizer
        chained = hasattr(optimizer, "chained_optimizers")
        within = (
            optimizer.chained_optimizers if chained else [getattr(optimizer, "optimizer", None)]
        )
        for inner in within:
            yield from _levels(inner)


@dataclass
class _Refusing:
    method: Any
    was_own: bool  # the method was an attribute of the instance, not of its class
    refusals: Refusals

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for storage, refusal in self.refusals.items():
            if not storage.nbytes():
                raise RuntimeError(refusal)
        return self.method(*args, **kwargs)


def _refuse(target: Any, methods: Iterable[str], refusals: Refusals) -> None:
    for name in methods:
        if not hasattr(target, name):
            continue
        attributes = vars(target)
        if isinstance(attributes.get(name), _Refusing):
            old = attributes.pop(name)
            if old.was_own:
                attributes[name] = old.method
        if refusals:
            attributes[name] = _Refusing(getattr(target, name), name in attributes, refusals)
