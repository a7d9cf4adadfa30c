"""Keeps a generation engine supplied with prompts, and a replay buffer with whole groups."""

from __future__ import annotations

import copy
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .._checks import check_int, check_type, warn_once
from .._distributed import Group, all_reduce_max, collectively, or_world, raise_on_all
from .._megatron import ModelView
from ._plain import from_plain, rollout_from_state, rollout_state, to_plain
from ._replay import ReplayBuffer
from ._types import Generation, Rollout, check_colocated

_FORMAT = 1  # The collector in 0.1.0's examples wrote no number, and only the keys below.
_REQUIRED_KEYS = ("drawn", "group_of", "open", "buffer")


class _Prompt(NamedTuple):
    prompt_ids: Sequence[int]
    metadata: Any = None


class _Needs(NamedTuple):
    rollouts: bool = False  # no batch is ready
    prompts: bool = False  # there is room for another group
    to_raise: bool = False


class RolloutCollector:
    """Generates batches of `groups` prompts with `samples` rollouts each, per replica.

    `draw(count)` returns the next prompt's ids, or `{"prompt_ids": ..., "metadata": ...}`, whose
    metadata goes onto its rollouts. `count` is the number of prompts submitted before, and is
    saved. The ranks of a replica draw alike.

    With `max_age` 0 exactly one batch is generated at a time. Each further version of age runs one
    batch ahead.

    `take` is a collective, since a replica that has its batch may have to go on stepping for the
    others. With a `MegatronGeneration` it uses the model's own groups, and `group` replaces the
    data-parallel one. With any other engine it uses `group` alone, so pass one if that engine's
    ranks step together.
    """

    def __init__(
        self,
        engine: Generation,
        draw: Callable[[int], Sequence[int] | Mapping[str, Any]],
        *,
        groups: int,
        samples: int,
        max_age: int = 0,
        group: Group = None,
    ) -> None:
        check_type("engine", engine, Generation)
        if not callable(draw):
            raise TypeError(
                f"draw must be a function from a count to a prompt, not {type(draw).__name__}"
            )
        check_int("groups", groups)
        check_int("samples", samples)
        self.buffer = ReplayBuffer(max_age)
        self.unclaimed: list[Rollout] = []  # what others submitted to the engine; theirs to remove
        self.aborted = 0  # groups that were aborted before any token, and replaced
        self._engine = engine
        self._draw = draw
        self._groups = int(groups)
        self._samples = int(samples)

        view = getattr(engine, "_view", None)
        self._own_engine = isinstance(view, ModelView)
        self._ranks = [] if group is None else [or_world(group)]
        if isinstance(view, ModelView):
            self._ranks = [*view.replica, *(self._ranks or [view.dp])]

        # A group's key is the count that its prompt was drawn with.
        self._drawn = 0
        self._group_of: dict[int, int] = {}  # by the id of each unfinished request
        self._open: dict[int, list[Rollout]] = {}  # the finished part of each unfinished group
        self._metadata: dict[int, Any] = {}

    def take(self, version: int) -> list[Rollout]:
        """Generates until every replica has a batch for weights of `version`.

        Returns this one's, group after group.

        An aborted rollout stays in its group, with its `finish_reason`. An error in `draw` arrives
        on all ranks.
        """
        first_new = self._drawn
        finished: list[Rollout] | None = None
        while True:
            failure = None
            try:
                if finished is not None:
                    self._file_step(finished, version, first_new)
                needs = _Needs(
                    rollouts=self.buffer.ready(version) < self._groups, prompts=self._room() > 0
                )
            except Exception as error:
                needs, failure = _Needs(to_raise=True), error
            needs = _Needs(*map(bool, all_reduce_max(needs, self._ranks)))  # of any rank
            if needs.to_raise:
                raise_on_all(failure, self._ranks)
            if not needs.rollouts:
                return [
                    rollout
                    for group in self.buffer.take(self._groups, version)
                    for rollout in group
                ]
            if needs.prompts:
                self._top_up()
            finished = self._engine.step()

    def pause(self, in_flight: bool = True) -> None:
        """Puts the engine to sleep for a training step.

        Unless `in_flight`, it finishes all requests first.
        """
        check_colocated(self._engine)
        if not in_flight:
            self.add(self._engine.drain())
        self._engine.sleep()

    def add(self, rollouts: Iterable[Rollout]) -> None:
        """Takes what your own call of the engine's `step` or `drain` returned.

        Others' rollouts go to `unclaimed`.
        """
        foreign = empty = False
        for rollout in rollouts:
            key = self._group_of.pop(int(rollout.request_id), None)
            if key is None:
                self.unclaimed.append(rollout)
                foreign = True
                continue
            self._open[key].append(_with_metadata(rollout, self._metadata.get(key)))
            if len(self._open[key]) < self._samples:
                continue
            group = self._open.pop(key)
            self._metadata.pop(key, None)
            if any(len(member.token_ids) for member in group):
                self.buffer.add(group)
            else:
                self.aborted += 1
                empty = True
        # Only now, so that a warning that is turned into an error loses no rollout.
        if foreign:
            warn_once(
                "the engine returned rollouts that the RolloutCollector did not submit; "
                "see its `unclaimed`"
            )
        if empty:
            warn_once(
                "a group was aborted before any token, and is replaced; "
                "see the RolloutCollector's `aborted`"
            )

    def state_dict(self) -> dict[str, Any]:
        """Plain data.

        The unfinished requests are in the engine's state, so save and load the two together.
        """
        return {
            "format": _FORMAT,
            "drawn": self._drawn,
            "group_of": dict(self._group_of),
            "open": {key: list(map(rollout_state, group)) for key, group in self._open.items()},
            "metadata": to_plain(self._metadata, "the metadata from draw"),
            "unclaimed": list(map(rollout_state, self.unclaimed)),
            "aborted": self.aborted,
            "buffer": self.buffer.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Changes nothing if it raises.

        `groups` and `max_age` may differ from the saved run's, but not `samples`.
        """
        check_type("state", state, Mapping)
        if state.get("format", _FORMAT) != _FORMAT:
            raise ValueError(
                f"this rlcore reads collector state of format {_FORMAT}, not {state['format']!r}"
            )
        if missing := [key for key in _REQUIRED_KEYS if key not in state]:
            raise ValueError(
                f"the state lacks {missing[0]!r}; is it from another class's state_dict?"
            )
        drawn, group_of = operator.index(state["drawn"]), dict(state["group_of"])
        open_groups = {
            key: list(map(rollout_from_state, group)) for key, group in state["open"].items()
        }
        metadata = from_plain(state.get("metadata", {}))
        unclaimed = list(map(rollout_from_state, state.get("unclaimed", [])))

        unfinished = Counter(group_of.values())
        sizes = {len(group) + unfinished[key] for key, group in open_groups.items()}
        sizes |= set(map(len, state["buffer"].get("groups", [])))
        if other := sizes - {self._samples}:
            raise ValueError(
                f"the state has groups of {min(other)} rollouts, but samples is {self._samples}"
            )
        self.buffer.load_state_dict(state["buffer"])
        self._drawn = drawn
        self._group_of = group_of
        self._open = open_groups
        self._metadata = metadata
        self.unclaimed, self.aborted = unclaimed, state.get("aborted", 0)

    def _room(self) -> int:
        return self._groups * (1 + self.buffer.max_age) - len(self._open) - len(self.buffer)

    def _top_up(self) -> None:
        """In two rounds, since a rank whose `draw` failed would leave the rest of its replica
        waiting in `submit`.
        """
        counts = range(self._drawn, self._drawn + self._room())
        with collectively(self._ranks):
            prompts = [_read_prompt(self._draw(count)) for count in counts]
        with collectively(self._ranks):
            for prompt in prompts:
                self._submit(prompt)

    def _submit(self, prompt: _Prompt) -> None:
        # The protocol's `submit` takes no metadata, so it waits here.
        try:
            request_ids = list(map(int, self._engine.submit([prompt.prompt_ids], self._samples)))
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"the engine refused the prompt of draw({self._drawn}): {error}") from error
        if len(set(request_ids) - self._group_of.keys()) != self._samples:
            wanted = (
                f"{self._samples} that are not in use; was its state loaded with the collector's?"
            )
            raise RuntimeError(f"the engine gave the request ids {request_ids}, and not {wanted}")
        self._group_of |= dict.fromkeys(request_ids, self._drawn)
        self._open[self._drawn] = []
        if prompt.metadata is not None:
            self._metadata[self._drawn] = prompt.metadata
        self._drawn += 1

    def _file_step(self, finished: list[Rollout], version: int, first_new: int) -> None:
        """Also refuses the two states in which `take` would step for ever."""
        new = [
            rollout
            for rollout in finished
            if self._group_of.get(int(rollout.request_id), -1) >= first_new
        ]
        self.add(finished)

        # An engine on devices of its own may still catch up. One that shares them has no new
        # weights until `wake`.
        oldest = min(
            (int(rollout.versions[0]) for rollout in new if len(rollout.versions)), default=version
        )
        if version - oldest > self.buffer.max_age and getattr(
            self._engine, "can_share_devices", True
        ):
            raise RuntimeError(
                f"the engine draws with version {oldest}, which is too old; "
                f"call wake({version}) first"
            )
        if self._own_engine and self._group_of and not self._engine.unfinished:  # type: ignore[attr-defined]
            raise RuntimeError(
                f"the engine no longer has request {min(self._group_of)}. "
                "Load its state with the collector's, "
                "and pass what your own calls of step or drain return to the collector's add"
            )


def _read_prompt(drawn: Any) -> _Prompt:
    if not isinstance(drawn, Mapping):
        return _Prompt(drawn)
    if drawn.keys() - {"metadata"} != {"prompt_ids"}:
        raise ValueError(
            f'a dict from draw has "prompt_ids" and perhaps "metadata", not {list(drawn)}'
        )
    return _Prompt(**drawn)


def _with_metadata(rollout: Rollout, metadata: Any) -> Rollout:
    if metadata is not None:
        rollout = copy.copy(rollout)  # `dataclasses.replace` would call a subclass's own `__init__`
        object.__setattr__(rollout, "metadata", copy.deepcopy(metadata))
    return rollout
