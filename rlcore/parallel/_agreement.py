"""Turns one rank's failure into the same error on every rank."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .._collectives import Group, all_gather, group_size, wire_device

_T = TypeVar("_T")
_SHARED_ERRORS = (TypeError, ValueError, OSError, RuntimeError)


def own_rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def shared(error: Exception) -> Exception:
    """Marks an error that already names its ranks, so that an outer `agree` passes it on unchanged."""
    error.is_shared = True  # type: ignore[attr-defined]
    return error


def shareable(error: Exception) -> Exception:
    """A built-in error that names this rank and always pickles."""
    if hasattr(error, "is_shared"):
        return error
    kind = next((kind for kind in _SHARED_ERRORS if isinstance(error, kind)), RuntimeError)
    cause = str(error) if type(error) is kind else f"{type(error).__name__}: {error}"
    return shared(kind(f"rank {own_rank()}: {cause}"))


def gather_objects(value: Any, groups: Sequence[Group]) -> list[Any]:
    """Every rank's value, over the product of orthogonal groups, with the last group outermost."""
    values = [value]
    for group in groups:
        if group_size(group) > 1:
            data = torch.frombuffer(bytearray(pickle.dumps(values)), dtype=torch.uint8).to(wire_device(group))
            sizes = all_gather([data.new_full((), len(data), dtype=torch.int64)], group)[0].tolist()
            parts = all_gather([torch.nn.functional.pad(data, (0, max(sizes) - len(data)))], group)[0].cpu().numpy()
            values = [item for part in parts for item in pickle.loads(part)]  # pickle stops at its own end mark
    return values


def agree(step: Callable[[], _T], groups: Sequence[Group]) -> list[_T]:
    """Runs a local step, and gathers its small results. If any rank's step raised, all raise the first such error."""
    value = cause = None
    try:
        value = step()
    except Exception as error:
        cause = error
    outcomes = gather_objects((value, None if cause is None else shareable(cause)), groups)
    for _, failure in outcomes:
        if failure is not None:
            raise failure from cause
    return [value for value, _ in outcomes]


def together(step: Callable[[], _T], groups: Sequence[Group]) -> _T:
    """As `agree`, but the result stays on this rank."""
    results: list[_T] = []
    agree(lambda: results.append(step()), groups)
    return results[0]
