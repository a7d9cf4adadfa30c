"""Which slot of the cache holds which recurrent state.

It knows no tensors, and is the same on all ranks of a replica.

Unlike pages, a state cannot be cut back to an earlier token. So a new sequence can only start
where a snapshot was kept: a state, with the pages of the same tokens.
"""

from __future__ import annotations

import bisect
import heapq
import operator
from collections import OrderedDict
from dataclasses import dataclass

from ._pages import Page, PageTable, common_length

_TOKENS = operator.attrgetter("tokens")


@dataclass(eq=False)
class Slot:
    number: int
    users: int = 1  # running sequences
    snapshot: StateSnapshot | None = None


@dataclass(eq=False)
class StateSnapshot:
    """It does not hold on to its pages, and is dropped when they are."""

    tokens: list[int]
    table: PageTable
    slot: Slot


class SlotAllocator:
    """Hands out at most `limit` slots, the lowest numbers first.

    Sequences share a slot until one of them moves on. At most `limit` sequences may run, so there
    is always a slot for that one, if need be a snapshot's. Snapshots are evicted as pages are.
    """

    def __init__(self, limit: int, reuse_share: float = 1) -> None:
        self.limit, self._reuse_share = limit, reuse_share
        self.size = 0  # the highest number handed out so far, plus 1
        self._free: list[int] = []
        self._unused: OrderedDict[StateSnapshot, None] = OrderedDict()  # oldest first
        self._by_root: dict[Page, list[StateSnapshot]] = {}  # sorted by their tokens
        self._by_last_page: dict[Page, list[StateSnapshot]] = {}

    @property
    def available(self) -> int:
        return self.limit - self.size + len(self._free) + len(self._unused)

    def find(self, root: Page, tokens: list[int]) -> StateSnapshot | None:
        """The snapshot under `root` of the longest prefix of `tokens`."""
        snapshots = self._by_root.get(root, [])
        while end := bisect.bisect_right(snapshots, tokens, key=_TOKENS):
            closest = snapshots[end - 1]
            common = common_length(closest.tokens, tokens)
            if common == len(closest.tokens):
                return closest
            tokens = tokens[:common]  # a longer prefix would have been closer
        return None

    def share(self, slot: Slot) -> Slot:
        slot.users += 1
        if slot.snapshot is not None:
            self._unused.pop(slot.snapshot, None)
        return slot

    def release(self, slot: Slot) -> None:
        slot.users -= 1
        if not slot.users and slot.snapshot is not None:
            self._unused[slot.snapshot] = None
        elif not slot.users:
            heapq.heappush(self._free, slot.number)

    def move_on(self, slot: Slot | None) -> Slot:
        """Where the state goes that follows the one in `slot`, or the zero state."""
        if slot is not None:
            if slot.users == 1 and slot.snapshot is None:
                return slot
            self.release(slot)
        largest = self.limit * (self._reuse_share if self._unused else 1)
        if not self._free and self.size < largest:
            self._free.append(self.size)
            self.size += 1
        elif not self._free:
            self._drop(next(iter(self._unused)))
        return Slot(heapq.heappop(self._free))

    def keep(self, slot: Slot, table: PageTable) -> None:
        """Makes a snapshot of a slot in use, which holds the state after the table's tokens."""
        tokens = [token for page in table.pages for token in page.tokens][: table.length]
        twin = self.find(table.root, tokens)
        if slot.snapshot is not None or (twin is not None and twin.tokens == tokens):
            return
        own_table = PageTable(table.root, list(table.pages), table.length)
        slot.snapshot = StateSnapshot(tokens, own_table, slot)
        bisect.insort(self._by_root.setdefault(table.root, []), slot.snapshot, key=_TOKENS)
        self._by_last_page.setdefault(table.pages[-1], []).append(slot.snapshot)

    def lose_page(self, page: Page) -> None:
        """A page goes before its parent, so each snapshot need only watch its last."""
        while page in self._by_last_page:
            self._drop(self._by_last_page[page][-1])

    def forget(self) -> None:
        for page in list(self._by_last_page):
            self.lose_page(page)

    def _drop(self, snapshot: StateSnapshot) -> None:
        table, slot = snapshot.table, snapshot.slot
        for index, page in ((self._by_root, table.root), (self._by_last_page, table.pages[-1])):
            index[page].remove(snapshot)
            if not index[page]:
                del index[page]
        slot.snapshot = None
        if not slot.users:
            del self._unused[snapshot]
            heapq.heappush(self._free, slot.number)
