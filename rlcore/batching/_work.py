"""Which positions of a batch have to be computed, and which of them rows have in common.

Position j of a row reads tokens 0 to j and predicts token j + 1. Two rows share it only if they
agree on all of these, the target included. A branch then costs one repeated token, and every
position has exactly one target. Where whole sequences are scored, there are no targets, and a
branch costs nothing.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from .._attention import common_length
from .._hashing import checksums_at, row_checksums
from ._route_field import route_checksums
from ._rows import Rows


class Tree(NamedTuple):
    """A prefix tree, as its rows in depth-first order.

    Rows with nothing to compute are left out.
    """

    rows: list[int]
    # The positions that each has in common with the one before, and so with any earlier one.
    shared: list[int]


class _Forest:
    """The prefix trees of a whole batch.

    They are built once, and any subset of rows reads its own from them.
    """

    def __init__(self, tree: Tree, row_count: int) -> None:
        self._shared_with_next = np.array(tree.shared[1:], np.int64)
        self._order = np.array(tree.rows, np.int64)
        self._index_of_row = np.zeros(row_count, np.int64)
        self._index_of_row[self._order] = np.arange(len(self._order))

    @staticmethod
    def of_keys(keys: np.ndarray, lengths: np.ndarray) -> _Forest:
        """Entry j + 1 of a row of `keys` completes its position j."""
        # Sorting the rows as bytes brings those with a common prefix together.
        texts = [row[: length + 1].tobytes() for row, length in zip(keys, lengths.tolist())]
        order = sorted(np.flatnonzero(lengths).tolist(), key=texts.__getitem__)
        pairs = itertools.pairwise(keys[row, : lengths[row] + 1] for row in order)
        shared = [max(0, common_length(*pair) - 1) for pair in pairs]
        return _Forest(Tree(order, [0, *shared]), len(lengths))

    def tree(self, rows: list[int]) -> Tree:
        """Two rows have in common the least that any neighbours between them have."""
        indices = np.sort(self._index_of_row[rows])
        shared = np.minimum.reduceat(self._shared_with_next[: indices[-1]], indices[:-1])
        return Tree(self._order[indices].tolist(), [0, *shared.tolist()])


@dataclass(frozen=True)
class Work:
    lengths: np.ndarray  # how many of each row's positions are computed, from its first on
    forest: _Forest | None = None  # if rows share their common prefixes

    @staticmethod
    def whole(rows: Rows) -> Work:
        """Every token.

        An empty row takes one position, so that each row is a sequence of its microbatch.
        """
        return Work(np.maximum(rows.lengths, 1))

    @staticmethod
    def trimmed(rows: Rows) -> Work:
        """Only as far as the position that scores a row's last scored token."""
        return Work(np.maximum(rows.scored_lengths() - rows.shift, 0))

    @staticmethod
    def shared(
        rows: Rows, model_fields: Collection[str] = (), target_fields: Collection[str] = ()
    ) -> Work:
        """Trimmed, and with common prefixes once.

        Positions that differ in a field or a route are not the same.
        """
        lengths = Work.trimmed(rows).lengths
        if not len(rows):
            return Work(lengths, _Forest.of_keys(np.zeros((0, 1), np.int64), lengths))

        tokens = rows.fields["input_ids"].cpu().numpy()
        if model_fields:
            tokens = tokens + _token_checksums(rows, model_fields, np.ones(tokens.shape, bool))
        if rows.per_sequence:  # entry j + 1 of a key completes position j
            tokens = np.pad(tokens, ((0, 0), (1, 0)))
        if rows.routes is not None:
            # A route is keyed with the entry that completes its position, so a last target needs
            # none.
            tokens = (
                tokens
                + np.pad(route_checksums(rows.routes), ((0, 0), (1, 0)))[:, : tokens.shape[1]]
            )
        work = Work(lengths, _Forest.of_keys(tokens, lengths))
        if not target_fields or rows.per_sequence:
            return work
        # A target field enters a key only where it conflicts, so a turn that one row masks can
        # still be shared.
        targets = _token_checksums(rows, target_fields, _contested(work, rows.host_mask))
        conflicts = _find_conflicts(work, targets, rows.host_mask)
        return (
            Work(lengths, _Forest.of_keys(tokens + targets * conflicts, lengths))
            if conflicts.any()
            else work
        )

    def tree(self, members: Iterable[int]) -> Tree:
        """Without a forest, the rows stay in their order and share nothing."""
        rows = [row for row in members if self.lengths[row]]
        if self.forest is None or len(rows) < 2:
            return Tree(rows, [0] * len(rows))
        return self.forest.tree(rows)

    def count(self, members: Iterable[int], carried: Mapping[int, int] | None = None) -> int:
        """The positions that these rows take together, less the first `carried[row]` of each."""
        rows, shared = self.tree(members)
        if carried:
            shared = [max(length, carried.get(row, 0)) for row, length in zip(rows, shared)]
        return int(self.lengths[rows].sum()) - sum(shared)

    def common(self, rows: np.ndarray, other: int) -> np.ndarray:
        """How many positions each of `rows` has in common with the row `other`."""
        tree = self.tree({*rows.tolist(), other})
        middle, shared = tree.rows.index(other), np.array(tree.shared, np.int64)
        earlier = np.minimum.accumulate(shared[middle:0:-1])[::-1]
        later = np.minimum.accumulate(shared[middle + 1 :])
        by_row = dict(zip(tree.rows, [*earlier.tolist(), self.lengths[other], *later.tolist()]))
        return np.array([by_row.get(row, 0) for row in rows.tolist()], np.int64)

    def part(self, rows: np.ndarray, carried: np.ndarray | int = 0) -> Work:
        """Of some rows, in rising order and numbered from 0, without their first `carried`
        positions. Rows that share a later position must have the same ones carried.
        """
        lengths = self.lengths[rows] - carried
        if self.forest is None:
            return Work(lengths)
        tree = self.tree(rows[lengths > 0].tolist())
        order = np.searchsorted(rows, tree.rows)
        shared = np.maximum(tree.shared - (self.lengths[rows] - lengths)[order], 0)
        return Work(lengths, _Forest(Tree(order.tolist(), shared.tolist()), len(rows)))


def _token_checksums(rows: Rows, names: Collection[str], where: np.ndarray) -> np.ndarray:
    """int64 [B, S], over per-token fields. They are read only at `where`."""
    by_field = np.stack([checksums_at(rows.fields[name], where).ravel() for name in names], axis=1)
    return row_checksums(torch.from_numpy(by_field)).reshape(where.shape)


def _contested(work: Work, scored: np.ndarray) -> np.ndarray:
    """bool [B, S]: the scored tokens whose position another row has too."""
    order, shared = work.tree(range(len(scored)))
    reach = np.zeros(len(scored), np.int64)
    reach[order] = np.maximum(shared, [*shared[1:], 0][: len(order)])
    return scored & (np.arange(scored.shape[1]) <= reach[:, None])


def _find_conflicts(work: Work, targets: np.ndarray, scored: np.ndarray) -> np.ndarray:
    """bool [B, S]: where a row scores a shared position with other `targets` than the first row
    that scores it.
    """
    conflicts = np.zeros_like(scored)
    # What those first rows want along the path to the current one.
    wanted, is_wanted = np.zeros_like(targets[0]), np.zeros_like(scored[0])
    for row, shared in zip(*work.tree(range(len(targets)))):
        is_wanted[shared + 1 :] = False
        conflicts[row] = is_wanted & scored[row] & (wanted != targets[row])
        np.copyto(wanted, targets[row], where=~is_wanted)
        is_wanted |= scored[row]
    return conflicts
