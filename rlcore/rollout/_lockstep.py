"""Keeps the ranks of an engine in step: all go on with a call, or all raise the same error."""

from __future__ import annotations

import hashlib
import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._distributed import Group, gather_or_raise, group_size, own_rank, same_on_all_ranks, wire_device
from .._megatron import ModelView, experts_span_batches, parameter_gather_groups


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
    new_weights: bool  # on any rank


_NEW_WEIGHTS, _FAILED = 1, 2  # one number carries both, since a failure outranks the other


class _Claim(NamedTuple):
    rank: int
    call: str
    intent: Intent


class Lockstep:
    """`expert_peers` and `weight_peers` hold the data-parallel group where replicas depend on each other."""

    def __init__(self, view: ModelView) -> None:
        self.replica = view.replica
        self.expert_peers = [view.dp] if experts_span_batches(view) else []  # in every pass
        gathers = parameter_gather_groups(view.chunks)
        self.weight_peers = [view.dp] if self.expert_peers or gathers else []  # also when they take new weights

    def begin(self, call: str, check: Callable[[], Intent], peers: Sequence[Group]) -> Status:
        """Runs a call's local checks.

        While all is well, this costs one all-reduce of a few numbers per group.
        """
        intent, failure, shared, inputs = Intent({}), None, 0, 0
        try:
            intent = check()
            if any(group_size(group) > 1 for group in (*self.replica, *peers)):
                shared, inputs = _digest((call, intent.version)), _digest(intent.inputs)
        except Exception as error:
            failure = error

        # The ranks' digests are equal if the largest is also the smallest.
        alarm = _NEW_WEIGHTS * intent.new_weights if failure is None else _FAILED
        numbers = [alarm, intent.busy, shared, -shared, inputs, -inputs]
        alarm, own_busy, high, low, high_inputs, low_inputs = _maxima(numbers, self.replica)
        alarm = alarm if high_inputs == -low_inputs else _FAILED
        alarm, all_busy, high, low = _maxima([alarm, own_busy, high, low], peers)
        new_weights = alarm == _NEW_WEIGHTS
        if alarm == _FAILED or high != -low:
            claims = self._explain(_Claim(own_rank(), call, intent), failure, peers)
            new_weights = any(claim.intent.new_weights for claim in claims)
        return Status(bool(all_busy if self.expert_peers else own_busy), bool(all_busy), new_weights)

    def least(self, number: int) -> int:
        """Over the replica."""
        return -_maxima([-number], self.replica)[0]

    def anyone(self, busy: bool, failure: Exception | None = None) -> bool:
        """Experts serve the other replicas too, so an idle one keeps stepping while any is busy.

        `failure` is one that the whole replica has met. It is raised on those others too.
        """
        failed, anyone_busy = _maxima([failure is not None, busy], self.expert_peers)
        if failed:
            self._explain(_Claim(own_rank(), "", Intent({})), failure, self.expert_peers)
        return bool(anyone_busy)

    def _explain(self, own: _Claim, failure: Exception | None, peers: Sequence[Group]) -> list[_Claim]:
        """Raises on all ranks, unless only digests differed, as those of 1 and 1.0 do."""

        def claim() -> _Claim:
            if failure is not None:
                raise failure
            return own

        claims = gather_or_raise(claim, [*self.replica, *peers])
        for index, other in enumerate(claims):
            first_of_replica = claims[index - index % math.prod(map(group_size, self.replica))]
            if difference := _difference(claims[0], first_of_replica, other):
                raise same_on_all_ranks(ValueError(difference))
        return claims


def _difference(first: _Claim, first_of_replica: _Claim, other: _Claim) -> str | None:
    together = f"ranks {first.rank} and {other.rank} generate together"
    if other.call != first.call:
        return f"{together}, but their calls differ: {first.call} and {other.call}"
    if other.intent.version != first.intent.version:
        return f"{together}, but their versions differ: {first.intent.version} and {other.intent.version}"
    for name, value in first_of_replica.intent.inputs.items():
        if other.intent.inputs[name] != value:
            return f"ranks {first_of_replica.rank} and {other.rank} hold one model replica, but their {name} differ"
    return None


def _digest(value: Any) -> int:
    return int.from_bytes(hashlib.blake2b(pickle.dumps(value), digest_size=7).digest())


def _maxima(numbers: list[int], groups: Sequence[Group]) -> list[int]:
    reduced = None
    for group in groups:
        if group_size(group) > 1:
            device = wire_device(group)
            reduced = torch.tensor(numbers, dtype=torch.int64, device=device) if reduced is None else reduced.to(device)
            dist.all_reduce(reduced, dist.ReduceOp.MAX, group)
    return numbers if reduced is None else reduced.tolist()
