"""Finished groups of rollouts, waiting to be trained on."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from .._checks import check_int, check_type
from ._plain import rollout_from_state, rollout_state
from ._types import STATE_FORMAT, Rollout, check_format


class ReplayBuffer:
    """Hands out each group once and whole, oldest first.

    A group's age counts from its oldest token.
    """

    def __init__(self, max_age: int = 1) -> None:
        check_int("max_age", max_age, 0)
        self.max_age = max_age
        self.evicted = 0  # groups that grew too old
        self._groups: list[tuple[int, list[Rollout]]] = []

    def __len__(self) -> int:
        return len(self._groups)

    def add(self, group: Sequence[Rollout]) -> None:
        """Warns about a rollout that `state_dict` would refuse."""
        born = _oldest_version(group)
        try:
            for rollout in group:
                rollout_state(rollout)
        except TypeError as error:
            warnings.warn(f"this buffer cannot be saved: {error}", stacklevel=2)
        self._groups.append((born, list(group)))

    def ready(self, version: int) -> int:
        """Evicts the groups that are too old for weights of `version`, and counts the rest."""
        check_int("version", version, 0)
        if any(born > version for born, _ in self._groups):
            raise ValueError(f"the buffer holds rollouts from after version {version}")
        fresh = [(born, group) for born, group in self._groups if version - born <= self.max_age]
        self.evicted += len(self._groups) - len(fresh)
        self._groups = sorted(fresh, key=lambda entry: entry[0])
        return len(fresh)

    def take(self, n: int, version: int) -> list[list[Rollout]]:
        """`n` groups for weights of `version`. If fewer are ready, returns none and keeps them."""
        check_int("n", n, 0)
        if self.ready(version) < n:
            return []
        taken, self._groups = self._groups[:n], self._groups[n:]
        return [group for _, group in taken]

    def state_dict(self) -> dict[str, Any]:
        """Plain data, which `torch.load` reads with `weights_only`.

        Refuses a field that cannot be made so.
        """
        groups = [list(map(rollout_state, group)) for _, group in self._groups]
        return {"format": STATE_FORMAT, "evicted": int(self.evicted), "groups": groups}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Changes nothing if it raises."""
        check_format(state, "evicted", "groups")
        groups = [list(map(rollout_from_state, group)) for group in state["groups"]]
        self.evicted = state["evicted"]
        self._groups = [(_oldest_version(group), group) for group in groups]


def _oldest_version(group: Sequence[Rollout]) -> int:
    check_type("group", group, Sequence)
    for rollout in group:
        check_type("each member of a group", rollout, Rollout)
    versions = [int(version) for rollout in group for version in rollout.versions]
    if not versions:
        raise ValueError("a group needs at least one generated token")
    return min(versions)
