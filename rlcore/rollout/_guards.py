"""Torch reads an emptied storage through a null pointer. These turn the usual ways of doing so into errors."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import UntypedStorage

from ._storage import is_away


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
