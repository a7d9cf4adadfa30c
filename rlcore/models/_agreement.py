"""Compares what the ranks of a collective call were given."""

from __future__ import annotations

import enum
import numbers
from collections.abc import Mapping
from typing import Any

import torch

from .._distributed import same_on_all_ranks

Facts = dict[str, Any]  # plain values, by the name that an error gives them


def is_plain(value: Any) -> bool:
    """Whether `==` tells if two processes mean the same. It does not for a function or a timer."""
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return value is None or isinstance(value, numbers.Number | str | torch.dtype | enum.Enum)


def find_difference(facts_by_rank: Mapping[int, Facts]) -> str | None:
    """Words for the first fact on which two ranks differ. A fact that a rank lacks has its default there."""
    (first_rank, first), *others = sorted(facts_by_rank.items())
    for rank, facts in others:
        for name in first | facts:
            one, other = (_as_lists(each.get(name, "the default")) for each in (first, facts))
            if one != other:
                return f"the ranks disagree on {name}: rank {first_rank} has {one}, and rank {rank} has {other}"
    return None


def check_same(facts_by_rank: Mapping[int, Facts]) -> None:
    """Takes what every rank has gathered, so that all raise alike."""
    if difference := find_difference(facts_by_rank):
        raise same_on_all_ranks(ValueError(difference))


def _as_lists(value: Any) -> Any:
    return list(map(_as_lists, value)) if isinstance(value, list | tuple) else value
