"""Keeps the ranks of an engine in step: all go on with a call, or all raise the same error."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..._distributed import (
    Group,
    RankPair,
    all_reduce_max,
    collectively,
    group_rank,
    group_size,
    raise_on_all,
)
from ..._hashing import digest
from ..._megatron import ModelView
from ..._megatron.step import experts_span_batches, parameter_gather_groups


class Intent(NamedTuple):
    """What one rank is about to do."""

    inputs: dict[str, Any]  # must be equal within a replica; by the name that an error gives them
    version: int | None = None  # must be equal on all ranks of the call
    busy: bool = False  # has requests; where new weights are taken, also pages that wait for reuse
    new_weights: bool = False


class Status(NamedTuple):
    """What the ranks of a call learn from each other."""

    busy: bool  # any rank that shares this one's passes
    anyone_busy: bool
    new_weights: bool  # on any rank, and not announced
    announced: bool  # on any rank


# Between replicas, one number carries these, since each outranks those before it.
_NEW_WEIGHTS, _ANNOUNCED, _FAILED = 1, 2, 3


class Lockstep:
    """`expert_peers` and `weight_peers` hold the data-parallel group where replicas depend on each
    other.
    """

    def __init__(self, view: ModelView) -> None:
        self.replica, self._replica_number = view.replica, group_rank(view.dp)
        self.expert_peers = [view.dp] if experts_span_batches(view) else []  # in every pass
        gathers = parameter_gather_groups(view.chunks)
        # Under overlap_param_gather, replicas also meet when they take new weights.
        self.weight_peers = [view.dp] if self.expert_peers or gathers else []

    def begin(
        self,
        call: str,
        check: Callable[[], Intent],
        peers: Sequence[Group],
        *,
        announced: bool = False,
    ) -> Status:
        """Runs a call's local checks, and compares the ranks' intents.

        If a change of the weights was `announced` to any rank of the replica, the replica meets its
        `weight_peers` in place of `peers`.

        A step must not wait for pickles. So the ranks first compare digests, in one all-reduce of a
        few numbers per group, and meet `collectively` only if something is wrong.
        """
        intent, failure, shared, inputs = Intent({}), None, 0, 0
        try:
            intent = check()
            if any(group_size(group) > 1 for group in (*self.replica, *peers, *self.weight_peers)):
                shared = digest(pickle.dumps((call, intent.version))) >> 1
                inputs = digest(pickle.dumps((shared, intent.inputs))) >> 1
        except Exception as error:
            failure = error

        # The ranks' digests are equal if the largest is also the smallest.
        numbers = [failure is not None, intent.new_weights, announced, intent.busy, inputs, -inputs]
        failed, new_weights, due, own_busy, high, low = all_reduce_max(numbers, self.replica)
        peers = self.weight_peers if due else peers
        failed = failed or high != -low
        alarm = max(_NEW_WEIGHTS * new_weights, _ANNOUNCED * due, _FAILED * failed)
        alarm, all_busy, high, low = all_reduce_max([alarm, own_busy, shared, -shared], peers)

        if alarm == _FAILED or high != -low:
            # This raises, unless only the digests differed, as those of 1 and 1.0 do.
            with collectively([*self.replica, *peers]) as ranks:
                if failure is not None:
                    raise failure
                ranks.compare({"calls": call, "versions": intent.version}, rule=_same_call)
                ranks.compare(intent.inputs, team=self._replica_number, rule=_same_inputs)
                alarms = ranks.gather(max(_NEW_WEIGHTS * new_weights, _ANNOUNCED * due))
            alarm = max(alarms)
        return Status(
            busy=bool(all_busy if self.expert_peers else own_busy),
            anyone_busy=bool(all_busy),
            new_weights=alarm == _NEW_WEIGHTS,
            announced=alarm == _ANNOUNCED,
        )

    def least(self, number: int) -> int:
        """Over the replica."""
        return -all_reduce_max([-number], self.replica)[0]

    def most(self, number: int) -> int:
        return all_reduce_max([number], self.replica)[0]

    def anyone(self, busy: bool, failure: Exception | None = None) -> bool:
        """Experts serve the other replicas too, so an idle one keeps stepping while any is busy.

        `failure` is one that the whole replica has met. It is raised on those others too.
        """
        failed, anyone_busy = all_reduce_max([failure is not None, busy], self.expert_peers)
        if failed:
            raise_on_all(failure, [*self.replica, *self.expert_peers])
        return bool(anyone_busy)


def _same_call(pair: RankPair) -> str | None:
    if pair.first == pair.value:
        return None
    ranks = f"ranks {pair.first_rank} and {pair.rank} generate together"
    return f"{ranks}, but their {pair.name} differ: {pair.first} and {pair.value}"


def _same_inputs(pair: RankPair) -> str | None:
    """The values may be long, so the message leaves them out."""
    if pair.first == pair.value:
        return None
    return (
        f"ranks {pair.first_rank} and {pair.rank} hold one model replica, "
        f"but their {pair.name} differ"
    )
