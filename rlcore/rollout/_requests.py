"""The queue of a generation engine: which sequences wait, which run in which slot, and which have finished."""

from __future__ import annotations

import dataclasses
import operator
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch

from ._types import Rollout

_PREFILL_TOKENS = 8192  # per pass, unless a single prompt is longer


@dataclass
class Request:
    request_id: int
    prompt_ids: list[int]
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish_reason: str = ""  # empty until it has finished

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.token_ids)

    def rollout(self) -> Rollout:
        logprobs = torch.tensor(self.logprobs, dtype=torch.float32, device="cpu")
        return Rollout(self.request_id, self.prompt_ids, self.token_ids, logprobs, self.versions, self.finish_reason)

    @staticmethod
    def from_state(state: dict[str, Any]) -> Request:
        """A copy, in Python's own types whatever the state holds."""
        request = Request(
            operator.index(state["request_id"]),
            list(map(operator.index, state["prompt_ids"])),
            list(map(operator.index, state["token_ids"])),
            list(map(float, state["logprobs"])),
            list(map(operator.index, state["versions"])),
            str(state["finish_reason"]),
        )
        if not len(request.token_ids) == len(request.logprobs) == len(request.versions):
            raise ValueError(f"request {request.request_id} needs one logprob and one version per token")
        return request


@dataclass
class Queue:
    next_id: int = 0
    waiting: deque[list[Request]] = field(default_factory=deque)  # the requests of one list share a prefill
    running: list[Request] = field(default_factory=list)  # by slot
    finished: list[Request] = field(default_factory=list)

    def add(self, prompts: list[list[int]], n: int) -> list[int]:
        first = self.next_id
        for prompt in prompts:
            self.waiting.append([Request(self.next_id + sample, list(prompt)) for sample in range(n)])
            self.next_id += n
        return list(range(first, self.next_id))

    def admit(self, max_batch: int) -> list[list[Request]]:
        admitted: list[list[Request]] = []
        room, tokens = max_batch - len(self.running), 0
        while self.waiting:
            if len(self.waiting[0]) > max_batch:
                group = self.waiting.popleft()
                self.waiting.extendleft([group[max_batch:], group[:max_batch]])
            room, tokens = room - len(self.waiting[0]), tokens + self.waiting[0][0].length
            if room < 0 or (admitted and tokens > _PREFILL_TOKENS):
                break
            admitted.append(self.waiting.popleft())
        return admitted

    def retire(self) -> tuple[list[int], list[int]]:
        """Removes finished requests. Returns the slots that moved into the gaps, and the gaps."""
        self.finished += [request for request in self.running if request.finish_reason]
        count = sum(not request.finish_reason for request in self.running)
        gaps = [slot for slot in range(count) if self.running[slot].finish_reason]
        movers = [slot for slot in range(count, len(self.running)) if not self.running[slot].finish_reason]
        for gap, mover in zip(gaps, movers):
            self.running[gap] = self.running[mover]
        del self.running[count:]
        return movers, gaps

    def restart_running(self) -> None:
        self.retire()  # in case a step was interrupted before it could
        self.waiting.extendleft([request] for request in reversed(self.running))
        self.running = []

    def withdraw_from(self, first_id: int) -> None:
        """Undoes the `add` that began with this id. The running requests have to start again."""
        self.restart_running()
        self.waiting = deque(group for group in self.waiting if group[0].request_id < first_id)
        self.finished = [request for request in self.finished if request.request_id < first_id]
        self.next_id = first_id

    def state(self) -> dict[str, Any]:
        waiting = [*([request] for request in self.running), *self.waiting]
        return {
            "next_id": self.next_id,
            "waiting": [list(map(dataclasses.asdict, group)) for group in waiting],
            "finished": list(map(dataclasses.asdict, self.finished)),
        }

    @staticmethod
    def from_state(state: dict[str, Any]) -> Queue:
        waiting = deque(list(map(Request.from_state, group)) for group in state["waiting"] if group)
        return Queue(operator.index(state["next_id"]), waiting, [], list(map(Request.from_state, state["finished"])))
