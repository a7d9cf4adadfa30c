"""Which pages of the cache hold which tokens.

It knows no tensors, and is the same on all ranks of a replica.

Pages form trees: a page's parent holds the tokens before its own. So a new sequence finds the
pages of its prefix by walking down from a root.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
import operator
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from ..._attention import PAGE

_TOKENS = operator.attrgetter("tokens")
_MOST_TWINS = 256  # of the pages with the same tokens, a search looks below only the newest


@dataclass(eq=False)
class Page:
    number: int  # -1 for a root, which holds nothing
    parent: Page | None
    tokens: list[int] = field(default_factory=list)
    children: list[Page] = field(default_factory=list, repr=False)  # sorted by their tokens
    users: int = 0


@dataclass
class PageTable:
    """One sequence's pages. Its last may hold further tokens, which are another sequence's."""

    root: Page
    pages: list[Page] = field(default_factory=list)
    length: int = 0
    # Of the pages. The list stays the same one, so that the device's copy can follow it.
    numbers: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self.numbers = [page.number for page in self.pages]

    @property
    def must_copy(self) -> bool:
        """Whether the place for its next token is taken."""
        return self.length % PAGE != 0 and len(self.pages[-1].tokens) != self.length % PAGE

    def pages_needed(self, tokens: int) -> int:
        return -(-(self.length + tokens) // PAGE) - len(self.pages) + self.must_copy


class PageAllocator:
    """Hands out at most `limit` pages, the lowest numbers first.

    Only the pages under `common_root` outlive their last user. They are evicted, the longest unused
    first, when the cache would otherwise grow past `reuse_share` of the limit.
    """

    def __init__(self, limit: int, reuse_share: float = 1) -> None:
        self.limit, self._reuse_share = limit, reuse_share
        self.on_discard: Callable[[Page], None] | None = None
        self.size = 0  # the highest number handed out so far, plus 1
        self.common_root = Page(-1, None)
        self._private_roots: weakref.WeakValueDictionary[Hashable, Page] = (
            weakref.WeakValueDictionary()
        )
        self._free: list[int] = []
        # Oldest first, and so each page before its parent. A plain dict would take ever longer to
        # find its first key.
        self._unused: OrderedDict[Page, None] = OrderedDict()
        # For the pass being planned: the slots to copy, by their targets, and the pages that must
        # last until then.
        self.copies: dict[int, int] = {}
        self._copied: list[PageTable] = []

    @property
    def available(self) -> int:
        return self.limit - self.size + len(self._free) + len(self._unused)

    def private_root(self, key: Hashable) -> Page:
        """For the sequences with this key, which share pages only with each other."""
        return self._private_roots.setdefault(key, Page(-1, None))

    def find(self, root: Page, tokens: list[int]) -> PageTable:
        """A table for the longest prefix of `tokens` that pages under `root` hold."""
        last, length, parents = root, 0, [root]
        while parents and length < len(tokens):
            wanted = tokens[length : length + PAGE]
            # Sequences that drew the same tokens have twin pages, with different children.
            found = [match for parent in parents for match in _closest(parent, wanted)]
            common, page = max(found, key=operator.itemgetter(0), default=(0, last))
            if common:
                last, length = page, length + common
            parents = [page for common, page in found if common == PAGE]
        pages = []
        while last.parent is not None:
            pages.append(last)
            last = last.parent
        return self.share(PageTable(root, pages[::-1], length))

    def share(self, table: PageTable) -> PageTable:
        for page in table.pages:
            page.users += 1
            self._unused.pop(page, None)
        return PageTable(table.root, list(table.pages), table.length)

    def extend(self, table: PageTable, tokens: list[int]) -> None:
        """Takes `table.pages_needed` pages, which must be available.

        Other tables may find the tokens at once.
        """
        if table.must_copy:
            source, count = table.pages.pop(), table.length % PAGE
            table.numbers.pop()
            copy = self._add_page(table, source.tokens[:count])
            for place in range(count):
                slot = source.number * PAGE + place
                self.copies[copy.number * PAGE + place] = self.copies.get(slot, slot)
            self._copied.append(PageTable(table.root, [source]))
        start, stop = table.length, table.length + len(tokens)
        while table.length < stop:
            taken = table.length - start
            piece = tokens[taken : taken + PAGE - table.length % PAGE]
            if table.length % PAGE:
                _grow(table.pages[-1], piece)
            else:
                self._add_page(table, piece)
            table.length += len(piece)

    def end_pass(self) -> None:
        while self._copied:
            self.release(self._copied.pop())
        self.copies = {}

    def release(self, table: PageTable) -> None:
        for page in reversed(table.pages):
            page.users -= 1
            if not page.users and table.root is self.common_root:
                self._unused[page] = None
            elif not page.users:
                self._discard(page)

    def forget(self) -> None:
        """No page so far will be found again. Those in use serve their sequences to the end."""
        while self._unused:
            self._evict()
        self.common_root = Page(-1, None)
        self._private_roots.clear()

    def _add_page(self, table: PageTable, tokens: list[int]) -> Page:
        largest = self.limit * (self._reuse_share if self._unused else 1)
        if not self._free and self.size < largest:
            self._free.append(self.size)
            self.size += 1
        elif not self._free:
            self._evict()
        parent = table.pages[-1] if table.pages else table.root
        page = Page(heapq.heappop(self._free), parent, tokens, users=1)
        bisect.insort(parent.children, page, key=_TOKENS)
        table.pages.append(page)
        table.numbers.append(page.number)
        return page

    def _evict(self) -> None:
        page = next(iter(self._unused))
        del self._unused[page]
        self._discard(page)

    def _discard(self, page: Page) -> None:
        assert page.parent is not None and not page.children
        _unlist(page, page.parent.children)
        heapq.heappush(self._free, page.number)
        if self.on_discard is not None:
            self.on_discard(page)


def _grow(page: Page, tokens: list[int]) -> None:
    assert page.parent is not None
    siblings = page.parent.children
    _unlist(page, siblings)
    page.tokens += tokens
    bisect.insort(siblings, page, key=_TOKENS)


def _unlist(page: Page, siblings: list[Page]) -> None:
    del siblings[siblings.index(page, bisect.bisect_left(siblings, page.tokens, key=_TOKENS))]


def _closest(parent: Page, tokens: list[int]) -> list[tuple[int, Page]]:
    """The children that have most in common with `tokens`, among others, each with that count."""
    children = parent.children
    first = bisect.bisect_left(children, tokens, key=_TOKENS)
    end = bisect.bisect_right(children, tokens, key=_TOKENS)
    neighbours = [*children[max(0, first - 1) : first], *children[end : end + 1]]
    twins = children[max(first, end - _MOST_TWINS) : end]
    found = [(len(tokens), page) for page in twins]
    return found + [(common_length(page.tokens, tokens), page) for page in neighbours]


def common_length(first: list[int], second: list[int]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))
