"""Which tokens go on from which recurrent state.

It is worked out on the host once per pass, so no layer waits for the device.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from .._attention import Segment

_T = TypeVar("_T")


class Exits(NamedTuple):
    """The places after which a later microbatch goes on, in rising order.

    Like the segments' contexts, they count the carried places.
    """

    carried: tuple[int, ...] = ()  # their states are given to this pass
    own: tuple[int, ...] = ()  # this pass keeps their states


class Level(NamedTuple):
    """The strands that have equally many before them, and so can run side by side."""

    strands: np.ndarray
    # The state from which each starts: among the final states of the level before, or in the
    # first level among the zero state and the given ones.
    starts: Tensor
    kept: Tensor  # which of its final states are kept


class Strands:
    """A pack, cut into stretches of tokens that no sequence enters or leaves midway.

    States have numbers: 0 is the zero state, the `given` ones follow, and then the final state of
    each strand. Strand i has the pack's next `lengths[i]` tokens, at least one, and starts from the
    earlier state `starts[i]`. The final states of the strands in `kept` are results.
    """

    def __init__(
        self,
        lengths: Sequence[int] | np.ndarray,
        starts: Sequence[int] | np.ndarray,
        *,
        given: int,
        kept: Sequence[int] | np.ndarray,
        device: torch.device,
    ) -> None:
        self.lengths, self.starts = np.asarray(lengths, np.int64), np.asarray(starts, np.int64)
        self.given, self.kept, self.device = given, np.asarray(kept, np.int64), device
        self.first_places = np.cumsum(self.lengths) - self.lengths
        self._plans: dict[tuple[Any, ...], Any] = {}

    def plan(self, make: Callable[..., _T], *sizes: int) -> _T:
        """`make(self, *sizes)`, once for all layers."""
        if (make, *sizes) not in self._plans:
            self._plans[make, *sizes] = make(self, *sizes)
        return self._plans[make, *sizes]

    def index(self, numbers: np.ndarray) -> Tensor:
        return torch.as_tensor(numbers, device=self.device)

    def cut(self, longest: int) -> Strands:
        """The same tokens and results, in strands of at most this length."""
        counts = -(-self.lengths // longest)
        last = np.cumsum(counts) - 1
        lengths = np.full(counts.sum(), longest)
        lengths[last] = self.lengths - (counts - 1) * longest
        new_numbers = np.append(np.arange(self.given + 1), self.given + 1 + last)
        starts = self.given + np.arange(len(lengths))  # each goes on from the one before
        starts[last - counts + 1] = new_numbers[self.starts]
        return Strands(lengths, starts, given=self.given, kept=last[self.kept], device=self.device)

    @functools.cached_property
    def levels(self) -> list[Level]:
        depths = [-1] * (self.given + 1)
        for start in self.starts.tolist():
            depths.append(depths[start] + 1)
        of_strands = np.array(depths[self.given + 1 :])
        by_depth = np.split(
            of_strands.argsort(kind="stable"), np.bincount(of_strands).cumsum()[:-1]
        )

        place_in_level = np.arange(len(depths))  # of each state
        for members in by_depth:
            place_in_level[self.given + 1 + members] = np.arange(len(members))
        starts = [place_in_level[self.starts[members]] for members in by_depth]
        kept = [np.flatnonzero(np.isin(members, self.kept)) for members in by_depth]
        # One copy to the device, however many levels there are.
        on_device = self.index(np.concatenate(starts + kept)).split(list(map(len, starts + kept)))
        return list(map(Level, by_depth, on_device, on_device[len(starts) :]))

    @functools.cached_property
    def _kept_order(self) -> Tensor:
        by_level = np.concatenate([level.strands for level in self.levels])
        by_level = by_level[np.isin(by_level, self.kept)]
        return self.index(by_level.argsort()[np.searchsorted(np.sort(by_level), self.kept)])

    def walk(
        self,
        given: Tensor | None,
        advance: Callable[[int, Tensor | None, bool], tuple[Tensor, Tensor | None]],
    ) -> tuple[Tensor, Tensor | None]:
        """Runs the levels in turn. Returns their outputs, end to end, and the kept states.

        `advance(level's number, initial states, whether the final ones are needed)` returns a
        level's outputs and final states. None stands for zero states.
        """
        states = None
        if given is not None:
            states = torch.cat([given.new_zeros(1, *given.shape[1:]), given])
        outputs, kept = [], []
        for number, level in enumerate(self.levels):
            initial = None if states is None else states.index_select(0, level.starts)
            goes_on = number + 1 < len(self.levels) or len(level.kept) > 0
            output, states = advance(number, initial, goes_on)
            outputs.append(output)
            if len(level.kept):
                assert states is not None
                kept.append(states.index_select(0, level.kept))
        return torch.cat(outputs), torch.cat(kept)[self._kept_order] if kept else None


def strands_of(
    segments: Sequence[Segment], carried: int, exits: Exits, device: torch.device
) -> Strands:
    """Of a pack that has `carried` places before its own.

    A segment is cut wherever another one, or a later microbatch, branches off.
    """
    lengths = np.array([segment.length for segment in segments])
    first_places = carried + np.cumsum(lengths) - lengths
    # The place that each segment follows in its sequence, or -1.
    follows = np.array(
        [context[-length - 1] if len(context) > length else -1 for length, context in segments]
    )
    own_exits = np.array(exits.own, np.int64)
    last_places = np.unique(
        np.concatenate([first_places + lengths - 1, follows[follows >= carried], own_exits])
    )
    place_of_state = np.array([-1, *exits.carried, *last_places])
    assert np.isin(follows, place_of_state).all(), "a segment follows a place that has no state"

    given = len(exits.carried)
    starts = given + np.arange(len(last_places))
    starts[np.searchsorted(last_places, first_places)] = np.searchsorted(place_of_state, follows)
    return Strands(
        np.diff(last_places, prepend=carried - 1),
        starts,
        given=given,
        kept=np.searchsorted(last_places, own_exits),
        device=device,
    )
