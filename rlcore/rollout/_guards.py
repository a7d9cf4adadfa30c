"""Torch reads an emptied storage through a null pointer. These turn the usual ways of doing so into errors."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._storage import is_away


@dataclass
class _Guard:
    method: Any
    was_own: bool  # the method was an attribute of the instance, not of its class
    storages: list[UntypedStorage]
    remedy: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(map(is_away, self.storages)):
            raise RuntimeError(f"this needs tensors that are offloaded; call rlcore.{self.remedy} first")
        return self.method(*args, **kwargs)


def guard(target: Any, methods: Iterable[str], storages: Iterable[UntypedStorage], remedy: str) -> None:
    """Makes the methods raise if any of the storages is away, and otherwise puts them back as they were."""
    away = list(filter(is_away, storages))
    for name in (name for name in methods if hasattr(target, name)):
        attributes = vars(target)
        if isinstance(attributes.get(name), _Guard):
            old = attributes.pop(name)
            if old.was_own:
                attributes[name] = old.method
        if away:
            attributes[name] = _Guard(getattr(target, name), name in attributes, away, remedy)


class _AwayGradient(Tensor):
    """The class of a `main_grad` while it is away, for an optimizer that the offload was not told about."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in ("__get__", "numel", "size", "dim", "element_size", "storage", "untyped_storage"):
            raise RuntimeError("the gradients are offloaded; call rlcore.prepare_for_training(model, optimizer) first")
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


def guard_main_grads(parameters: Iterable[Tensor]) -> None:
    for gradient in (getattr(parameter, "main_grad", None) for parameter in parameters):
        if gradient is not None and type(gradient) in (Tensor, _AwayGradient):
            gradient.__class__ = _AwayGradient if is_away(gradient.untyped_storage()) else Tensor
