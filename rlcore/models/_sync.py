"""Carries weights to another job: a manifest, the buckets, and each receiver's word that it took them all."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from .._checks import check_int, check_type
from .._distributed import gather_or_raise
from .._megatron import ModelView, view_or_raise
from ._assembly import Planned, assemble, plan_buckets
from ._buckets import Shape, default_bucket_bytes
from ._manifest import Manifest, encode, receive_manifest, send_manifest
from ._weight_group import WeightGroup


class _InFlight(NamedTuple):
    data: Tensor
    work: Any


def _start(group: WeightGroup, data: Tensor) -> _InFlight:
    return _InFlight(data, group.start_broadcast(data))


def _bytes_in(queue: deque[_InFlight]) -> int:
    return sum(data.nbytes for data, _ in queue)


def send_weights(
    model: Any,
    group: WeightGroup | None,
    *,
    version: int,
    bucket_bytes: int | None = None,
    stack_experts: bool = False,
) -> None:
    """Sends what `export_weights` yields, and returns once every receiver has taken all of it.

    Every rank of the model calls it: member 0 of the group with that group, and the others with None. A failure
    raises on all of them. `bucket_bytes` is 256 MiB on a GPU and 16 MiB on a CPU by default.
    """
    view = view_or_raise(model)

    def check() -> bool:
        check_int("version", version, 0)
        check_int("bucket_bytes", bucket_bytes, optional=True)
        check_type("group", group, WeightGroup, optional=True)
        if group is not None:
            group.check_open()
            if group.rank != 0:
                raise ValueError(f"only member 0 of a weight group sends, and this is member {group.rank}")
        return group is not None

    if (senders := sum(gather_or_raise(check, view.all_ranks))) != 1:
        raise ValueError(f"one rank must pass the weight group and the others None, but {senders} passed a group")
    limit = int(bucket_bytes or default_bucket_bytes(view.device))
    plan = plan_buckets(view, limit, stack_experts, version=int(version))
    manifest = Manifest(int(version), limit, [planned.bucket for planned in plan])
    pending = deque(plan)

    def send() -> None:
        try:
            if group is not None:
                _send(view, group, manifest, pending)
        finally:
            while pending:  # a sender that failed still takes part in the trainer's collectives
                assemble(view, pending.popleft(), may_alias=True)

    gather_or_raise(send, view.all_ranks)


def _send(view: ModelView, group: WeightGroup, manifest: Manifest, pending: deque[Planned]) -> None:
    text = encode(manifest)
    try:
        send_manifest(group, text)
        queue: deque[_InFlight] = deque()
        while pending:
            # The next bucket is packed while earlier ones travel, as far as two buckets' memory allows.
            needed = pending[0].bucket.nbytes * (1.5 if pending[0].is_sharded else 1)
            while queue and _bytes_in(queue) + needed > 2 * manifest.bucket_bytes:
                group.wait(queue.popleft().work)
            queue.append(_start(group, assemble(view, pending.popleft(), may_alias=True).to(group.device)))
        while queue:
            group.wait(queue.popleft().work)
        stopped = group.members_with(False)
    except BaseException:
        group.close()  # so that the receivers need not wait for the timeout
        raise
    if stopped:
        members = ", ".join(f"member {rank}" for rank in stopped)
        raise RuntimeError(f"{members} of the weight group refused version {manifest.version}, or stopped early")


class WeightStream:
    """One update, to be iterated once. `version` and `shapes`, by name, are known before the first tensor."""

    def __init__(self, group: WeightGroup, manifest: Manifest) -> None:
        self.version = manifest.version
        self.shapes: dict[str, Shape] = {}
        for bucket in manifest.buckets:
            self.shapes.update(zip(bucket.names, bucket.shapes))
        self._group, self._bucket_bytes = group, manifest.bucket_bytes
        self._buckets = manifest.buckets
        self._pending = deque(manifest.buckets)  # those that have not been asked for
        self._queue: deque[_InFlight] = deque()
        self._begun = False

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        if self._begun:
            raise RuntimeError("an update can be iterated only once; keep it with dict(receive_weights(group))")
        self._begun = True
        return self._tensors()

    def close(self) -> None:
        """Drops what is left, so that the other receivers can finish, and tells the sender so."""
        self._begun = True
        if self._group.stream is self:
            with contextlib.suppress(RuntimeError):  # the group is closed then, which its next use will say
                while self._pending or self._queue:
                    self._take()
                self._finish(stopped=True)

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        try:
            for bucket in self._buckets:
                self._check_current()
                tensors = bucket.unpack(self._take())
                yield next(tensors)
                # Only now has the caller's loop let go of the bucket before, which makes room for later ones.
                self._check_current()
                room = 2 * self._bucket_bytes - bucket.nbytes
                while self._pending and _bytes_in(self._queue) + self._pending[0].nbytes <= room:
                    self._ask_for_next()
                yield from tensors
                del tensors
            self._check_current()
            self._finish(stopped=False)
        except GeneratorExit:
            self.close()
            raise

    def _check_current(self) -> None:
        if self._group.stream is not self:
            raise RuntimeError(f"version {self.version} was closed before its end")

    def _ask_for_next(self) -> None:
        try:
            # Each bucket gets new memory, since the caller may keep its tensors.
            self._queue.append(_start(self._group, self._pending.popleft().empty(self._group.device)))
        except RuntimeError:
            self._group.close()
            raise

    def _take(self) -> Tensor:
        if not self._queue:
            self._ask_for_next()
        data, work = self._queue.popleft()
        self._group.wait(work)
        return data

    def _finish(self, *, stopped: bool) -> None:
        self._group.stream = None
        self._group.members_with(stopped)


def receive_weights(group: WeightGroup) -> WeightStream:
    """Waits for the next `send_weights`. Returns an iterable of (name, tensor), with `.version`.

    The tensors are on the group's device, and may be kept. Each is a view that holds its bucket's memory. Leaving the
    loop early, or `.close()`, drops the rest and makes the sender raise; the group stays usable.
    """
    check_type("group", group, WeightGroup)
    if group.rank == 0:
        raise ValueError("member 0 of a weight group sends; only the others receive")
    if group.stream is not None:
        group.stream.close()
    try:
        group.stream = WeightStream(group, receive_manifest(group))
    except BaseException:
        group.close()
        raise
    return group.stream
