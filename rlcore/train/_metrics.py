"""Metrics, reduced on the device over microbatches and then over ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, SupportsFloat

import numpy as np
import torch
from torch import Tensor

from ..losses import Max, Min

_REDUCTIONS: dict[str, Callable[[list[float]], Any]] = {"sum": np.sum, "min": np.min, "max": np.max}


class Entry(NamedTuple):
    name: str
    reduction: str
    value: Any  # a float, or a tensor that has not been read yet


class MetricLog:
    def __init__(self) -> None:
        self._entries: list[Entry] = []

    def add(self, metrics: Mapping[str, Any]) -> None:
        for name, value in metrics.items():
            reduction = "sum"
            if isinstance(value, Min | Max):
                reduction, value = "min" if isinstance(value, Min) else "max", value.value
            self._entries.append(Entry(name, reduction, _as_number(name, value)))

    def own(self, device: torch.device) -> list[Entry]:
        """This rank's metrics, over its microbatches."""
        return _combine(self._on_host(device))

    def _on_host(self, device: torch.device) -> list[Entry]:
        """Reads all tensors with one wait for the device."""
        tensors = [
            entry.value.to(device, torch.float64)
            for entry in self._entries
            if isinstance(entry.value, Tensor)
        ]
        numbers = iter(torch.stack(tensors).tolist() if tensors else ())
        return [
            entry._replace(value=next(numbers)) if isinstance(entry.value, Tensor) else entry
            for entry in self._entries
        ]


def reduce_metrics(entries_by_rank: Iterable[list[Entry]]) -> dict[str, float]:
    result: dict[str, float] = {}
    for name, _, value in _combine(entry for entries in entries_by_rank for entry in entries):
        if name in result:
            raise ValueError(
                f"metric {name!r} is reduced in two ways; wrap it in the same Min or Max every time"
            )
        result[name] = value
    return result


def _as_number(name: str, value: Any) -> Tensor | float:
    if isinstance(value, np.ndarray | Tensor):
        if math.prod(value.shape) != 1:
            raise ValueError(f"metric {name!r} must be one number, not {list(value.shape)}")
        if isinstance(value, Tensor):
            return value.detach().reshape(())
        value = value.item()
    if isinstance(value, str | bytes) or not isinstance(value, SupportsFloat):
        raise TypeError(f"metric {name!r} must be a number, not {type(value).__name__}")
    return float(value)


def _combine(entries: Iterable[Entry]) -> list[Entry]:
    values: dict[tuple[str, str], list[float]] = {}
    for name, reduction, value in entries:
        values.setdefault((name, reduction), []).append(value)
    return [
        Entry(name, reduction, float(_REDUCTIONS[reduction](numbers)))
        for (name, reduction), numbers in values.items()
    ]
