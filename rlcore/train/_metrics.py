"""Metrics, reduced on the device over microbatches and then over ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._distributed import Group, gather_objects
from ..losses import Max, Min

_REDUCTIONS: dict[str, Callable[[list[float]], Any]] = {"sum": np.sum, "min": np.min, "max": np.max}


class _Entry(NamedTuple):
    name: str
    reduction: str
    value: Any  # a float, or a tensor that has not been read yet


class MetricLog:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def add(self, metrics: Mapping[str, Any]) -> None:
        for name, value in metrics.items():
            reduction = "sum"
            if isinstance(value, Min | Max):
                reduction, value = "min" if isinstance(value, Min) else "max", value.value
            if isinstance(value, Tensor) and value.numel() != 1:
                raise ValueError(f"metric {name!r} must be one number, not {list(value.shape)}")
            value = value.detach().reshape(()) if isinstance(value, Tensor) else float(value)
            self._entries.append(_Entry(name, reduction, value))

    def reduce(self, groups: Sequence[Group], device: torch.device) -> dict[str, float]:
        own = _combine(self._on_host(device))
        everyone = _combine(entry for entries in gather_objects(own, groups) for entry in entries)
        result: dict[str, float] = {}
        for name, _, value in everyone:
            if name in result:
                raise ValueError(f"metric {name!r} is reduced in two ways; wrap it in the same Min or Max every time")
            result[name] = value
        return result

    def _on_host(self, device: torch.device) -> list[_Entry]:
        """Reads all tensors with one wait for the device."""
        tensors = [entry.value.to(device, torch.float64) for entry in self._entries if isinstance(entry.value, Tensor)]
        numbers = iter(torch.stack(tensors).tolist() if tensors else ())
        return [
            entry._replace(value=next(numbers)) if isinstance(entry.value, Tensor) else entry for entry in self._entries
        ]


def _combine(entries: Iterable[_Entry]) -> list[_Entry]:
    values: dict[tuple[str, str], list[float]] = {}
    for name, reduction, value in entries:
        values.setdefault((name, reduction), []).append(value)
    return [
        _Entry(name, reduction, float(_REDUCTIONS[reduction](numbers))) for (name, reduction), numbers in values.items()
    ]
