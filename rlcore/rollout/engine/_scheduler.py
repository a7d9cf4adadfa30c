"""Decides what each pass computes.

It knows no tensors, and decides the same on all ranks of a replica.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._attention import PAGE, Span
from ..._hashing import digest
from ..._recurrence import Leg
from ._pages import Page, PageAllocator, PageTable
from ._requests import Queue, Request
from ._states import Slot, SlotAllocator

PREFILL_TOKENS = 8192  # per pass; a longer prompt takes several


class CacheSize(NamedTuple):
    pages: int
    states: int  # 0 for a model without recurrent layers


class Scheduled(NamedTuple):
    """One sequence's part of a pass."""

    span: Span
    tokens: list[int]
    routes: np.ndarray | None  # to replay, for its first tokens
    drawing: list[Request]  # those that get their next token from its last position
    legs: Sequence[tuple[int, Leg]] = ()  # for recurrent layers, each with its turn in the pass


class Pass(NamedTuple):
    work: list[Scheduled]  # those of one token first
    copies: dict[int, int]  # slots of the cache, by the slots that they go to
    size: CacheSize  # that the cache must have
    limit: CacheSize


EMPTY_PASS = Pass([], {}, CacheSize(0, 0), CacheSize(0, 0))


class CacheTooSmallError(RuntimeError):
    """Arises on every rank of a replica at once, before anything is planned."""


@dataclass
class _Sequence:
    """The samples of a prompt are one sequence until each has drawn its first token."""

    requests: list[Request]
    table: PageTable
    # With recurrent layers: where the state after the table's tokens is, unless there are none,
    # and the later positions at which to keep a snapshot, in order.
    slot: Slot | None = None
    snapshots_at: Sequence[int] = ()

    @property
    def missing(self) -> int:
        return self.requests[0].length - self.table.length


class Scheduler:
    """First come, first served.

    When pages run out, the youngest sequences are preempted, to be computed again. Recurrent
    states do not grow, so their slots only limit how many sequences start.
    """

    def __init__(
        self, max_batch: int, reuse_prefixes: bool, replay_routes: bool, reuse_share: float = 1
    ) -> None:
        self._reuse_share = reuse_share
        self._max_batch = max_batch
        self._reuse_prefixes = reuse_prefixes
        self._replay_routes = replay_routes
        self.queue = Queue()
        self.preemptions = 0
        self._running: list[_Sequence] = []  # oldest first
        self._pages: PageAllocator | None = None
        self._slots: SlotAllocator | None = None  # only with recurrent layers
        self._limit = CacheSize(0, 0)
        self._turn = 0  # of the last leg

    @property
    def unfinished(self) -> int:
        return self.running + sum(map(len, self.queue.waiting))

    @property
    def running(self) -> int:
        groups = [sequence.requests for sequence in self._running]
        return sum(map(len, groups))  # a generator would make a Python call per sequence

    def paused_queue(self) -> Queue:
        """The queue as it would be if the running requests had to start again."""
        groups = [sequence.requests for sequence in self._running]
        waiting = [group for group in groups if not group[0].finish_reason]
        # A step may have been interrupted before it could retire these.
        finished = [request for group in groups for request in group if request.finish_reason]
        return Queue(
            self.queue.next_id,
            deque([*waiting, *self.queue.waiting]),
            self.queue.finished + finished,
        )

    def drop_pages(self) -> None:
        self.queue, self._running = self.paused_queue(), []
        self._pages = self._slots = None

    def forget_prefixes(self) -> None:
        if self._pages is not None:
            self._pages.forget()
        if self._slots is not None:
            self._slots.forget()

    def abort(self, request_ids: set[int]) -> None:
        def without_aborted(group: list[Request]) -> list[Request]:
            for request in group:
                if request.request_id in request_ids:
                    request.finish_reason = "abort"
                    self.queue.finished.append(request)
            return [request for request in group if not request.finish_reason]

        for sequence in self._running:
            sequence.requests = without_aborted(sequence.requests)
            if not sequence.requests:
                self._retire(sequence)
        self._running = [sequence for sequence in self._running if sequence.requests]
        groups = [without_aborted(group) for group in self.queue.waiting]
        self.queue.waiting = deque(group for group in groups if group)

    def plan(self, cache_limit: Callable[[], CacheSize]) -> Pass:
        """`cache_limit` is asked whenever the cache starts empty."""
        if self._pages is None:
            self._start_cache(cache_limit())
        pages, slots = self._allocator, self._slots
        work: list[Scheduled] = []
        budget, preemptions = PREFILL_TOKENS, self.preemptions

        # 1. The running sequences go on. Only the youngest can still be in its prefill.
        for sequence in self._running:  # which preemption shortens from its end
            missing = sequence.missing
            count = missing if missing < budget else budget  # `min` would be a call per sequence
            if not self._make_room(sequence, count):
                break
            if count > 1:  # decoding does not count as prefill
                budget -= count
            work.append(self._extend(sequence, count, draws=count == missing))

        # 2. Waiting ones start, unless the cache has just proved too full.
        is_too_full = self.preemptions > preemptions
        most = self._max_batch if slots is None else min(self._max_batch, slots.limit)
        room = most - self.running
        while budget and not (is_too_full and work):
            admitted = self._admit(room, most)
            if admitted is None:
                break
            count = min(admitted.missing, budget)
            budget, room = budget - count, room - len(admitted.requests)
            work.append(self._extend(admitted, count, draws=count == admitted.missing))

        if budget < PREFILL_TOKENS:  # otherwise all are of one token
            work.sort(key=lambda part: len(part.tokens) > 1)
        size = CacheSize(pages.size, 0 if slots is None else slots.size)
        return Pass(work, pages.copies, size, self._limit)

    def end_pass(self) -> None:
        """Once the drawn tokens have been added to their requests."""
        self._allocator.end_pass()
        running, finished = [], []
        for sequence in self._running:
            first = sequence.requests[0]
            forks = len(sequence.requests) > 1 and first.token_ids  # its samples have drawn
            if not first.finish_reason and not forks:
                running.append(sequence)
                continue
            for request in sequence.requests:
                if request.finish_reason:
                    finished.append(request)
                else:
                    running.append(self._branch([request], sequence.table, sequence.slot))
            if any([request.finish_reason for request in sequence.requests]):
                self._retire(sequence)
            else:
                self._release(sequence)
        self._running, self.queue.finished = running, self.queue.finished + finished

    @property
    def _allocator(self) -> PageAllocator:
        assert self._pages is not None
        return self._pages

    def _start_cache(self, limit: CacheSize) -> None:
        self._limit, self._pages = limit, PageAllocator(limit.pages, self._reuse_share)
        if limit.states:
            self._slots = SlotAllocator(limit.states, self._reuse_share)
            self._pages.on_discard = self._slots.lose_page

    def _branch(self, requests: list[Request], table: PageTable, slot: Slot | None) -> _Sequence:
        """A new sequence that shares these pages and this state."""
        if self._slots is not None and slot is not None:
            self._slots.share(slot)
        return _Sequence(requests, self._allocator.share(table), slot)

    def _release(self, sequence: _Sequence) -> None:
        if self._slots is not None and sequence.slot is not None:
            self._slots.release(sequence.slot)
        self._allocator.release(sequence.table)

    def _retire(self, sequence: _Sequence) -> None:
        """Where its pages stay for reuse, so does its last state: a next turn goes on from that."""
        slot, table = sequence.slot, sequence.table
        if (
            self._slots is not None
            and slot is not None
            and table.root is self._allocator.common_root
        ):
            self._slots.keep(slot, table)
        self._release(sequence)

    def _make_room(self, sequence: _Sequence, count: int) -> bool:
        """Preempts the youngest until `count` more tokens fit. False if that took this one too."""
        while (needed := sequence.table.pages_needed(count)) and needed > self._allocator.available:
            youngest = self._running.pop()
            self._release(youngest)
            self.queue.waiting.appendleft(youngest.requests)
            self.preemptions += len(youngest.requests)
            if youngest is sequence:
                return False
        return True

    def _admit(self, room: int, most: int) -> _Sequence | None:
        """Starts the first waiting group, if all its tokens fit. `most` samples can run at once."""
        waiting, pages = self.queue.waiting, self._allocator
        if waiting and len(waiting[0]) > most:
            group = waiting.popleft()
            waiting.extendleft([group[most:], group[:most]])
        if not waiting or len(waiting[0]) > room:
            return None

        # The last token is always computed, since its output is needed.
        request = waiting[0][0]
        root = pages.common_root if self._reuse_prefixes else pages.private_root(request.family)
        known = request.length - 1
        keys = _keys(request.tokens(0, known), self._routes(request, 0, known))
        sequence = self._longest_prefix(waiting[0], root, keys)
        # A page to spare for each sequence, or the next pass might preempt this one.
        spare = len(self._running) + len(waiting[0]) if self._running else 0
        if sequence.table.pages_needed(sequence.missing) + spare > pages.available:
            self._release(sequence)
            if self._running:
                return None
            # Try without the prefix, whose last page may take one more, for its copy.
            sequence = _Sequence(waiting[0], PageTable(root))
            if sequence.table.pages_needed(request.length) > pages.available:
                raise CacheTooSmallError(
                    f"request {request.request_id} has {request.length} tokens, "
                    "and the whole cache holds "
                    f"{pages.limit * PAGE}; abort it, free memory or pass a larger cache_bytes"
                )
        if self._slots is not None:
            sequence.snapshots_at = self._snapshot_positions(sequence, keys)
        waiting.popleft()
        self._running.append(sequence)
        return sequence

    def _longest_prefix(self, requests: list[Request], root: Page, keys: list[int]) -> _Sequence:
        """A sequence that has as many of these tokens as the cache can give it."""
        if self._slots is None:
            return _Sequence(requests, self._allocator.find(root, keys))
        snapshot = self._slots.find(root, keys)
        if snapshot is None:
            return _Sequence(requests, PageTable(root))
        return self._branch(requests, snapshot.table, snapshot.slot)

    def _snapshot_positions(self, sequence: _Sequence, keys: list[int]) -> list[int]:
        """Where other sequences are likely to start.

        They lie at the end of a page, since a page that is not full goes with one sample alone.
        """
        request, pages, lengths = sequence.requests[0], self._allocator, []
        # Its prompt, for that prompt's samples which start later or again.
        if self._reuse_prefixes or len(sequence.requests) > 1 or request.token_ids:
            lengths.append(len(request.prompt_ids) - 1)
        # What it has in common with an earlier request, such as a system prompt, may come again.
        if self._reuse_prefixes:
            common = pages.find(pages.common_root, keys)
            pages.release(common)
            lengths.append(common.length)
        positions = {length - length % PAGE for length in lengths}
        return sorted(position for position in positions if position > sequence.table.length)

    def _routes(self, request: Request, start: int, stop: int) -> np.ndarray | None:
        """Those that it recorded before it had to start again."""
        return (
            np.concatenate(request.routes)[start:stop]
            if self._replay_routes and start < request.routed
            else None
        )

    def _extend(self, sequence: _Sequence, count: int, *, draws: bool) -> Scheduled:
        request, table = sequence.requests[0], sequence.table
        start, stop = table.length, table.length + count
        tokens, routes = request.tokens(start, stop), self._routes(request, start, stop)
        self._allocator.extend(table, _keys(tokens, routes))
        span = Span(start, stop, table.numbers)
        legs = () if self._slots is None else self._move_state(self._slots, sequence, span)
        return Scheduled(span, tokens, routes, sequence.requests if draws else [], legs)

    def _move_state(
        self, slots: SlotAllocator, sequence: _Sequence, span: Span
    ) -> list[tuple[int, Leg]]:
        """Over the span, and leaves snapshots on the way. Others may start from them at once."""
        table, start, legs = sequence.table, span.start, []
        inside = [position for position in sequence.snapshots_at if start < position < span.stop]
        for stop in [*inside, span.stop]:
            source = None if sequence.slot is None else sequence.slot.number
            sequence.slot = slots.move_on(sequence.slot)
            self._turn += 1
            legs.append((self._turn, Leg(stop - start, source, sequence.slot.number)))
            if stop in sequence.snapshots_at:
                slots.keep(sequence.slot, PageTable(table.root, table.pages[: stop // PAGE], stop))
            start = stop
        return legs


def _keys(tokens: list[int], routes: np.ndarray | None) -> list[int]:
    """What pages know these positions by: the token, and the routes if they are replayed."""
    if routes is None:
        return tokens
    keys = list(tokens)
    for place, experts in enumerate(np.sort(routes)):
        keys[place] += (1 + digest(experts.tobytes())) << 32
    return keys
