"""Which positions of a batch have to be computed, and which of them rows have in common.

Position j of a row reads tokens 0 to j and predicts token j + 1. Two rows share it only if they agree on all of these,
the target included. A branch then costs one repeated token, and every position has exactly one target.
Where whole sequences are scored, there are no targets, and a branch costs nothing.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ._fingerprint import route_checksums, row_checksums
from ._rows import Rows


class Tree(NamedTuple):
    """A prefix tree, as its rows in depth-first order. Rows with nothing to compute are left out."""

    rows: list[int]
    shared: list[int]  # the positions that each has in common with the one before, and so with any earlier one


@dataclass(frozen=True)
class Work:
    lengths: np.ndarray  # how many of each row's positions are computed, from its first on
    # For sharing, each row's tokens as bytes. Sorting those brings rows with a common prefix together.
    keys: list[bytes] | None = None
    key_type: type[np.integer] = np.int32

    @staticmethod
    def whole(rows: Rows) -> Work:
        """Every token. An empty row takes one position, so that each row is a sequence of its microbatch."""
        return Work(np.maximum(rows.lengths, 1))

    @staticmethod
    def trimmed(rows: Rows) -> Work:
        """Only as far as the position that scores a row's last scored token."""
        return Work(np.maximum(rows.scored_lengths() - rows.shift, 0))

    @staticmethod
    def shared(rows: Rows, model_fields: Collection[str] = (), target_fields: Collection[str] = ()) -> Work:
        """Trimmed, and with common prefixes once. Positions that differ in a field or a route are not the same."""
        lengths = Work.trimmed(rows).lengths
        if not len(rows):
            return Work(lengths, [])

        def keyed_by(tokens: np.ndarray, key_type: type[np.integer]) -> Work:
            keys = [row[: length + 1].astype(key_type).tobytes() for row, length in zip(tokens, lengths.tolist())]
            return Work(lengths, keys, key_type)

        tokens = rows.fields["input_ids"].cpu().numpy()
        if model_fields:
            tokens = tokens + _token_checksums(rows, model_fields)
        if rows.per_sequence:  # entry j + 1 of a key completes position j
            tokens = np.pad(tokens, ((0, 0), (1, 0)))
        if rows.routes is not None:
            # A route is keyed with the entry that completes its position, so a last target needs none.
            tokens = tokens + np.pad(route_checksums(rows.routes), ((0, 0), (1, 0)))[:, : tokens.shape[1]]
        work = keyed_by(tokens, np.int64 if model_fields or rows.routes is not None else np.int32)
        if not target_fields or rows.per_sequence:
            return work
        # A target field enters a key only where it conflicts, so a turn that one row masks can still be shared.
        targets = _token_checksums(rows, target_fields)
        conflicts = _find_conflicts(work, targets, rows.host_mask)
        return keyed_by(tokens + targets * conflicts, np.int64) if conflicts.any() else work

    def tree(self, members: Iterable[int]) -> Tree:
        """Without keys, the rows stay in their order and share nothing."""
        rows = [row for row in members if self.lengths[row]]
        if self.keys is None or not rows:
            return Tree(rows, [0] * len(rows))
        rows.sort(key=self.keys.__getitem__)
        tokens = (np.frombuffer(self.keys[row], self.key_type) for row in rows)
        return Tree(rows, [0, *(max(0, _common_length(*pair) - 1) for pair in itertools.pairwise(tokens))])

    def count(self, members: Iterable[int]) -> int:
        """The positions that these rows take together."""
        tree = self.tree(members)
        return int(self.lengths[tree.rows].sum()) - sum(tree.shared)


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    place = int(differs.argmax())
    return place if differs[place] else length


def _token_checksums(rows: Rows, names: Collection[str]) -> np.ndarray:
    """int64 [B, S], over per-token fields."""
    by_field = np.stack([row_checksums(rows.fields[name].flatten(0, 1)) for name in names], axis=1)
    return row_checksums(torch.from_numpy(by_field)).reshape(rows.mask.shape)


def _find_conflicts(work: Work, targets: np.ndarray, scored: np.ndarray) -> np.ndarray:
    """bool [B, S]: where a row scores a shared position with other `targets` than the first row that scores it."""
    conflicts = np.zeros_like(scored)
    # What those first rows want along the path to the current one.
    wanted, is_wanted = np.zeros_like(targets[0]), np.zeros_like(scored[0])
    for row, shared in zip(*work.tree(range(len(targets)))):
        is_wanted[shared + 1 :] = False
        conflicts[row] = is_wanted & scored[row] & (wanted != targets[row])
        np.copyto(wanted, targets[row], where=~is_wanted)
        is_wanted |= scored[row]
    return conflicts
