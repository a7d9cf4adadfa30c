"""Compares what the ranks of a collective call were given."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ._errors import same_on_all_ranks

Settings = dict[str, Any]  # plain values, by the name that an error gives them


def find_difference(settings_by_rank: Mapping[int, Settings]) -> str | None:
    """Words for the first setting on which two ranks differ. A rank may leave a setting out."""
    first: dict[str, tuple[int, Any]] = {}
    for rank, settings in sorted(settings_by_rank.items()):
        for name, value in settings.items():
            first_rank, expected = first.setdefault(name, (rank, value))
            if rank != first_rank and _as_lists(value) != _as_lists(expected):
                return f"{name} is {expected} on rank {first_rank}, but {value} on rank {rank}"
    return None


def check_equal(settings_by_rank: Mapping[int, Settings]) -> None:
    """Takes what every rank has gathered, so that all raise alike."""
    if difference := find_difference(settings_by_rank):
        raise same_on_all_ranks(ValueError(difference))


def _as_lists(value: Any) -> Any:
    return list(map(_as_lists, value)) if isinstance(value, list | tuple) else value
