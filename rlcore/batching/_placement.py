"""Lays the rows of a microbatch out in one line of places, before context parallelism splits it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._attention import Segment, separate_segments
from ._cutting import round_up
from ._plan import Alignment
from ._work import Work

# In a shorter chunk, a context-parallel rank would read all the keys for a few queries.
_SHORTEST_CHUNK = 128


class Placement(NamedTuple):
    # For each place:
    member: np.ndarray  # a row that has it, as an index into the microbatch's members
    column: np.ndarray  # its position in that row
    padding: np.ndarray

    paths: list[np.ndarray]  # for each member, the places of its computed positions
    segments: list[Segment]
    # The lengths of the parts that context parallelism splits, each on its own.
    stretches: np.ndarray


def place_rows(work: Work, members: np.ndarray, alignment: Alignment, *, packed: bool) -> Placement:
    """One after another, each padded: Megatron's pack, or the rows of a padded microbatch.

    Each is a stretch.
    """
    lengths = work.lengths[members]
    computed = np.flatnonzero(lengths)
    spans = round_up(
        lengths[computed] if len(computed) else np.ones(1, np.int64), alignment.sequence
    )
    if packed:
        if spans.max() == 1:  # as in a filler; cuDNN's backward refuses that
            spans[-1] = 2
        spans[-1] += -spans.sum() % alignment.total
    else:
        spans[:] = round_up(spans.max(), alignment.width)
    starts = np.cumsum(spans) - spans
    column = np.arange(spans.sum()) - np.repeat(starts, spans)
    paths = [np.zeros(0, np.int64)] * len(members)
    for index, start in zip(computed.tolist(), starts.tolist()):
        paths[index] = np.arange(start, start + lengths[index])
    member = np.repeat(computed, spans) if len(computed) else np.zeros_like(column)
    padding = column >= (lengths[member] if len(computed) else 0)
    # Padding counts as part of its sequence: under a causal mask it cannot reach the tokens before
    # it.
    return Placement(member, column, padding, paths, separate_segments(spans.tolist()), spans)


def place_tree(work: Work, members: np.ndarray, alignment: Alignment) -> Placement:
    """Depth first: each row adds the positions that no earlier one has.

    Only the end of the pack is padded.
    """
    tree = work.tree(members.tolist())
    if not tree.rows:
        return place_rows(work, members, alignment, packed=True)
    indices = np.searchsorted(members, tree.rows)
    own_lengths = work.lengths[tree.rows] - tree.shared
    starts = np.cumsum(own_lengths) - own_lengths

    paths = [np.zeros(0, np.int64)] * len(members)
    segments: list[Segment] = []
    path = paths[0]
    for index, shared, start, own in zip(
        indices.tolist(), tree.shared, starts.tolist(), own_lengths.tolist()
    ):
        path = paths[index] = np.concatenate([path[:shared], np.arange(start, start + own)])
        # The row goes on where the last segment ends, as a next turn does.
        if shared and path[shared - 1] == start - 1:
            segments[-1] = Segment(segments[-1].length + own, path)
        else:
            segments.append(Segment(own, path))

    tokens = int(own_lengths.sum())
    places = np.arange(tokens + -tokens % alignment.total)
    if len(places) > tokens:
        segments.append(Segment(len(places) - tokens, places[tokens:]))
    member, column = np.zeros((2, len(places)), np.int64)
    member[:tokens] = np.repeat(indices, own_lengths)
    column[:tokens] = places[:tokens] - np.repeat(starts - tree.shared, own_lengths)
    return Placement(
        member, column, places >= tokens, paths, segments, _stretches(segments, alignment)
    )


def _stretches(segments: list[Segment], alignment: Alignment) -> np.ndarray:
    """A long segment is split on its own, which levels its attention too.

    Short neighbours are split as one.
    """
    lengths = np.array([segment.length for segment in segments])
    is_long = lengths >= _SHORTEST_CHUNK * alignment.sequence
    begins = is_long | np.append(True, is_long[:-1])
    return np.add.reduceat(lengths, np.flatnonzero(begins))
