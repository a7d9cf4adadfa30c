"""Cuts a prefix tree into pieces that fit a budget, so that few tokens are repeated, and packs
those into bins.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ._work import Work

Bins = list[list[int]]  # of indices into the sizes that were packed

# Of a subtree's pieces, only the lightest are packed again further up, which keeps cutting linear.
_OPEN_PIECES = 16
# A prefix that costs no more than this share of its subtree does not hold the subtree together.
_NEGLIGIBLE = 0.01


@dataclass
class TreePiece:
    size: int  # its computed tokens, or a bound on them
    groups: list[int]


class Pieces(NamedTuple):
    common: int  # the prefix of all groups, which any microbatch computes once
    sizes: list[int]  # without that prefix
    groups: list[list[int]]

    def groups_in(self, bins: Bins) -> Bins:
        return [[group for piece in pieces for group in self.groups[piece]] for pieces in bins]


class _Branch(NamedTuple):
    depth: int
    pieces: list[TreePiece]


class GroupTree:
    """The prefix tree of groups of rows that must stay together.

    A group lies where its longest row does.
    """

    def __init__(self, work: Work, rows_per_group: int, row_multiple: int = 1) -> None:
        """Rows that share nothing are padded to `row_multiple`."""
        self.rows_per_group = rows_per_group
        lengths = work.lengths.reshape(-1, rows_per_group)
        first_rows = np.arange(len(lengths)) * rows_per_group
        if work.forest is None:
            self.sizes: list[int] = round_up(lengths, row_multiple).sum(1).tolist()
        elif rows_per_group == 1:
            self.sizes = work.lengths.tolist()
        else:
            self.sizes = [
                work.count(range(first, first + rows_per_group)) for first in first_rows.tolist()
            ]
        tree = work.tree((first_rows + lengths.argmax(1)).tolist())
        self.order, self.shared = [row // rows_per_group for row in tree.rows], tree.shared

    def rows_in(self, bins: Bins) -> list[np.ndarray]:
        """Deals out the groups with nothing to compute, which are in no piece, to the bins that
        have others.
        """
        idle = [group for group, size in enumerate(self.sizes) if not size]
        bins = [list(groups) for groups in bins]
        takers = [groups for groups in bins if groups] or bins
        for index, groups in enumerate(takers):
            groups += idle[index :: len(takers)]
        return [rows_of(groups, self.rows_per_group) for groups in bins]

    def cut(self, capacity: int) -> Pieces:
        """A subtree that fits stays whole.

        One that does not is packed into as few pieces as will do.
        """
        if not any(self.shared):
            return Pieces(
                0, [self.sizes[group] for group in self.order], [[group] for group in self.order]
            )
        common = min(self.shared[1:])
        finished: list[TreePiece] = []
        path = [_Branch(common, finished)]  # from the root to the current group
        for group, next_shared in zip(self.order, [*self.shared[1:], common]):
            pieces = [TreePiece(self.sizes[group], [group])]
            while path[-1].depth > next_shared:  # this group is the branch's last
                branch = path.pop()
                pieces = _pack(branch.pieces + pieces, branch.depth, capacity)
                finished += pieces[_OPEN_PIECES:]
                del pieces[_OPEN_PIECES:]
            if path[-1].depth == next_shared:
                path[-1].pieces.extend(pieces)
            else:
                path.append(_Branch(next_shared, pieces))
        finished = _absorb_prefixes(finished, common)
        return Pieces(
            common,
            [piece.size - common for piece in finished],
            [piece.groups for piece in finished],
        )

    def level_stretches(self, parts: int) -> tuple[int, Bins]:
        """Cuts the depth-first order into `parts` stretches, with the least work in the busiest.

        Returns that too.
        """
        count = len(self.order)
        new_tokens = [self.sizes[group] - shared for group, shared in zip(self.order, self.shared)]
        before = [0, *itertools.accumulate(new_tokens)]

        def bounds(budget: int) -> list[int]:
            found = [0]
            for _ in range(parts):
                start = found[-1]
                repeated = self.shared[start] if start < count else 0
                found.append(bisect.bisect_right(before, before[start] + budget - repeated) - 1)
            return found

        longest = max(self.sizes, default=0)
        budgets = range(longest, max(longest, before[-1]) + 1)
        busiest = budgets[
            bisect.bisect_left(budgets, True, key=lambda budget: bounds(budget)[-1] == count)
        ]
        return busiest, [
            self.order[start:end] for start, end in itertools.pairwise(bounds(busiest))
        ]


def _pack(pieces: list[TreePiece], depth: int, capacity: int) -> list[TreePiece]:
    """Joins pieces that have `depth` tokens in common. The lightest results come first."""
    own_tokens = sum(piece.size - depth for piece in pieces)
    if depth + own_tokens <= capacity:
        return [_join(pieces, depth)]
    if depth * len(pieces) > _NEGLIGIBLE * own_tokens:
        pieces = _absorb_prefixes(pieces, depth)
        sizes = [piece.size - depth for piece in pieces]
        fewest = best_fit(sizes, capacity - depth)
        bins = spread(sizes, len(fewest), capacity - depth) or fewest
        pieces = [_join([pieces[index] for index in members], depth) for members in bins]
    return sorted(pieces, key=lambda piece: piece.size)


def _absorb_prefixes(pieces: list[TreePiece], depth: int) -> list[TreePiece]:
    """A piece that ends at `depth` is free beside any other, and so should never be alone."""
    longer = [piece for piece in pieces if piece.size > depth]
    return [
        _join([*(piece for piece in pieces if piece.size == depth), *longer[:1]], depth),
        *longer[1:],
    ]


def _join(pieces: list[TreePiece], depth: int) -> TreePiece:
    """Into the one with the most groups, so that a deep tree does not copy them at every level."""
    joined = max(pieces, key=lambda piece: len(piece.groups))
    for piece in pieces:
        if piece is not joined:
            joined.size += piece.size - depth
            joined.groups += piece.groups
    return joined


def round_up(value: np.ndarray, multiple: int) -> np.ndarray:
    return -(-value // multiple) * multiple


def rows_of(groups: list[int], rows_per_group: int) -> np.ndarray:
    first_rows = np.array(sorted(groups), np.int64) * rows_per_group
    return (first_rows[:, None] + np.arange(rows_per_group)).ravel()


def _largest_first(sizes: Sequence[int]) -> list[int]:
    return sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)


def best_fit(sizes: Sequence[int], capacity: int) -> Bins:
    """Few bins: each item goes where it leaves the least room."""
    bins: Bins = []
    rooms: list[tuple[int, int]] = []  # (free tokens, bin), sorted
    for item in _largest_first(sizes):
        place = bisect.bisect_left(rooms, (sizes[item], 0))
        room, index = rooms.pop(place) if place < len(rooms) else (capacity, len(bins))
        if index == len(bins):
            bins.append([])
        bins[index].append(item)
        if room > sizes[item]:
            bisect.insort(rooms, (room - sizes[item], index))
    return bins


def spread(sizes: Sequence[int], count: int, capacity: float = math.inf) -> Bins | None:
    """Level bins: each item goes to the lightest.

    None on overflow, which needs bins that are nearly full anyway.
    """
    bins: Bins = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for item in _largest_first(sizes):
        load, index = loads[0]
        if load + sizes[item] > capacity:
            return None
        bins[index].append(item)
        heapq.heapreplace(loads, (load + sizes[item], index))
    return bins


def split_until(bins: Bins, count: int) -> Bins:
    """Halves the bins with the most items."""
    bins = list(bins)
    while len(bins) < count:
        fullest = bins.pop(max(range(len(bins)), key=lambda index: len(bins[index])))
        bins += [fullest[::2], fullest[1::2]]
    return bins
