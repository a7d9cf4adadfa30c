"""Finished groups of rollouts, waiting to be trained on."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from .._checks import check_int, check_type
from ._types import STATE_FORMAT, Rollout, check_format


class ReplayBuffer:
    """Hands out each group once and whole, oldest first. A group's age counts from its oldest token."""

    def __init__(self, max_age: int = 1) -> None:
        check_int("max_age", max_age, 0)
        self.max_age = max_age
        self.evicted = 0  # groups that grew too old
        self._groups: list[tuple[int, list[Rollout]]] = []

    def __len__(self) -> int:
        return len(self._groups)

    def add(self, group: Sequence[Rollout]) -> None:
        check_type("group", group, Sequence)
        for rollout in group:
            check_type("each member of a group", rollout, Rollout)
        versions = [int(version) for rollout in group for version in rollout.versions]
        if not versions:
            raise ValueError("a group needs at least one generated token")
        self._groups.append((min(versions), list(group)))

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
        """Plain data, which `torch.load` reads with `weights_only`."""
        groups = [[dataclasses.asdict(rollout) for rollout in group] for _, group in self._groups]
        return {"format": STATE_FORMAT, "evicted": self.evicted, "groups": groups}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_format(state)
        self.evicted, self._groups = state["evicted"], []
        for group in state["groups"]:
            self.add([Rollout(**fields) for fields in group])
