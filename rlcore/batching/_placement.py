"""Lays the rows of a microbatch out in one line of places, before context parallelism splits it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .._attention import Segment, separate_segments
from .._recurrence import Exits
from ._cutting import round_up
from ._passes import CarriedPiece, Carry, Prefix
from ._plan import Alignment
from ._work import Work

# In a shorter chunk, a context-parallel rank would read all the keys for a few queries.
_SHORTEST_CHUNK = 128
_PLACE = np.int32  # the paths of a tree take a place for each token of each row
_NO_PLACES = np.zeros(0, _PLACE)


class Placement(NamedTuple):
    # For each place:
    row: np.ndarray  # a row that has it
    column: np.ndarray  # its position in that row
    padding: np.ndarray

    # For each member, the places of its positions. These, and the segments' contexts, count the
    # carried places, which come before the microbatch's own.
    paths: list[np.ndarray]
    segments: list[Segment]
    # The lengths of the parts that context parallelism splits, each on its own.
    stretches: np.ndarray
    carried: int = 0  # the number of carried places
    exits: Exits = Exits()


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
    row = np.repeat(members[computed], spans) if len(computed) else np.zeros_like(column)
    padding = column >= (work.lengths[row] if len(computed) else 0)
    # Padding counts as part of its sequence: under a causal mask it cannot reach the tokens before
    # it.
    return Placement(row, column, padding, paths, separate_segments(spans.tolist()), spans)


class _Addition(NamedTuple):
    """The positions of a row that are neither carried nor in an earlier row of the microbatch."""

    row: int
    start: int
    length: int


def place_tree(
    work: Work, members: np.ndarray, alignment: Alignment, carry: Carry | None = None
) -> Placement:
    """A carried piece first, if there is one, and then the rows depth first.

    Only the end of the pack is padded.
    """
    tree = work.tree(members.tolist())
    if carry is None and not tree.rows:
        return place_rows(work, members, alignment, packed=True)
    carry = carry or Carry()
    pieces = [*carry.reads, *filter(None, [carry.piece])]
    first_place = dict(zip(pieces, np.cumsum([0, *(piece.length for piece in pieces)]).tolist()))
    carried = end = sum(piece.length for piece in carry.reads)

    @functools.cache
    def places_of(prefix: Prefix | None) -> np.ndarray:
        parts = [] if prefix is None else prefix.parts()
        places = (first_place[piece] + np.arange(length) for piece, length in parts)
        return np.concatenate([_NO_PLACES, *places], dtype=_PLACE)

    def exits_of(some: Iterable[CarriedPiece]) -> tuple[int, ...]:
        return tuple(first_place[piece] + n - 1 for piece in some for n in carry.exits[piece])

    exits = Exits(exits_of(carry.reads), exits_of(filter(None, [carry.piece])))
    additions: list[_Addition] = []
    segments: list[Segment] = []

    def add(row: int, before: np.ndarray, length: int) -> np.ndarray:
        """Returns the path that has these places after those `before`."""
        nonlocal end
        path = np.concatenate([before, np.arange(end, end + length)], dtype=_PLACE)
        # The row goes on where the last segment ends, as a next turn does.
        if segments and len(before) and before[-1] == end - 1:
            segments[-1] = Segment(segments[-1].length + length, path)
        elif length:
            segments.append(Segment(length, path))
        additions.append(_Addition(row, len(before), length))
        end += length
        return path

    if carry.piece is not None:
        add(carry.piece.row, places_of(carry.piece.before), carry.piece.length)
    paths = [_NO_PLACES] * len(members)
    path = _NO_PLACES
    for row, shared, index in zip(*tree, np.searchsorted(members, tree.rows).tolist()):
        before = max(path[:shared], places_of(carry.prefixes.get(row)), key=len)
        path = paths[index] = add(row, before, int(work.lengths[row]) - len(before))

    rows, starts, lengths = np.array(additions, np.int64).T
    tokens = end - carried
    places = np.arange(max(1, math.ceil(tokens / alignment.total)) * alignment.total)
    if len(places) > tokens:
        segments.append(Segment(len(places) - tokens, carried + places[tokens:]))
    row_of_place, column = np.zeros((2, len(places)), np.int64)
    row_of_place[:tokens] = np.repeat(rows, lengths)
    column[:tokens] = places[:tokens] - np.repeat(np.cumsum(lengths) - lengths - starts, lengths)
    stretches = _stretches(segments, alignment)
    padding = places >= tokens
    return Placement(row_of_place, column, padding, paths, segments, stretches, carried, exits)


def _stretches(segments: list[Segment], alignment: Alignment) -> np.ndarray:
    """A long segment is split on its own, which levels its attention too.

    Short neighbours are split as one.
    """
    lengths = np.array([segment.length for segment in segments])
    is_long = lengths >= _SHORTEST_CHUNK * alignment.sequence
    begins = is_long | np.append(True, is_long[:-1])
    return np.add.reduceat(lengths, np.flatnonzero(begins))
