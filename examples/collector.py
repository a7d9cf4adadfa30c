"""Keeps a generation engine supplied with prompts, and a replay buffer with whole groups."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import rlcore


class Collector:
    """With `max_age` 0 it generates exactly one batch at a time. Each further version of age runs one batch ahead."""

    def __init__(
        self,
        engine: rlcore.Generation,
        draw: Callable[[int], list[int]],
        groups: int,
        samples: int,
        max_age: int,
    ) -> None:
        rlcore.check_colocated(engine)
        self.engine, self.draw, self.groups, self.samples = engine, draw, groups, samples
        self.buffer = rlcore.ReplayBuffer(max_age)
        self.drawn = 0
        self.group_of: dict[int, int] = {}
        self.open_groups: dict[int, list[rlcore.Rollout]] = {}

    def take(self, version: int) -> list[rlcore.Rollout]:
        """Generates until every replica has a batch, and returns this one's, group after group."""
        while anyone(self.buffer.ready(version) < self.groups):
            self.top_up()
            self.file(self.engine.step())
        return [rollout for group in self.buffer.take(self.groups, version) for rollout in group]

    def pause(self, in_flight: bool) -> None:
        if not in_flight:
            self.file(self.engine.drain())
        self.engine.sleep()

    def top_up(self) -> None:
        while len(self.open_groups) + len(self.buffer) < self.groups * (1 + self.buffer.max_age):
            request_ids = self.engine.submit([self.draw(self.drawn)], self.samples)
            self.group_of |= dict.fromkeys(request_ids, self.drawn)
            self.open_groups[self.drawn] = []
            self.drawn += 1

    def file(self, finished: list[rlcore.Rollout]) -> None:
        for rollout in finished:
            key = self.group_of.pop(rollout.request_id)
            self.open_groups[key].append(rollout)
            if len(self.open_groups[key]) == self.samples:
                self.buffer.add(self.open_groups.pop(key))

    def state_dict(self) -> dict[str, Any]:
        return {
            "drawn": self.drawn,
            "group_of": self.group_of,
            "open": {key: list(map(dataclasses.asdict, group)) for key, group in self.open_groups.items()},
            "buffer": self.buffer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.drawn, self.group_of = state["drawn"], state["group_of"]
        self.open_groups = {}
        for key, group in state["open"].items():
            self.open_groups[key] = [rlcore.Rollout(**fields) for fields in group]
        self.buffer.load_state_dict(state["buffer"])


def anyone(flag: bool) -> bool:
    count = torch.tensor(int(flag), device="cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(count)
    return bool(count)
