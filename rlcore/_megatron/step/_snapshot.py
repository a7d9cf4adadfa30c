"""Tells whether what was worked out from a model's modules still holds, without walking them."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._memory import owns_storage
from .._view import ModelView

_REGISTRIES = ("_modules", "_forward_pre_hooks", "_forward_hooks")


class Snapshot:
    """Of each module's class, children, hooks and number of attributes, of each tensor's class,
    and of whatever else is `read` or `watch`ed.

    It holds no tensor, so one that is replaced is freed. Its checks are loops in C over flat
    lists, since they come before every decoding step.
    """

    def __init__(self, view: ModelView) -> None:
        self._sized: list[Mapping[Any, Any]] = []
        self._sizes: list[int] = []
        self._entries, self._values = _Entries(), list[Any]()
        self._slots = _Entries()  # of all parameters and buffers, which may be None
        self._tensors, self._stored_parameters = _Entries(), _Entries()
        self._watched: set[int] = set()

        self.modules = list(view.modules())
        for module in self.modules:
            for name in _REGISTRIES:
                self.watch(self.read(module, name))
            self._count(vars(module))  # a method that is replaced on the instance adds one
            self._add_tensors(self.read(module, "_parameters"), are_parameters=True)
            self._add_tensors(self.read(module, "_buffers"), are_parameters=False)
        self._classes = self._list_classes()

    def read(self, module: nn.Module, name: str) -> Any:
        """An attribute of the instance, or None."""
        attributes = vars(module)
        if name in attributes:
            self._add(attributes, name)
        return attributes.get(name)

    def watch(self, mapping: Mapping[Any, Any]) -> None:
        if id(mapping) not in self._watched:
            self._watched.add(id(mapping))
            self._count(mapping)
            for key in mapping.keys():  # noqa: SIM118 (a script module's are not iterable)
                self._add(mapping, key)

    def is_current(self) -> bool:
        try:
            return (
                list(map(len, self._sized)) == self._sizes
                and all(map(operator.is_, self._entries.values(), self._values))
                and self._list_classes() == self._classes
            )
        except KeyError:
            return False

    def tensors(self) -> list[Tensor]:
        return list(self._tensors.values())

    def has_empty_parameter(self) -> bool:
        """As an offloaded one is."""
        storages = map(Tensor.untyped_storage, self._stored_parameters.values())
        return 0 in map(torch.UntypedStorage.nbytes, storages)

    def _add_tensors(self, registry: Mapping[str, Tensor | None], *, are_parameters: bool) -> None:
        self._count(registry)
        for name, tensor in registry.items():
            self._slots.add(registry, name)
            if tensor is not None:
                self._tensors.add(registry, name)
                if are_parameters and owns_storage(tensor):
                    self._stored_parameters.add(registry, name)

    def _list_classes(self) -> list[type]:
        return [*map(type, self.modules), *map(type, self._slots.values())]

    def _count(self, mapping: Mapping[Any, Any]) -> None:
        self._sized.append(mapping)
        self._sizes.append(len(mapping))

    def _add(self, mapping: Mapping[Any, Any], key: Any) -> None:
        self._entries.add(mapping, key)
        self._values.append(mapping[key])


class _Entries:
    def __init__(self) -> None:
        self._mappings: list[Mapping[Any, Any]] = []
        self._keys: list[Any] = []

    def add(self, mapping: Mapping[Any, Any], key: Any) -> None:
        self._mappings.append(mapping)
        self._keys.append(key)

    def values(self) -> Iterator[Any]:
        """As they are now."""
        return map(operator.getitem, self._mappings, self._keys)
