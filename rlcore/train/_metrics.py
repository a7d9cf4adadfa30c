"""Metrics, reduced on the device over microbatches and then over ranks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._collectives import Group
from ..losses import Max, Min
from ..parallel._agreement import gather_objects

_REDUCTIONS = {"sum": np.sum, "Min": np.min, "Max": np.max}


class MetricLog:
    def __init__(self) -> None:
        self._entries: list[tuple[str, str, Tensor | float]] = []

    def add(self, metrics: Mapping[str, Any]) -> None:
        for name, value in metrics.items():
            kind = "Min" if isinstance(value, Min) else "Max" if isinstance(value, Max) else "sum"
            value = value if kind == "sum" else value.value
            if isinstance(value, Tensor) and value.numel() != 1:
                raise ValueError(f"metric {name!r} must be one number, not {list(value.shape)}")
            self._entries.append(
                (name, kind, value.detach().reshape(()) if isinstance(value, Tensor) else float(value))
            )

    def reduce(self, groups: Sequence[Group], device: torch.device) -> dict[str, float]:
        tensors = [value.to(device, torch.float64) for _, _, value in self._entries if isinstance(value, Tensor)]
        numbers = iter(torch.stack(tensors).tolist() if tensors else ())
        own = _combine((name, kind, next(numbers) if isinstance(v, Tensor) else v) for name, kind, v in self._entries)
        result: dict[str, float] = {}
        for name, _, value in _combine(entry for entries in gather_objects(own, groups) for entry in entries):
            if name in result:
                raise ValueError(f"metric {name!r} is reduced in two ways; wrap it in the same Min or Max every time")
            result[name] = value
        return result


def _combine(entries: Iterable[tuple[str, str, float]]) -> list[tuple[str, str, float]]:
    values: dict[tuple[str, str], list[float]] = {}
    for name, kind, value in entries:
        values.setdefault((name, kind), []).append(value)
    return [(name, kind, float(_REDUCTIONS[kind](numbers))) for (name, kind), numbers in values.items()]  # type: ignore[operator]
