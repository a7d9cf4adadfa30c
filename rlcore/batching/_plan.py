"""Decides which rows share a microbatch.

Host arithmetic only, and the same on every rank of a replica.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ._cutting import GroupTree, Pieces, best_fit, round_up, rows_of, split_until, spread
from ._work import Work

_WORTH_LEVELLING = 0.1  # of the largest microbatch


@dataclass(frozen=True)
class Alignment:
    sequence: int = 1  # in Megatron's packs, every sequence is a multiple of this
    # A pack, or the width of a padded microbatch, is a multiple of this, which `sequence` divides.
    total: int = 1
    # A padded microbatch is widened further to a multiple of this, outside the token budget.
    width: int = 1

    @staticmethod
    def of(cp: int, local_multiple: int, width_multiple: int = 1) -> Alignment:
        """`local_multiple` must divide the tokens that each context-parallel rank holds."""
        sequence = 2 * cp if cp > 1 else 1
        total = math.lcm(sequence, cp * local_multiple)
        return Alignment(sequence, total, math.lcm(total, width_multiple))


class Planner:
    """Knows the fewest microbatches that the rows need, and cuts them into any count
    from that up.
    """

    def __init__(
        self,
        work: Work,
        alignment: Alignment,
        *,
        micro_batch_size: int | None = None,
        max_tokens: int | None = None,
        rows_per_group: int = 1,
        cuts: Sequence[int] | None = None,
        why_not_carried: str | None = None,
    ) -> None:
        rows = len(work.lengths)
        self._why_not_carried = why_not_carried
        check_groups(rows, micro_batch_size, max_tokens, rows_per_group, cuts)
        self._work, self._alignment, self._max_tokens = work, alignment, max_tokens
        self._given: list[np.ndarray] | None = None
        if cuts is not None or max_tokens is None:
            step = micro_batch_size or rows_per_group
            bounds = range(step, rows, step) if cuts is None else np.cumsum(cuts)
            self._given = [members for members in np.split(np.arange(rows), bounds) if len(members)]
            self.fewest = len(self._given)
        if max_tokens is None:
            return

        self._capacity = max_tokens // alignment.total * alignment.total
        if self._given is not None:
            for members in self._given:
                self._check_fits(members, self._pack_length(members))
            return
        self._tree = GroupTree(work, rows_per_group, alignment.sequence)
        for group, size in enumerate(self._tree.sizes):
            if size > self._capacity:
                self._check_fits(rows_of([group], rows_per_group), size)
        self._pieces = self._tree.cut(self._capacity)
        self._fewest_bins = best_fit(self._pieces.sizes, self._capacity - self._pieces.common)
        self.fewest = max(len(self._fewest_bins), min(1, rows))

    def cut(self, count: int, *, lockstep: bool = False) -> list[np.ndarray]:
        """The rows of `count` microbatches. An empty one is a filler.

        In `lockstep`, ranks wait for each other's microbatches, so a few repeated tokens are worth
        level ones.
        """
        if self._given is not None:
            return self._given + [np.zeros(0, np.int64)] * (count - len(self._given))
        pieces = self._enough_pieces(count)
        room = self._capacity - pieces.common
        bins = spread(pieces.sizes, count, room)
        if bins is None:
            pieces, bins = self._pieces, split_until(self._fewest_bins, count)
        groups = pieces.groups_in(bins)
        if lockstep and any(self._tree.shared):
            loads = [
                pieces.common + sum(pieces.sizes[piece] for piece in members)
                for members in bins
                if members
            ]
            busiest, stretches = self._tree.level_stretches(count)
            saved, most_repeated = max(loads) - busiest, count * busiest - sum(loads)
            if saved > max(most_repeated, _WORTH_LEVELLING * max(loads)):
                groups = stretches
        return self._tree.rows_in(groups)

    def _enough_pieces(self, count: int) -> Pieces:
        """Rather than leave microbatches empty, this cuts trees that would fit."""
        pieces, longest = self._pieces, max(self._tree.sizes, default=0)
        while (
            0 < len(pieces.sizes) < count
            and (largest := pieces.common + max(pieces.sizes)) > longest
        ):
            pieces = self._tree.cut(max(longest, largest * 3 // 4))
        return pieces

    def _pack_length(self, members: np.ndarray) -> int:
        if self._work.forest is None:
            return int(round_up(self._work.lengths[members], self._alignment.sequence).sum())
        return self._work.count(members.tolist())

    def _check_fits(self, members: np.ndarray, size: int) -> None:
        if size > self._capacity:
            first, last = members[0], members[-1]
            which = (
                f"row {first} needs" if first == last else f"rows {first} to {last} together need"
            )
            padded = size + -size % self._alignment.total
            problem = (
                f"{which} {padded} tokens (computed, and padded), "
                f"over max_tokens={self._max_tokens}"
            )
            if self._why_not_carried:
                problem += f", and cannot run as a chain of pieces: {self._why_not_carried}"
            raise ValueError(problem)


def check_groups(
    rows: int,
    micro_batch_size: int | None,
    max_tokens: int | None,
    rows_per_group: int,
    cuts: Sequence[int] | None,
) -> None:
    if micro_batch_size is not None and (max_tokens is not None or cuts is not None):
        raise ValueError(
            "micro_batch_size goes with neither max_tokens nor a list of ready-cut microbatches"
        )
    counts = [("the batch", rows), ("micro_batch_size", micro_batch_size or 0)]
    for name, count in counts + [
        (f"microbatch {index}", count) for index, count in enumerate(cuts or ())
    ]:
        if count % rows_per_group:
            raise ValueError(
                f"{name} has {count} rows, but the loss takes rows in groups of {rows_per_group}"
            )


def similar_lengths(lengths: np.ndarray, rows_per_group: int) -> list[np.ndarray]:
    """Splits rows into sets that padding to their longest at most doubles.

    Groups stay whole and rows in order.
    """
    longest = np.maximum(lengths, 1).reshape(-1, rows_per_group).max(1, initial=1)
    sets: list[list[int]] = []
    tokens = 0
    for member in np.argsort(-longest, kind="stable").tolist():
        tokens += longest[member]
        if not sets or longest[sets[-1][0]] * (len(sets[-1]) + 1) > 2 * tokens:
            sets.append([])
            tokens = longest[member]
        sets[-1].append(member)
    return [rows_of(members, rows_per_group) for members in sets]
