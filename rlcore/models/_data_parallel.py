"""A rank's place among the replicas of a model."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from .._distributed import Group, collectively
from .._entry import entry_point


@dataclass(frozen=True)
class DataParallel:
    """What `init_distributed` returns.

    The TP, CP and PP ranks of one replica have the same `rank`, and must pass the same batches.
    """

    rank: int
    size: int  # the number of replicas
    group: Group  # this rank, and those that hold the same part of the model in the other replicas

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
