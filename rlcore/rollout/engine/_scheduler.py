"""Decides what each pass computes.

It knows no tensors, and decides the same on all ranks of a replica.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._attention import PAGE, Span
from ..._hashing import digest
from ._pages import PageAllocator, PageTable
from ._requests import Queue, Request

PREFILL_TOKENS = 8192  # per pass; a longer prompt takes several


class Scheduled(NamedTuple):
    """One sequence's part of a pass."""

    span: Span
    tokens: list[int]
    routes: np.ndarray | None  # to replay, for its first tokens
    drawing: list[Request]  # those that get their next token from its last position


class Pass(NamedTuple):
    work: list[Scheduled]  # those of one token first
    copies: dict[int, int]  # slots of the cache, by the slots that they go to
    pages: int  # how many the cache must have
    page_limit: int


class CacheTooSmallError(RuntimeError):
    """Arises on every rank of a replica at once, before anything is planned."""


@dataclass
class _Sequence:
    """The samples of a prompt are one sequence until each has drawn its first token."""

    requests: list[Request]
    table: PageTable

    @property
    def missing(self) -> int:
        return self.requests[0].length - self.table.length


class Scheduler:
    """First come, first served.

    When pages run out, the youngest sequences are preempted, to be computed again.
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

    @property
    def unfinished(self) -> int:
        return self.running + sum(map(len, self.queue.waiting))

    @property
    def running(self) -> int:
        return sum(map(len, [sequence.requests for sequence in self._running]))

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
        self.queue, self._running, self._pages = self.paused_queue(), [], None

    def forget_prefixes(self) -> None:
        if self._pages is not None:
            self._pages.forget()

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
                self._allocator.release(sequence.table)
        self._running = [sequence for sequence in self._running if sequence.requests]
        self.queue.waiting = deque(filter(None, map(without_aborted, self.queue.waiting)))

    def plan(self, page_limit: Callable[[], int]) -> Pass:
        """`page_limit` is asked whenever the cache starts empty."""
        if self._pages is None:
            self._pages = PageAllocator(page_limit(), self._reuse_share)
        work: list[Scheduled] = []
        budget, preemptions = PREFILL_TOKENS, self.preemptions

        # 1. The running sequences go on. Only the youngest can still be in its prefill.
        for sequence in self._running:  # which preemption shortens from its end
            missing = sequence.missing
            count = missing if missing < budget else budget
            if not self._make_room(sequence, count):
                break
            budget -= count if count > 1 else 0
            work.append(self._extend(sequence, count, draws=count == missing))

        # 2. Waiting ones start, unless the cache has just proved too full.
        room = self._max_batch - self.running
        while (
            budget
            and (self.preemptions == preemptions or not work)
            and (admitted := self._admit(room))
        ):
            count = min(admitted.missing, budget)
            budget, room = budget - count, room - len(admitted.requests)
            work.append(self._extend(admitted, count, draws=count == admitted.missing))

        if budget < PREFILL_TOKENS:
            work.sort(key=lambda part: len(part.tokens) > 1)
        return Pass(work, self._pages.copies, self._pages.size, self._pages.limit)

    def end_pass(self) -> None:
        """Once the drawn tokens have been added to their requests."""
        self._allocator.end_pass()
        running, finished = [], []
        for sequence in self._running:
            first = sequence.requests[0]
            if not first.finish_reason and (len(sequence.requests) == 1 or not first.token_ids):
                running.append(sequence)
                continue
            for request in sequence.requests:
                if request.finish_reason:
                    finished.append(request)
                else:
                    running.append(_Sequence([request], self._allocator.share(sequence.table)))
            self._allocator.release(sequence.table)
        self._running, self.queue.finished = running, self.queue.finished + finished

    @property
    def _allocator(self) -> PageAllocator:
        assert self._pages is not None
        return self._pages

    def _make_room(self, sequence: _Sequence, count: int) -> bool:
        """Preempts the youngest until `count` more tokens fit. False if that took this one too."""
        while (needed := sequence.table.pages_needed(count)) and needed > self._allocator.available:
            youngest = self._running.pop()
            self._allocator.release(youngest.table)
            self.queue.waiting.appendleft(youngest.requests)
            self.preemptions += len(youngest.requests)
            if youngest is sequence:
                return False
        return True

    def _admit(self, room: int) -> _Sequence | None:
        """Starts the first waiting group, if all its tokens fit."""
        waiting, pages = self.queue.waiting, self._allocator
        if waiting and len(waiting[0]) > self._max_batch:
            group = waiting.popleft()
            waiting.extendleft([group[self._max_batch :], group[: self._max_batch]])
        if not waiting or len(waiting[0]) > room:
            return None

        # The last token is always computed, since its output is needed.
        request = waiting[0][0]
        root = pages.common_root if self._reuse_prefixes else pages.private_root(request.family)
        known = request.length - 1
        table = pages.find(root, _keys(request.tokens(0, known), self._routes(request, 0, known)))
        # A page to spare for each sequence, or the next pass might preempt this one.
        spare = len(self._running) + len(waiting[0]) if self._running else 0
        if table.pages_needed(request.length - table.length) + spare > pages.available:
            pages.release(table)
            if self._running:
                return None
            table = PageTable(root)  # a shared page may take one more, for its copy
            if table.pages_needed(request.length) > pages.available:
                raise CacheTooSmallError(
                    f"request {request.request_id} has {request.length} tokens, "
                    "and the whole cache holds "
                    f"{pages.limit * PAGE}; abort it, free memory or pass a larger cache_bytes"
                )
        self._running.append(_Sequence(waiting.popleft(), table))
        return self._running[-1]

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
        return Scheduled(span, tokens, routes, sequence.requests if draws else [])


def _keys(tokens: list[int], routes: np.ndarray | None) -> list[int]:
    """What pages know these positions by: the token, and the routes if they are replayed."""
    if routes is None:
        return tokens
    keys = list(tokens)
    for place, experts in enumerate(np.sort(routes)):
        keys[place] += (1 + digest(experts.tobytes())) << 32
    return keys
