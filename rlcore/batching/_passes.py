"""The passes of carried prefixes, in the order in which the schedule takes them.

A carried piece has a first pass before the microbatches that read it, which keeps its keys, values
and outputs. In training it has a second pass after them, which takes the gradient that they left.
Each pipeline stage runs its backwards in the order of its forwards, so order alone makes this work.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ._work import Work

NO_ROWS = np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False, repr=False)
class CarriedPiece:
    """Positions that are computed in one microbatch, and read in others."""

    row: int  # one that has them
    before: Prefix | None  # the positions that they follow
    length: int

    @property
    def start(self) -> int:
        return 0 if self.before is None else self.before.length

    @property
    def stop(self) -> int:
        return self.start + self.length


class Prefix(NamedTuple):
    """The first `length` positions of the chain of pieces that ends in `piece`."""

    piece: CarriedPiece
    length: int

    def parts(self) -> list[tuple[CarriedPiece, int]]:
        """Its pieces in order, each with the number of its positions that belong to the prefix."""
        found, prefix, length = [], self, self.length
        while True:
            piece = prefix.piece
            if length > piece.start:
                found.append((piece, length - piece.start))
            if piece.before is None:
                return found[::-1]
            prefix, length = piece.before, min(length, piece.start)


class Tails(NamedTuple):
    """Rows that end in one microbatch. It computes what follows their carried prefixes."""

    members: np.ndarray
    prefixes: Mapping[int, Prefix]  # by row; a row may have none
    size: int  # the computed positions


@dataclass(frozen=True)
class Carry:
    """What a microbatch has to do with carried pieces."""

    prefixes: Mapping[int, Prefix] = field(default_factory=dict)  # of its members
    reads: Sequence[CarriedPiece] = ()  # these lie before its own places, in this order
    last_reads: Sequence[CarriedPiece] = ()  # no later microbatch reads these
    piece: CarriedPiece | None = None  # it computes this one, in its first places
    # The rows whose masks say which positions of that piece are scored.
    rows_of_piece: np.ndarray = field(default_factory=lambda: NO_ROWS)
    keeps: bool = False  # whether later microbatches read that piece
    # For each piece, after how many of its positions a row or another piece leaves it. A recurrent
    # layer keeps its state only there.
    exits: Mapping[CarriedPiece, Sequence[int]] = field(default_factory=dict)


class PlannedMicrobatch(NamedTuple):
    work: Work  # with a forest, the microbatch is a tree
    members: np.ndarray  # the rows that end in it, and whose loss it takes
    carry: Carry | None = None


def order_passes(
    work: Work, tails: Sequence[Tails], room: Callable[[int], int], *, training: bool
) -> list[PlannedMicrobatch]:
    """Puts the pieces' passes around the microbatches that read them.

    `room(held)` is the size of a microbatch beside that many carried positions. Where there is
    room, a piece's second pass shares a microbatch with its last reader. In scoring, its only pass
    shares one with its first.
    """
    pieces_of = [_pieces(each.prefixes.values()) for each in tails]
    readers: dict[CarriedPiece, list[int]] = defaultdict(list)
    for index, pieces in enumerate(pieces_of):
        for piece in pieces:
            readers[piece].append(index)
    rows_of_piece = {
        piece: np.concatenate([tails[index].members for index in indices])
        for piece, indices in readers.items()
    }

    def alone(piece: CarriedPiece, *, keeps: bool) -> PlannedMicrobatch:
        reads = _pieces([piece.before])
        carry = Carry(reads=reads, piece=piece, rows_of_piece=rows_of_piece[piece], keeps=keeps)
        return PlannedMicrobatch(work, NO_ROWS, carry)

    passes = []
    for index, (each, pieces) in enumerate(zip(tails, pieces_of)):
        starting = [piece for piece in pieces if readers[piece][0] == index]
        ending = [piece for piece in pieces if training and readers[piece][-1] == index]
        carry = Carry(each.prefixes, pieces)
        outer = ending if training else starting  # the passes that come right next to these tails
        held = sum(piece.length for piece in pieces)
        if outer and (not each.size or outer[-1].length + each.size <= room(held)):
            merged = outer.pop()
            if merged in starting:  # with no other reader, it needs no first pass
                starting.remove(merged)
            carry = Carry(
                each.prefixes,
                reads=[piece for piece in pieces if piece is not merged],
                piece=merged,
                rows_of_piece=rows_of_piece[merged],
                keeps=readers[merged][-1] > index,
            )
        passes += [alone(piece, keeps=True) for piece in starting]
        passes.append(PlannedMicrobatch(work, each.members, carry))
        passes += [alone(piece, keeps=False) for piece in reversed(ending)]
    return _completed(passes, _exits(tails))


def most_carried(microbatches: Iterable[PlannedMicrobatch], *, training: bool) -> int:
    """The most positions that are held at once, if each microbatch ends before the next starts.

    In training, a piece's gradient is held until its second pass.
    """
    held: set[CarriedPiece] = set()
    most = 0
    for _, _, carry in microbatches:
        if carry is None:
            continue
        if carry.piece is not None and carry.keeps:
            held.add(carry.piece)
        most = max(most, sum(piece.length for piece in held))
        if not training:
            held.difference_update(carry.last_reads)
        elif carry.piece is not None and not carry.keeps:
            held.discard(carry.piece)
    return most


def _pieces(prefixes: Iterable[Prefix | None]) -> list[CarriedPiece]:
    """Each piece once, and after those that it follows."""
    distinct = dict.fromkeys(filter(None, prefixes))
    return list(dict.fromkeys(piece for prefix in distinct for piece, _ in prefix.parts()))


def _exits(tails: Sequence[Tails]) -> dict[CarriedPiece, list[int]]:
    lengths: dict[CarriedPiece, set[int]] = defaultdict(set)
    for prefix in {prefix for each in tails for prefix in each.prefixes.values()}:
        for piece, length in prefix.parts():
            lengths[piece].add(length)
    return {piece: sorted(own) for piece, own in lengths.items()}


def _completed(
    passes: list[PlannedMicrobatch], exits: Mapping[CarriedPiece, Sequence[int]]
) -> list[PlannedMicrobatch]:
    """With what depends on the other passes."""
    carries = [microbatch.carry or Carry() for microbatch in passes]
    last_reader = {piece: carry for carry in carries for piece in carry.reads}
    marked = []
    for microbatch, carry in zip(passes, carries):
        last_reads = [piece for piece in carry.reads if last_reader[piece] is carry]
        complete = dataclasses.replace(carry, last_reads=last_reads, exits=exits)
        marked.append(microbatch._replace(carry=complete))
    return marked
