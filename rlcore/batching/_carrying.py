"""Decides which prefixes are carried: computed in microbatches of their own, and read by others.

A prefix is carried where its subtree does not fit one microbatch, and carrying it costs less than
repeating it in each. A row that fits no microbatch is carried until its rest does.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ._costs import WORTHWHILE, CostModel
from ._cutting import GroupTree, rows_of
from ._passes import CarriedPiece, PlannedMicrobatch, Prefix, Tails, order_passes
from ._plan import Alignment, Planner
from ._work import Work

_FIRST_PASS = 1 / 3  # a forward, as a share of a forward and a backward


class _Subtree(NamedTuple):
    """The groups from `first` to before `stop` in depth-first order, and their common positions."""

    first: int
    stop: int
    depth: int


class CarryPlanner:
    def __init__(
        self,
        work: Work,
        alignment: Alignment,
        costs: CostModel,
        *,
        max_tokens: int,
        rows_per_group: int,
        training: bool,
        attention_is_optional: bool,
    ) -> None:
        self._work, self._alignment, self._costs = work, alignment, costs
        self._training, self._attention_is_optional = training, attention_is_optional
        self._capacity = self._round_down(max_tokens)
        self._tree = tree = GroupTree(work, rows_per_group)
        self._sizes = np.array(tree.sizes, np.int64)[tree.order]
        self._shared = np.array(tree.shared, np.int64)
        self._tokens_before = np.append(0, np.cumsum(self._sizes - self._shared))

        # Training on rows that fit `max_tokens` must not take more memory than it would without
        # carrying. Scoring takes far less than training, and a longer row has no other way.
        rows_fit = self._sizes.max(initial=0) <= self._capacity
        self._least_room = 0 if training and rows_fit else self._capacity / 2
        # Why a prefix was not carried, if for another reason than that repeating it is cheaper.
        self.lacked_memory = self.lost_to_attention = False

    def plan(self) -> list[PlannedMicrobatch]:
        """For the trees that are carried, one after another. The other rows are in none."""
        everything = _Subtree(0, len(self._sizes), 0)
        subtrees = self._worth_carrying(everything)
        microbatches = []
        left = np.ones(len(self._sizes), bool)
        for subtree in subtrees:
            tails = list(self._tails_below(subtree))
            if self._training:  # so that second passes come next to the tails of their own depth
                tails.reverse()
            passes = order_passes(self._work, tails, self._room, training=self._training)
            if self._beats_repeating(subtree, tails, passes):
                microbatches += passes
                left[subtree.first : subtree.stop] = False
        for index in np.flatnonzero(left & (self._sizes > self._capacity)).tolist():
            chain = self._chain(self._rows([index]), {}, held=0)
            microbatches += order_passes(self._work, [chain], self._room, training=self._training)
        return microbatches

    # Memory

    def _room(self, held: int) -> int:
        """The size of a microbatch beside this many carried positions."""
        return self._round_down(max(self._capacity - self._costs.carried * held, self._least_room))

    def _piece_length(self, held: int) -> int:
        """The longest piece that has room for the gradient that is owed to it too."""
        room = self._capacity - self._costs.carried * held
        return self._round_down(max(room / (1 + self._costs.owed), self._least_room))

    def _piece_lengths(self, start: int, stop: int) -> list[int]:
        lengths = []
        while start < stop:
            lengths.append(min(self._piece_length(start), stop - start))
            start += lengths[-1]
        return lengths

    def _round_down(self, tokens: float) -> int:
        multiple = self._alignment.total
        return max(1, int(tokens // multiple)) * multiple

    # Choosing prefixes

    def _worth_carrying(self, parent: _Subtree) -> list[_Subtree]:
        """The highest subtrees below a carried prefix whose own prefixes are worth carrying too."""
        found = []
        pending = [(parent.first, parent.stop)]
        while pending:
            first, stop = pending.pop()
            if stop - first < 2:
                continue
            shared = self._shared[first + 1 : stop]
            subtree = _Subtree(first, stop, int(shared.min()))
            if self._distinct(subtree) - parent.depth <= self._room(parent.depth):
                continue
            if subtree.depth > parent.depth and self._pays(subtree, parent.depth):
                found.append(subtree)
            else:
                branches = first + 1 + np.flatnonzero(shared == subtree.depth)
                pending += reversed(list(itertools.pairwise([first, *branches.tolist(), stop])))
        return found

    def _pays(self, subtree: _Subtree, start: int) -> bool:
        """An estimate for carrying the subtree's prefix from `start` on, as if its groups were all
        of one size.
        """
        groups, length = subtree.stop - subtree.first, subtree.depth - start
        below = self._distinct(subtree) - subtree.depth
        if length > self._room(start):
            return True

        def microbatches(room: int) -> int:
            return math.ceil(groups / max(1, room * groups // max(1, below)))

        overhead = self._costs.microbatch
        repeating = max(2, microbatches(self._room(start) - length)) * (length + overhead)
        if repeating - length - overhead < WORTHWHILE * (length + below):
            return False
        longest = self._sizes[subtree.first : subtree.stop].max() - subtree.depth
        if not self._least_room and longest > self._room(subtree.depth):
            self.lacked_memory = True
            return False
        one_pass = length + overhead * len(self._piece_lengths(start, subtree.depth))
        passes = 1 + _FIRST_PASS * self._training
        carrying = passes * one_pass + overhead * microbatches(self._room(subtree.depth))
        return repeating - carrying > WORTHWHILE * (length + below)

    def _beats_repeating(
        self, subtree: _Subtree, tails: list[Tails], passes: list[PlannedMicrobatch]
    ) -> bool:
        """Compares the two plans for a whole tree, which the estimates have only guessed at."""
        if self._sizes[subtree.first : subtree.stop].max() > self._capacity:
            return True
        overhead = self._costs.microbatch
        first_passes = full_passes = 0
        cost = 0.0
        for _, _, carry in passes:
            assert carry is not None
            length = 0 if carry.piece is None else carry.piece.length
            if self._training and carry.keeps:
                first_passes += length
                cost += _FIRST_PASS * (length + overhead)
            else:
                full_passes += length
                cost += length + overhead
        in_tails, distinct = sum(each.size for each in tails), self._distinct(subtree)

        def beats(tokens: int, microbatches: int) -> bool:
            saves_time = cost + in_tails <= (1 - WORTHWHILE) * (tokens + overhead * microbatches)
            return saves_time and first_passes + full_passes + in_tails <= tokens

        # A bound on the other plan mostly spares making it.
        rows, below = self._rows(range(subtree.first, subtree.stop)), distinct - subtree.depth
        fewest = math.ceil(below / max(1, self._capacity - subtree.depth))
        if not beats(below + fewest * subtree.depth, fewest):
            plain = self._pack(rows, self._work.part(rows), self._capacity)
            if not beats(sum(size for _, size in plain), len(plain)):
                return False
        repeated = _FIRST_PASS * first_passes + full_passes + in_tails - distinct
        if self._attention_is_optional and not self._costs.sharing_pays(self._work, rows, repeated):
            self.lost_to_attention = True
            return False
        return True

    # Cutting

    def _tails_below(self, top: _Subtree) -> Iterator[Tails]:
        """Depth first, so that few prefixes are held at once."""
        pending: list[tuple[_Subtree, Prefix | None]] = [(top, None)]
        while pending:
            subtree, prefix = pending.pop()
            group = self._rows([subtree.first])
            row = int(group[self._work.lengths[group].argmax()])
            start = 0 if prefix is None else prefix.length
            for length in self._piece_lengths(start, subtree.depth):
                piece = CarriedPiece(row, prefix, length)
                prefix = Prefix(piece, piece.stop)
            assert prefix is not None

            children = self._worth_carrying(subtree)
            pending += [(child, prefix) for child in reversed(children)]
            is_own = np.ones(subtree.stop - subtree.first, bool)
            for child in children:
                is_own[child.first - subtree.first : child.stop - subtree.first] = False
            yield from self._tails_after(prefix, subtree.first + np.flatnonzero(is_own))

    def _tails_after(self, prefix: Prefix, indices: np.ndarray) -> Iterator[Tails]:
        """Of the groups at these indices, whose longest rows have the prefix."""
        room = self._room(prefix.length)
        fits = self._sizes[indices] - prefix.length <= room
        for index in indices[~fits].tolist():
            rows = self._rows([index])
            yield self._chain(rows, self._prefixes(rows, prefix), held=prefix.length)
        if fits.any():
            rows = self._rows(indices[fits].tolist())
            prefixes = self._prefixes(rows, prefix)
            carried = np.array([prefixes[row].length for row in rows.tolist()])
            for members, size in self._pack(rows, self._work.part(rows, carried), room):
                yield Tails(members, {row: prefixes[row] for row in members.tolist()}, size)

    def _chain(self, rows: np.ndarray, prefixes: dict[int, Prefix], *, held: int) -> Tails:
        """Carries more and more of one group's rows, until the rest fits a microbatch."""
        while True:
            carried = {row: prefix.length for row, prefix in prefixes.items()}
            size = self._work.count(rows.tolist(), carried)
            if size <= self._room(held):
                return Tails(rows, prefixes, size)
            rests = self._work.lengths[rows] - [carried.get(row, 0) for row in rows.tolist()]
            row = int(rows[rests.argmax()])
            piece = CarriedPiece(row, prefixes.get(row), self._enough(size, held, int(rests.max())))
            for other, prefix in self._prefixes(rows, Prefix(piece, piece.stop)).items():
                if prefix.length > carried.get(other, 0):
                    prefixes[other] = prefix
            held += piece.length

    def _enough(self, size: int, held: int, available: int) -> int:
        """The shortest piece after which the rest of `size` fits, or else the longest piece."""
        longest = min(self._piece_length(held), available)
        return bisect.bisect_left(
            range(longest), True, lo=1, key=lambda n: size - n <= self._room(held + n)
        )

    def _prefixes(self, rows: np.ndarray, prefix: Prefix) -> dict[int, Prefix]:
        """As much of the prefix as each row has."""
        lengths = np.minimum(self._work.common(rows, prefix.piece.row), prefix.length)
        return {row: Prefix(prefix.piece, n) for row, n in zip(rows.tolist(), lengths.tolist())}

    def _pack(self, rows: np.ndarray, part: Work, room: int) -> list[tuple[np.ndarray, int]]:
        """The fewest microbatches for `part`, the work of `rows`, each with its size."""
        planner = Planner(
            part, self._alignment, max_tokens=room, rows_per_group=self._tree.rows_per_group
        )
        return [(rows[own], part.count(own.tolist())) for own in planner.cut(planner.fewest)]

    def _distinct(self, subtree: _Subtree) -> int:
        new = self._tokens_before[subtree.stop] - self._tokens_before[subtree.first]
        return int(new + self._shared[subtree.first])

    def _rows(self, indices: list[int] | range) -> np.ndarray:
        """Of the groups at these indices of the depth-first order."""
        return rows_of([self._tree.order[index] for index in indices], self._tree.rows_per_group)
