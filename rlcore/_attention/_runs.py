"""Which queries see which keys.

It is worked out on the host once per pass, so no layer waits for the device.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_MASK_ALIGNMENT = 16  # of its rows, or CUDA's SDPA would copy it in every layer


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


class RunGroup(NamedTuple):
    """Runs whose keys are gathered at once, in the form that a varlen kernel takes."""

    query_lengths: list[int]
    key_lengths: list[int]
    cu_seqlens_q: Tensor  # int32, cumulative
    cu_seqlens_k: Tensor
    key_index: Tensor | None  # None if the pack's keys already lie run by run


def separate_segments(lengths: Sequence[int]) -> list[Segment]:
    """For sequences that share nothing."""
    ends = itertools.accumulate(lengths)
    return [
        Segment(length, np.arange(end - length, end))
        for length, end in zip(lengths, ends)
        if length
    ]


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
        self._groups: dict[int, list[RunGroup]] = {}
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
            for queries, keys in self._runs:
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

    def groups(self, max_keys: int) -> list[RunGroup]:
        """Each run has its own copy of a shared key, so all at once could take the square of the
        pack's length.
        """
        if max_keys not in self._groups:
            groups: list[list[Run]] = []
            keys = 0
            for run in self._runs:
                keys += len(run.keys)
                if not groups or keys > max_keys:
                    groups.append([])
                    keys = len(run.keys)
                groups[-1].append(run)
            self._groups[max_keys] = [self._group(runs) for runs in groups]
        return self._groups[max_keys]

    def _group(self, runs: list[Run]) -> RunGroup:
        device = self._device
        query_lengths, key_lengths = [run.queries for run in runs], [len(run.keys) for run in runs]
        cu_seqlens = np.cumsum([[0, *query_lengths], [0, *key_lengths]], axis=1)
        cu_seqlens_q, cu_seqlens_k = torch.as_tensor(cu_seqlens, dtype=torch.int32, device=device)
        in_place = sum(query_lengths) == sum(key_lengths) == self.pack_length
        index = None
        if not in_place:
            index = torch.as_tensor(
                np.concatenate([run.keys for run in runs], dtype=np.int32), device=device
            )
        return RunGroup(query_lengths, key_lengths, cu_seqlens_q, cu_seqlens_k, index)


class Runs(RunList):
    """The runs of one context-parallel rank.

    `cp_places[r]` lists, in rising order, the places that rank r holds.
    """

    def __init__(
        self, segments: Sequence[Segment], cp_places: np.ndarray, cp_rank: int, device: torch.device
    ) -> None:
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
        super().__init__(runs, cp_places.size, device)
