"""Turns one rank's failure into the same error on every rank."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ._collectives import Group, all_gather, group_size, wire_device

_T = TypeVar("_T")
_KEPT_ERROR_TYPES = (TypeError, ValueError, OSError, RuntimeError)


class _Outcome(NamedTuple):
    value: Any
    error: Exception | None


def own_rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def same_on_all_ranks(error: Exception) -> Exception:
    """Marks an error that already names its ranks, so that an outer `gather_or_raise` passes it on unchanged."""
    error.names_its_ranks = True  # type: ignore[attr-defined]
    return error


def _for_other_ranks(error: Exception) -> Exception:
    """A built-in error that names this rank and always pickles."""
    if hasattr(error, "names_its_ranks"):
        return error
    kind = next((kind for kind in _KEPT_ERROR_TYPES if isinstance(error, kind)), RuntimeError)
    cause = str(error) if type(error) is kind else f"{type(error).__name__}: {error}"
    return same_on_all_ranks(kind(f"rank {own_rank()}: {cause}"))


def gather_objects(value: Any, groups: Sequence[Group]) -> list[Any]:
    """Every rank's value, over the product of orthogonal groups, with the last group outermost."""
    values = [value]
    for group in groups:
        if group_size(group) == 1:
            continue
        data = torch.frombuffer(bytearray(pickle.dumps(values)), dtype=torch.uint8)
        data = data.to(wire_device(group))
        (sizes,) = all_gather([data.new_full((), len(data), dtype=torch.int64)], group)
        padded = torch.nn.functional.pad(data, (0, int(sizes.max()) - len(data)))
        (pickles,) = all_gather([padded], group)
        # Pickle stops at its own end mark, so the padding does no harm.
        values = [item for part in pickles.cpu().numpy() for item in pickle.loads(part)]
    return values


def gather_or_raise(step: Callable[[], _T], groups: Sequence[Group]) -> list[_T]:
    """Runs a local step, and gathers its small results. If any rank's step raised, all raise the first such error."""
    cause = None
    try:
        own = _Outcome(step(), None)
    except Exception as error:
        cause = error
        own = _Outcome(None, _for_other_ranks(error))
    outcomes = gather_objects(own, groups)
    for outcome in outcomes:
        if outcome.error is not None:
            raise outcome.error from cause
    return [outcome.value for outcome in outcomes]


def run_or_raise(step: Callable[[], _T], groups: Sequence[Group]) -> _T:
    """As `gather_or_raise`, but the result stays on this rank."""
    results: list[_T] = []
    gather_or_raise(lambda: results.append(step()), groups)
    return results[0]
