"""Decides which rows share a microbatch. Host arithmetic only, and the same on every rank of a replica."""

from __future__ import annotations

import bisect
import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .._checks import check_int


@dataclass(frozen=True)
class Alignment:
    sequence: int = 1  # every packed sequence is a multiple of this
    total: int = 1  # and so is a pack, or the width of a padded microbatch; a multiple of `sequence`
    width: int = 1  # a padded microbatch is widened further to a multiple of this, outside the token budget

    @staticmethod
    def of(cp: int, local_multiple: int, width_multiple: int = 1) -> Alignment:
        """`local_multiple` must divide the tokens that each context-parallel rank holds."""
        sequence = 2 * cp if cp > 1 else 1
        total = math.lcm(sequence, cp * local_multiple)
        return Alignment(sequence, total, math.lcm(total, width_multiple))

    def padded_lengths(self, lengths: np.ndarray) -> np.ndarray:
        return round_up(np.maximum(lengths, 1), self.sequence)


def round_up(value: np.ndarray, multiple: int) -> np.ndarray:
    return -(-value // multiple) * multiple


class Planner:
    """Knows the fewest microbatches that the rows need, and cuts them into any count from that up."""

    def __init__(
        self,
        lengths: np.ndarray,
        alignment: Alignment,
        *,
        micro_batch_size: int | None = None,
        max_tokens: int | None = None,
        rows_per_group: int = 1,
        cuts: Sequence[int] | None = None,
    ) -> None:
        check_int("micro_batch_size", micro_batch_size, optional=True)
        check_int("max_tokens", max_tokens, optional=True)
        check_int("rows_per_group", rows_per_group)
        if micro_batch_size is not None and (max_tokens is not None or cuts is not None):
            raise ValueError("micro_batch_size goes with neither max_tokens nor a list of ready-cut microbatches")
        counts = [("the batch", len(lengths)), ("micro_batch_size", micro_batch_size or 0)]
        for name, count in counts + [(f"microbatch {index}", count) for index, count in enumerate(cuts or ())]:
            if count % rows_per_group:
                raise ValueError(f"{name} has {count} rows, but the loss takes rows in groups of {rows_per_group}")

        self._group, self._capacity = rows_per_group, None
        self._sizes = alignment.padded_lengths(lengths).reshape(-1, rows_per_group).sum(1).tolist()
        groups = range(len(self._sizes))
        if cuts is not None:
            edges = itertools.accumulate((count // rows_per_group for count in cuts if count), initial=0)
            self._bins = [list(groups[start:end]) for start, end in itertools.pairwise(edges)]
        else:
            step = (micro_batch_size or rows_per_group) // rows_per_group
            self._bins = [list(groups[start : start + step]) for start in groups[::step]]
        if max_tokens is not None:
            capacity = max_tokens // alignment.total * alignment.total
            for members in self._bins:
                if (size := sum(self._sizes[member] for member in members)) > capacity:
                    first, last = members[0] * rows_per_group, (members[-1] + 1) * rows_per_group - 1
                    which = f"row {first} needs" if first == last else f"rows {first} to {last} together need"
                    padded = size + -size % alignment.total
                    raise ValueError(f"{which} {padded} tokens (input_lengths, padded), over max_tokens={max_tokens}")
            if cuts is None:
                self._capacity = capacity
                self._longest_first = sorted(groups, key=self._sizes.__getitem__, reverse=True)
                self._bins = self._best_fit(capacity)

    @property
    def fewest(self) -> int:
        return len(self._bins)

    def cut(self, count: int) -> list[np.ndarray]:
        """The rows of `count` microbatches. An empty one is a filler."""
        bins = self._bins
        if self._capacity is not None:
            bins = self._balance(count, self._capacity) or self._split(count)
        bins = bins + [[]] * (count - len(bins))
        return [_rows_of(members, self._group) for members in bins]

    def _best_fit(self, capacity: int) -> list[list[int]]:
        bins: list[list[int]] = []
        rooms: list[tuple[int, int]] = []  # (free tokens, bin), sorted
        for member in self._longest_first:
            size = self._sizes[member]
            place = bisect.bisect_left(rooms, (size, 0))
            room, index = rooms.pop(place) if place < len(rooms) else (capacity, len(bins))
            if index == len(bins):
                bins.append([])
            bins[index].append(member)
            if room > size:
                bisect.insort(rooms, (room - size, index))
        return bins

    def _balance(self, count: int, capacity: int) -> list[list[int]] | None:
        """Gives each member to the lightest bin. That can overflow only when the bins are nearly full anyway."""
        bins: list[list[int]] = [[] for _ in range(count)]
        loads = [(0, index) for index in range(count)]
        for member in self._longest_first:
            load, index = loads[0]
            if load + self._sizes[member] > capacity:
                return None
            bins[index].append(member)
            heapq.heapreplace(loads, (load + self._sizes[member], index))
        return bins

    def _split(self, count: int) -> list[list[int]]:
        bins = list(self._bins)
        while len(bins) < count:
            fullest = bins.pop(max(range(len(bins)), key=lambda index: len(bins[index])))
            bins += [fullest[::2], fullest[1::2]]
        return bins


def similar_lengths(lengths: np.ndarray, rows_per_group: int) -> list[np.ndarray]:
    """Splits rows into sets that padding to their longest at most doubles. Groups stay whole and rows in order."""
    longest = np.maximum(lengths, 1).reshape(-1, rows_per_group).max(1, initial=1)
    sets: list[list[int]] = []
    tokens = 0
    for member in np.argsort(-longest, kind="stable").tolist():
        tokens += longest[member]
        if not sets or longest[sets[-1][0]] * (len(sets[-1]) + 1) > 2 * tokens:
            sets.append([])
            tokens = longest[member]
        sets[-1].append(member)
    return [_rows_of(members, rows_per_group) for members in sets]


def _rows_of(groups: list[int], rows_per_group: int) -> np.ndarray:
    first_rows = np.array(sorted(groups), np.int64) * rows_per_group
    return (first_rows[:, None] + np.arange(rows_per_group)).ravel()
