"""A rank's place among the replicas of a model."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from .._distributed import Group, collectively, group_rank, group_size
from .._entry import entry_point

_T = TypeVar("_T")


@dataclass(frozen=True)
class DataParallel:
    """What `init_distributed` returns.

    The TP, CP and PP ranks of one replica have the same `rank`, and must pass the same batches.
    """

    rank: int
    size: int  # the number of replicas
    group: Group  # this rank, and those that hold the same part of the model in the other replicas
    _within_replica: tuple[Group, ...] = field(repr=False)  # its TP, CP and PP groups

    @entry_point
    def mean(self, values: Any) -> float:
        """Of all replicas' values together, or NaN if none has any. Every rank must call it.

        `values` is a number, or a list, array or tensor of numbers. Replicas may have unequally
        many, and each value counts once.
        """
        with collectively([self.group]) as ranks:
            own = torch.as_tensor(values, dtype=torch.float64, device="cpu").detach()
            parts = ranks.gather((float(own.sum()), own.numel()))
        totals, counts = zip(*parts)
        return sum(totals) / sum(counts) if any(counts) else math.nan

    @entry_point
    def run_once(self, function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
        """Calls `function` on this replica's first rank, and returns its result on all of them.

        It is for a tool or a reward that is random, costly or has side effects. All ranks of the
        replica must call it, and other replicas need not. The result is pickled. So is an
        exception, which all of the replica's ranks raise.
        """
        if all(group_size(group) == 1 for group in self._within_replica):
            return function(*args, **kwargs)
        result, error = None, None
        if all(group_rank(group) == 0 for group in self._within_replica):
            try:
                result = function(*args, **kwargs)
            except KeyboardInterrupt:
                raise
            except BaseException as caught:  # a tool's `sys.exit` too: the others are waiting
                error = caught
        with collectively(self._within_replica) as ranks:
            # Pickled within the block, so that a result that cannot be sent raises on all ranks.
            outcomes = ranks.gather(pickle.dumps((result, _sendable(error))))
        sent_result, sent_error = pickle.loads(outcomes[0])
        if sent_error is not None:
            raise sent_error from error
        return sent_result


def _sendable(error: BaseException | None) -> BaseException | None:
    """A class whose constructor has arguments of its own often pickles, but does not load."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error
