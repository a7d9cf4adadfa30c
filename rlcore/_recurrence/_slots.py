"""A gated delta net over a cache of states, each in a slot, as generation needs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._recur import RecurrentStates, recur
from ._step import StepSlots, step
from ._strands import Strands


class Leg(NamedTuple):
    """Some tokens of one sequence, which lead from the state in one slot to that in another."""

    length: int
    source: int | None  # None stands for the zero state
    target: int  # may be the source


class _Prefill(NamedTuple):
    strands: Strands
    places: Tensor
    sources: Tensor  # the slots of the given states
    targets: Tensor  # and those of the kept ones


class SlotRuns:
    """One pass, worked out on the host once for all layers.

    It has the effect of running the legs one after another, so a leg may read a slot that an
    earlier one has written. `places` say where each leg's tokens begin in the pass.
    """

    def __init__(self, legs: Sequence[Leg], places: Sequence[int], device: torch.device) -> None:
        last_writers: dict[int | None, int] = {}  # of each slot
        follows: dict[int, int] = {}  # from a leg to the one whose state it goes on from
        for number, leg in enumerate(legs):
            if leg.source in last_writers:
                follows[number] = last_writers[leg.source]
            last_writers[leg.target] = number
        stored = set(last_writers.values())

        # A single token takes the fast way, unless it is part of a chain within this pass.
        alone = stored - {*follows, *follows.values()}
        steps = [i for i in sorted(alone) if legs[i].length == 1 and legs[i].source is not None]
        self.steps = StepSlots([legs[i].target for i in steps], device) if steps else None
        step_places = [places[i] for i in steps]
        are_first = step_places == list(range(len(steps)))
        self.step_places = slice(len(steps)) if are_first else _index(step_places, device)
        moved = [
            (legs[i].source, legs[i].target) for i in steps if legs[i].source != legs[i].target
        ]
        self.copies = torch.tensor(moved, device=device).T if moved else None

        self.prefill: _Prefill | None = None
        if rest := sorted(set(range(len(legs))) - set(steps)):
            read = {legs[i].source for i in rest if i not in follows}
            sources = sorted(slot for slot in read if slot is not None)
            # `Strands` numbers the zero state, then the given ones, and then each strand's.
            of_slot = {slot: state for state, slot in enumerate([None, *sources])}
            of_leg = {i: state for state, i in enumerate(rest, len(of_slot))}
            strands = Strands(
                [legs[i].length for i in rest],
                [of_leg[follows[i]] if i in follows else of_slot[legs[i].source] for i in rest],
                given=len(sources),
                kept=[strand for strand, i in enumerate(rest) if i in stored],
                device=device,
            )
            own_places = np.concatenate([places[i] + np.arange(legs[i].length) for i in rest])
            targets = [legs[i].target for i in rest if i in stored]
            self.prefill = _Prefill(
                strands, *(_index(numbers, device) for numbers in (own_places, sources, targets))
            )


def recur_in_slots(
    inputs: Tensor,
    decay: Tensor,
    beta: Tensor,
    filters: Tensor,
    cache: RecurrentStates,
    runs: SlotRuns,
) -> Tensor:
    """As `recur`, and updates the cache. Tokens that are in no leg give 0."""
    prefill, given = runs.prefill, None
    # All reading comes before any writing, since one leg's source may be another's target.
    if prefill is not None and prefill.strands.given:
        given = RecurrentStates(*(part.index_select(0, prefill.sources) for part in cache))
    if runs.copies is not None:
        sources, targets = runs.copies
        for part in cache:
            part.index_copy_(0, targets, part.index_select(0, sources))
    if runs.steps is not None and runs.step_places == slice(len(inputs)):
        return step(inputs, decay, beta, filters, cache, runs.steps)

    _, heads, key_size, value_size = cache.matrices.shape
    output = inputs.new_zeros(len(inputs), heads, value_size)
    if runs.steps is not None:
        own = runs.step_places
        output[own] = step(inputs[own], decay[own], beta[own], filters, cache, runs.steps)
    if prefill is not None:
        taken = (tensor.index_select(0, prefill.places) for tensor in (inputs, decay, beta))
        own_inputs, own_decay, own_beta = taken
        own_output, kept = recur(
            own_inputs,
            own_decay,
            own_beta,
            filters,
            key_size=key_size,
            strands=prefill.strands,
            given=given,
        )
        output.index_copy_(0, prefill.places, own_output)
        for part, new in zip(cache, kept or ()):
            part.index_copy_(0, prefill.targets, new.to(part.dtype))
    return output


def _index(numbers: Sequence[int] | np.ndarray, device: torch.device) -> Tensor:
    return torch.as_tensor(np.asarray(numbers, np.int64), device=device)
