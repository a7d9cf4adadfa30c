"""Rollouts as plain data, which `torch.load` reads with `weights_only`, and back."""

from __future__ import annotations

import dataclasses
import io
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._checks import subclasses
from ._types import OPTIONAL_FIELDS, Rollout

_SCALARS = frozenset((bool, int, float, str, type(None)))
_FIELDS = frozenset(field.name for field in dataclasses.fields(Rollout)) - {*OPTIONAL_FIELDS}
_CLASS, _ARRAY = "__class__", "__ndarray__"  # keys that no field has


def rollout_state(rollout: Rollout) -> dict[str, Any]:
    """A copy of every attribute, and the name of the class if it is a subclass."""
    kind = type(rollout)
    attributes = {
        field.name: getattr(rollout, field.name) for field in dataclasses.fields(rollout)
    } | vars(rollout)
    state = {name: to_plain(value, f"{kind.__name__}.{name}") for name, value in attributes.items()}
    return state if kind is Rollout else state | {_CLASS: [kind.__module__, kind.__qualname__]}


def rollout_from_state(state: dict[str, Any]) -> Rollout:
    """Like unpickling, it skips `__init__`, whose arguments a subclass may have changed."""
    attributes = {name: from_plain(value) for name, value in state.items() if name != _CLASS}
    if missing := _FIELDS - attributes.keys():
        raise ValueError(f"a rollout in the state lacks {min(missing)!r}")
    rollout = object.__new__(_find_class(*state[_CLASS]) if _CLASS in state else Rollout)
    for name, value in attributes.items():
        object.__setattr__(rollout, name, value)
    return rollout


def _find_class(module: str, name: str) -> type[Rollout]:
    """Among those defined, since a file must not make us import.

    If it is gone, a Rollout takes all its attributes.
    """
    named = [kind for kind in subclasses(Rollout) if kind.__qualname__ == name]
    # A script's module has several names.
    in_module = [kind for kind in named if kind.__module__ == module]
    return (in_module or named or [Rollout])[-1]


def to_plain(value: Any, name: str) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in _SCALARS:
        return value
    if isinstance(value, str):  # of a subclass, such as an enum
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, list) or type(value) is tuple:
        items = (
            value
            if _SCALARS.issuperset(map(type, value))
            else (to_plain(item, name) for item in value)
        )
        return list(items) if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {to_plain(key, name): to_plain(item, name) for key, item in value.items()}
    if isinstance(value, Tensor) and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__:
        copy = value.detach().clone()
        return copy if type(copy) is Tensor else copy.as_subclass(Tensor)
    if type(value) is np.ndarray and not value.dtype.hasobject and value.dtype.names is None:
        data = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        return {_ARRAY: data, "dtype": value.dtype.str, "shape": value.shape}
    try:  # torch reads a few more types, and those that the caller has added to its safe globals
        file = io.BytesIO()
        torch.save(value, file)
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except Exception as error:
        remedy = "use plain data, or torch.serialization.add_safe_globals"
        raise TypeError(
            f"{name} holds a {type(value).__name__}, which torch.load would refuse; {remedy}"
        ) from error


def from_plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(from_plain, value))
    if type(value) is not dict:
        return value
    if _ARRAY in value:
        return (
            np.frombuffer(value[_ARRAY].cpu().numpy().tobytes(), value["dtype"])
            .reshape(value["shape"])
            .copy()
        )
    return {key: from_plain(item) for key, item in value.items()}
