"""What a generation engine is, and what it returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from torch import Tensor

from .._checks import check_type

STATE_FORMAT = 1  # of the dicts from `state_dict`


OPTIONAL_FIELDS = ("kept_ids", "routed_experts", "metadata")


def _none() -> None:
    """As a plain default, None would be inherited by a subclass's own field of that name."""


@dataclass(frozen=True, eq=False)
class Rollout:
    """Its tensors are on the CPU. The last three fields are None unless recorded or given."""

    request_id: int
    prompt_ids: list[int]
    token_ids: list[int]  # a stop token included
    logprobs: Tensor  # float32, one per token, under the distribution it was drawn from
    versions: list[int]  # the weight version that drew each token
    finish_reason: str  # "stop", "length" or "abort"
    # int32 [tokens, K]: the set that each token was drawn from, padded with -1
    kept_ids: Tensor | None = field(default_factory=_none, kw_only=True)
    # int16 [prompt + tokens - 1, MoE layers, k]: the experts that each token went to as an input
    routed_experts: Tensor | None = field(default_factory=_none, kw_only=True)
    metadata: Any = field(default_factory=_none, kw_only=True)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> None:
            """A rollout that an earlier release stored lacks the optional fields."""
            if name not in OPTIONAL_FIELDS:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


@runtime_checkable
class Generation(Protocol):
    """What a loop needs from an engine. `MegatronGeneration` documents the methods.

    An engine that cannot give up its devices while the model trains sets
    `can_share_devices = False`.
    """

    def generate(self, prompts: Sequence[Sequence[int]], n: int = 1) -> list[Rollout]: ...
    def submit(self, prompts: Sequence[Sequence[int]], n: int = 1) -> list[int]: ...
    def step(self) -> list[Rollout]: ...
    def drain(self) -> list[Rollout]: ...
    def sleep(self) -> None: ...
    def wake(self, version: int) -> None: ...


def check_colocated(engine: object) -> None:
    """Raises unless `engine` can take turns with training on the same devices."""
    name = type(engine).__name__
    methods = [method for method in vars(Generation) if not method.startswith("_")]
    missing = [method for method in methods if not callable(getattr(engine, method, None))]
    if {"sleep", "wake"} & {*missing} or not getattr(engine, "can_share_devices", True):
        reason = "which takes sleep and wake; give it its own devices"
        raise TypeError(f"{name} cannot share devices with training, {reason}")
    if missing:
        raise TypeError(f"{name} is not a Generation: it lacks {', '.join(missing)}")


def check_format(state: Mapping[str, Any], *keys: str, newest: int = STATE_FORMAT) -> None:
    check_type("state", state, Mapping)
    known = range(1, newest + 1)
    if state.get("format") not in known:
        raise ValueError(
            f"this rlcore reads state of format {' or '.join(map(str, known))}, "
            f"not {state.get('format')!r}"
        )
    if missing := [key for key in keys if key not in state]:
        raise ValueError(f"the state lacks {missing[0]!r}; is it from another class's state_dict?")
