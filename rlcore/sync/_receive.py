"""The receiver's side of an update. It needs neither Megatron nor a model."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator

from torch import Tensor

from .._checks import check_type
from .._distributed import Shape
from .._entry import entry_point
from ._group import InFlight, WeightGroup, bytes_in
from ._manifest import Manifest, receive_manifest


class WeightStream:
    """One update, to be iterated once.

    `version` and `shapes`, by name, are known before the first tensor.
    """

    def __init__(self, group: WeightGroup, manifest: Manifest) -> None:
        self.version = manifest.version
        self.shapes: dict[str, Shape] = {}
        for bucket in manifest.buckets:
            self.shapes.update(zip(bucket.names, bucket.shapes))
        self._group, self._bucket_bytes = group, manifest.bucket_bytes
        self._buckets = manifest.buckets
        self._pending = deque(manifest.buckets)  # those that have not been asked for
        self._queue: deque[InFlight] = deque()
        self._begun = False

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        if self._begun:
            raise RuntimeError(
                "an update can be iterated only once; keep it with dict(receive_weights(group))"
            )
        self._begun = True
        return self._tensors()

    def close(self) -> None:
        """Drops what is left, so that the other receivers can finish, and tells the sender so."""
        self._begun = True
        if self._group.stream is self:
            # The group is closed then, which its next use will say.
            with contextlib.suppress(RuntimeError):
                while self._pending or self._queue:
                    self._take()
                self._finish(stopped=True)

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        try:
            for bucket in self._buckets:
                self._check_current()
                tensors = bucket.unpack(self._take())
                yield next(tensors)
                # Only now has the caller's loop let go of the bucket before, which makes room for
                # later ones.
                self._check_current()
                room = 2 * self._bucket_bytes - bucket.nbytes
                while self._pending and bytes_in(self._queue) + self._pending[0].nbytes <= room:
                    self._ask_for_next()
                yield from tensors
                del tensors
            self._check_current()
            self._finish(stopped=False)
        except GeneratorExit:
            self.close()
            raise
        finally:
            if self._group.stream is not self:  # the caller may keep a failed update for long
                self._queue.clear()

    def _check_current(self) -> None:
        if self._group.stream is not self:
            raise RuntimeError(f"version {self.version} was closed before its end")

    def _ask_for_next(self) -> None:
        try:
            # Each bucket gets new memory, since the caller may keep its tensors.
            self._queue.append(
                self._group.start_broadcast(self._pending.popleft().empty(self._group.device))
            )
        except RuntimeError:
            self._group.close()
            raise

    def _take(self) -> Tensor:
        if not self._queue:
            self._ask_for_next()
        self._group.wait(self._queue[0].work)
        return self._queue.popleft().data

    def _finish(self, *, stopped: bool) -> None:
        self._group.stream = None
        self._group.members_with(stopped)


@entry_point
def receive_weights(group: WeightGroup) -> WeightStream:
    """Waits for the next `send_weights`. Returns an iterable of (name, tensor), with `.version`.

    The tensors are on the group's device, and may be kept. Each is a view that holds its bucket's
    memory. Leaving the loop early, or `.close()`, drops the rest and makes the sender raise; the
    group stays usable.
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
