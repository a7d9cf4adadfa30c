"""The requests of a generation engine, and their form in its state."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ...batching import pad_kept_ids
from ...ops import Sampling
from .._plain import from_plain, to_plain
from .._types import Rollout

StopFunction = Callable[[list[int]], bool]
StopFunctions = StopFunction | Mapping[int, StopFunction] | None  # one for all, or by request id


@dataclass(frozen=True)
class Rules:
    """How a request is sampled and when it ends. None stands for the engine's own."""

    sampling: Sampling | None = None
    max_new_tokens: int | None = None
    stop_token_ids: tuple[int, ...] | None = None  # sorted
    stop: StopFunction | None = None

    def state(self) -> dict[str, Any]:
        return {
            "sampling": None
            if self.sampling is None
            else to_plain(dataclasses.asdict(self.sampling), "sampling"),
            "max_new_tokens": self.max_new_tokens,
            "stop_token_ids": self.stop_token_ids,
            "has_stop": self.stop is not None,
        }


@dataclass
class Request:
    request_id: int
    family: int  # the id of its prompt's first sample
    prompt_ids: list[int]
    rules: Rules = Rules()
    metadata: Any = None  # as `to_plain` gives it
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish_reason: str = ""  # empty until it has finished
    kept_ids: list[np.ndarray] = field(default_factory=list)  # for its first tokens
    # Pieces [positions, layers, k], for its first `routed`.
    routes: list[np.ndarray] = field(default_factory=list)
    routed: int = 0

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.token_ids)

    def tokens(self, start: int, stop: int) -> list[int]:
        """Of the prompt and the completion together."""
        prompt = len(self.prompt_ids)
        if start >= prompt:
            return self.token_ids[start - prompt : stop - prompt]
        return self.prompt_ids[start:stop] + self.token_ids[: max(0, stop - prompt)]

    def add_kept_ids(self, ids: np.ndarray) -> None:
        """For the token that is added next.

        An engine that did not record them may have drawn the earlier ones.
        """
        self.kept_ids += [ids[:0]] * (len(self.token_ids) - len(self.kept_ids)) + [ids]

    def add_routes(self, routes: np.ndarray) -> None:
        self.routes.append(routes)
        self.routed += len(routes)

    def rollout(self, record: Collection[str], route_shape: tuple[int, int]) -> Rollout:
        """What was not recorded of a field is -1."""
        kept_ids = routes = None
        if self.kept_ids or "kept_ids" in record:
            kept_ids = pad_kept_ids([self.kept_ids], 0, width=len(self.token_ids))[0]
        if self.routes or "routed_experts" in record:
            unknown = np.full((self.length - 1 - self.routed, *route_shape), -1, np.int16)
            routes = torch.from_numpy(np.concatenate([*self.routes, unknown]))
        return Rollout(
            request_id=self.request_id,
            prompt_ids=self.prompt_ids,
            token_ids=self.token_ids,
            logprobs=torch.tensor(self.logprobs, dtype=torch.float32, device="cpu"),
            versions=self.versions,
            finish_reason=self.finish_reason,
            kept_ids=kept_ids,
            routed_experts=routes,
            # The samples of a prompt hold the same object.
            metadata=copy.deepcopy(from_plain(self.metadata)),
        )

    def state(self) -> dict[str, Any]:
        return {
            "request_id": self.request_id,
            "prompt_ids": list(self.prompt_ids),
            "token_ids": list(self.token_ids),
            "logprobs": list(self.logprobs),
            "versions": list(self.versions),
            "finish_reason": self.finish_reason,
            # Format 1 has only the keys above.
            "family": self.family,
            "rules": self.rules.state(),
            "metadata": to_plain(self.metadata, "metadata"),
            "kept_ids": pad_kept_ids([self.kept_ids], 0)[0] if self.kept_ids else None,
            "routes": torch.from_numpy(np.concatenate(self.routes)) if self.routes else None,
        }

    @staticmethod
    def from_state(state: dict[str, Any], family: int, stop: StopFunctions) -> Request:
        """A copy, in Python's own types whatever the state holds."""
        request = Request(
            request_id=operator.index(state["request_id"]),
            family=operator.index(state.get("family", family)),
            prompt_ids=list(map(operator.index, state["prompt_ids"])),
            metadata=to_plain(state.get("metadata"), "metadata"),
            token_ids=list(map(operator.index, state["token_ids"])),
            logprobs=list(map(float, state["logprobs"])),
            versions=list(map(operator.index, state["versions"])),
            finish_reason=str(state["finish_reason"]),
        )
        if not len(request.token_ids) == len(request.logprobs) == len(request.versions):
            raise ValueError(
                f"request {request.request_id} needs one logprob and one version per token"
            )
        if "rules" in state and not request.finish_reason:
            request.rules = _read_rules(state["rules"], request.request_id, stop)
        if state.get("kept_ids") is not None:
            request.kept_ids = [
                ids[ids >= 0] for ids in np.array(state["kept_ids"].tolist(), np.int32)
            ]
        if state.get("routes") is not None:
            request.add_routes(state["routes"].cpu().numpy().astype(np.int16))
        return request


def _read_rules(state: dict[str, Any], request_id: int, stop: StopFunctions) -> Rules:
    function = stop.get(request_id) if isinstance(stop, Mapping) else stop
    if state["has_stop"] and not callable(function):
        remedy = "pass it as load_state_dict(state, stop=...), or a dict of them by request id"
        raise ValueError(
            f"request {request_id} had a stop function, which a state cannot hold; {remedy}"
        )
    return Rules(
        sampling=None if state["sampling"] is None else Sampling(**state["sampling"]),
        max_new_tokens=state["max_new_tokens"],
        stop_token_ids=None if state["stop_token_ids"] is None else tuple(state["stop_token_ids"]),
        stop=function if state["has_stop"] else None,
    )


@dataclass
class Queue:
    """The requests that are not running."""

    next_id: int = 0
    # The requests of one list have the same tokens.
    waiting: deque[list[Request]] = field(default_factory=deque)
    finished: list[Request] = field(default_factory=list)

    def __iter__(self) -> Iterator[Request]:
        for group in (*self.waiting, self.finished):
            yield from group

    def add(self, prompts: list[list[int]], n: int, rules: Rules, metadata: list[Any]) -> list[int]:
        first = self.next_id
        for prompt, item in zip(prompts, metadata, strict=True):
            ids = range(self.next_id, self.next_id + n)
            self.waiting.append([Request(own, ids[0], list(prompt), rules, item) for own in ids])
            self.next_id += n
        return list(range(first, self.next_id))

    def withdraw_from(self, first_id: int) -> None:
        """Undoes the `add` that began with this id."""
        self.waiting = deque(group for group in self.waiting if group[0].request_id < first_id)
        self.finished = [request for request in self.finished if request.request_id < first_id]
        self.next_id = first_id

    def outline(self) -> Any:
        """What decides the passes to come, in types that `==` compares."""
        groups = [[request.request_id for request in group] for group in self.waiting]
        requests = [
            (r.family, r.prompt_ids, r.token_ids, r.versions, r.routed, r.rules.state())
            for r in self
        ]
        return self.next_id, groups, requests

    def state(self) -> dict[str, Any]:
        return {
            "next_id": self.next_id,
            "waiting": [[request.state() for request in group] for group in self.waiting],
            "finished": [request.state() for request in self.finished],
        }

    @staticmethod
    def from_state(state: dict[str, Any], stop: StopFunctions) -> Queue:
        def read(group: list[dict[str, Any]]) -> list[Request]:
            return [Request.from_state(request, group[0]["request_id"], stop) for request in group]

        waiting = deque(read(group) for group in state["waiting"] if group)
        return Queue(operator.index(state["next_id"]), waiting, read(state["finished"]))
