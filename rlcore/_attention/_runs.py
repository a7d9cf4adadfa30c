"""Which queries see which keys.

It is worked out on the host once per pass, so no layer waits for the device.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_MASK_ALIGNMENT = 16  # of its rows, or CUDA's SDPA would copy it in every layer
# Neighbouring runs are merged up to this many queries, if none of them lacks more than a share and
# a number of their keys together.
_MERGED_QUERIES = 64
_UNSEEN_SHARE = 0.2
_UNSEEN_KEYS = 128


class Segment(NamedTuple):
    """Tokens that follow each other both in their sequence and in the pack.

    Segments fill a pack in order.
    """

    length: int
    # The places in the pack of the sequence's tokens, from its first to the segment's last.
    context: np.ndarray


class Run(NamedTuple):
    """Queries that attend causally, from the lower right: they are the last of their keys."""

    queries: int
    keys: np.ndarray  # places in the pack, in the order of their positions
    # If it stands for several runs, bool [queries, n]: which of the last n keys a query must not
    # see. It sees all that come before.
    hidden: Tensor | None = None


class RunGroup(NamedTuple):
    """Runs whose keys are gathered at once, in the form that a varlen kernel takes."""

    query_lengths: list[int]
    key_lengths: list[int]
    cu_seqlens_q: Tensor  # int32, cumulative
    cu_seqlens_k: Tensor
    key_index: Tensor | None  # None if the pack's keys already lie run by run
    hidden: Sequence[Tensor | None] = ()  # of each run


class Footprint(NamedTuple):
    """The memory that a group takes for each of its keys, queries and runs."""

    key: int
    query: int
    run: int

    def of(self, keys: int, queries: int, runs: int) -> int:
        return self.key * keys + self.query * queries + self.run * runs


def separate_segments(lengths: Sequence[int]) -> list[Segment]:
    """For sequences that share nothing."""
    ends = itertools.accumulate(lengths)
    return [
        Segment(length, np.arange(end - length, end))
        for length, end in zip(lengths, ends)
        if length
    ]


def _blocks(runs: list[Run]) -> Iterator[list[Run]]:
    """The runs in order, with those that are to be merged in one list."""
    block: list[Run] = []
    queries = keys = shortest = 0
    for run in runs:
        queries += run.queries
        fits = bool(block) and queries <= _MERGED_QUERIES
        if fits:
            # In depth-first order, a run has no more in common with any earlier one.
            keys += len(run.keys) - common_length(run.keys, block[-1].keys)
            shortest = min(shortest, len(run.keys))
            fits = keys - shortest <= min(_UNSEEN_SHARE * keys, _UNSEEN_KEYS)
        if not fits:
            if block:
                yield block
            block, queries, keys, shortest = [], run.queries, len(run.keys), len(run.keys)
        block.append(run)
    if block:
        yield block


def _merge(runs: list[Run], device: torch.device) -> Run:
    if len(runs) == 1:
        return runs[0]
    seen_by_all = min(
        min(common_length(run.keys, runs[0].keys), len(run.keys) - run.queries) for run in runs
    )
    others = np.unique(np.concatenate([run.keys[seen_by_all:] for run in runs]))
    hidden = np.ones((sum(run.queries for run in runs), len(others)), bool)
    first = 0
    for queries, keys, _ in runs:
        columns = np.searchsorted(others, keys[seen_by_all:])
        causal = np.tri(queries, len(columns), len(columns) - queries, bool)
        hidden[first : first + queries, columns] = ~causal
        first += queries
    keys = np.concatenate([runs[0].keys[:seen_by_all], others])
    return Run(len(hidden), keys, torch.as_tensor(hidden, device=device))


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """Of the entries with which both start. Neither is empty."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    place = int(differs.argmax())
    return place if differs[place] else length


def merged_mask(hidden: Tensor, keys: int, dtype: torch.dtype) -> Tensor:
    """What to add to the scores of a merged run, with rows that are padded for CUDA."""
    mask = hidden.new_zeros(len(hidden), keys + -keys % _MASK_ALIGNMENT, dtype=dtype)
    mask[:, keys - hidden.shape[1] : keys].masked_fill_(hidden, -math.inf)
    return mask[:, :keys]


class RunList:
    """The runs of one rank, in the order of its queries, over a pack of `pack_length` keys."""

    def __init__(
        self,
        runs: list[Run],
        pack_length: int,
        device: torch.device,
        window: int | None = None,
        sink: bool = False,
    ) -> None:
        self._runs, self.pack_length, self._device = runs, pack_length, device
        self._window, self._sink = window, sink
        self.longest = max((len(run.keys) for run in runs), default=0)
        # For the layers of a pass to share.
        self._groups: dict[tuple[int, Footprint], list[RunGroup]] = {}
        self._narrowed: dict[tuple[int | None, int | None, bool], RunList] = {}
        self._masks: dict[tuple[int, int, torch.dtype], Tensor] = {}

    def narrowed(self, window: int | None, *, most_queries: int | None, sink: bool) -> RunList:
        """Without the keys that lie before a run's window.

        With `sink`, all runs start with one key after the pack.
        """
        if window is None and not sink:
            return self
        if (window, most_queries, sink) not in self._narrowed:
            runs = []
            for queries, keys, _ in self._runs:
                step = most_queries or queries
                for start in range(len(keys) - queries, len(keys), step):
                    stop = min(start + step, len(keys))
                    seen = keys[max(0, start + 1 - window) if window else 0 : stop]
                    runs.append(
                        Run(stop - start, np.insert(seen, 0, self.pack_length) if sink else seen)
                    )
            narrow = RunList(runs, self.pack_length + sink, self._device, window, sink)
            self._narrowed[window, most_queries, sink] = narrow
        return self._narrowed[window, most_queries, sink]

    def merged(self) -> RunList:
        """Short neighbours with mostly the same keys become one run with a mask.

        Many short branches of a long prefix would otherwise each take a call, and a copy of it.
        """
        return self._merged or self

    @functools.cached_property
    def _merged(self) -> RunList | None:
        if self._window is not None:
            return None
        runs = [_merge(block, self._device) for block in _blocks(self._runs)]
        if len(runs) == len(self._runs):
            return None
        return RunList(runs, self.pack_length, self._device, sink=self._sink)

    def window_mask(self, queries: int, keys: int, dtype: torch.dtype) -> Tensor | None:
        """What to add to the scores of a run of this size. None if it is simply causal."""
        if self._window is None or keys - self._sink <= self._window:
            return None
        if (queries, keys, dtype) not in self._masks:
            width = keys + -keys % _MASK_ALIGNMENT
            seen = torch.ones(queries, width, dtype=torch.bool, device=self._device)
            seen = seen.tril(keys - queries).triu(keys - queries + 1 - self._window)
            seen[:, : self._sink] = True
            mask = torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, -math.inf)
            self._masks[queries, keys, dtype] = mask[:, :keys]
        return self._masks[queries, keys, dtype]

    def groups(self, limit: int, footprint: Footprint) -> list[RunGroup]:
        """Each run has its own copy of a shared key, so all at once could take the square of the
        pack's length. Only a group of one run can exceed the limit.
        """
        if (limit, footprint) not in self._groups:
            groups: list[list[Run]] = []
            taken = 0
            for run in self._runs:
                size = footprint.of(len(run.keys), run.queries, 1)
                taken += size
                if not groups or taken > limit:
                    groups.append([])
                    taken = size
                groups[-1].append(run)
            self._groups[limit, footprint] = [self._group(runs) for runs in groups]
        return self._groups[limit, footprint]

    def _group(self, runs: list[Run]) -> RunGroup:
        device = self._device
        query_lengths, key_lengths = [run.queries for run in runs], [len(run.keys) for run in runs]
        cu_seqlens = np.cumsum([[0, *query_lengths], [0, *key_lengths]], axis=1)
        cu_seqlens_q, cu_seqlens_k = torch.as_tensor(cu_seqlens, dtype=torch.int32, device=device)
        in_place = sum(query_lengths) == sum(key_lengths) == self.pack_length
        if len(runs) == 1 and not self._sink:  # as in a chain of carried pieces
            in_place = np.array_equal(runs[0].keys, np.arange(self.pack_length))
        index = None
        if not in_place:
            index = torch.as_tensor(
                np.concatenate([run.keys for run in runs], dtype=np.int32), device=device
            )
        hidden = [run.hidden for run in runs]
        return RunGroup(query_lengths, key_lengths, cu_seqlens_q, cu_seqlens_k, index, hidden)


class Runs(RunList):
    """The runs of one context-parallel rank.

    `cp_places[r]` lists, in rising order, the places that rank r holds. The keys of `carried`
    places come before those of the pack, and the segments' contexts count them.
    """

    def __init__(
        self,
        segments: Sequence[Segment],
        cp_places: np.ndarray,
        cp_rank: int,
        device: torch.device,
        carried: int = 0,
    ) -> None:
        self.segments, self.carried = segments, carried
        self.cp_places = torch.as_tensor(cp_places, device=device)

        # A run ends where its segment does, or this rank's part of it.
        own = cp_places[cp_rank]
        segment_ends = np.cumsum([segment.length for segment in segments])
        segment_of = np.searchsorted(segment_ends, own, side="right")
        is_last = (np.diff(own, append=-1) != 1) | (np.diff(segment_of, append=-1) != 0)
        runs = []
        previous = -1
        for last in np.flatnonzero(is_last).tolist():
            context = segments[segment_of[last]].context
            later = segment_ends[segment_of[last]] - own[last] - 1
            runs.append(Run(queries=last - previous, keys=context[: len(context) - later]))
            previous = last
        super().__init__(runs, carried + cp_places.size, device)
