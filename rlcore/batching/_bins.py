"""Bin packing. Bins are lists of indices into `sizes`."""

from __future__ import annotations

import bisect
import heapq
import math
from collections.abc import Sequence

Bins = list[list[int]]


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
    """Level bins: each item goes to the lightest. None on overflow, which needs bins that are nearly full anyway."""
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
