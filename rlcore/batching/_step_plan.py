"""The microbatches of a whole call: those of carried trees first, and then the rest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ._carrying import CarryPlanner
from ._costs import CostModel
from ._passes import PlannedMicrobatch
from ._plan import Alignment, Planner, check_groups
from ._work import Work

_NOT_CARRIED = "prefixes are not carried across microbatches: "
_OWN_ATTENTION = "Transformer Engine's attention on separate rows is faster than sharing these"


class TreeOptions(NamedTuple):
    """What a replica may do with a tree."""

    costs: CostModel
    training: bool
    why_not_carried: str | None  # if its model cannot carry prefixes
    # Whether a microbatch that shares nothing gets the model's own, faster attention.
    attention_is_optional: bool


class _Portion(NamedTuple):
    """Rows that one planner cuts, under numbers of its own."""

    rows: np.ndarray
    work: Work  # of the whole batch
    planner: Planner


class StepPlanner:
    """As `Planner`, but it also decides what is carried, and which microbatches are trees."""

    def __init__(
        self,
        work: Work,
        alignment: Alignment,
        options: TreeOptions,
        *,
        micro_batch_size: int | None,
        max_tokens: int | None,
        rows_per_group: int,
        cuts: Sequence[int] | None,
    ) -> None:
        check_groups(len(work.lengths), micro_batch_size, max_tokens, rows_per_group, cuts)
        self._work, self._separate = work, Work(work.lengths)
        self._alignment, self._options = alignment, options
        self._max_tokens, self._rows_per_group = max_tokens, rows_per_group
        self._why_not_carried = options.why_not_carried
        if cuts is not None:
            self._why_not_carried = self._why_not_carried or "the microbatches are ready-cut"

        # What keeps this plan from computing a common prefix once, if the rows have one.
        self.why_repeated = self._why_not_carried and _NOT_CARRIED + self._why_not_carried

        self.carried = self._carry()
        rows = np.arange(len(work.lengths))
        if self.carried:
            taken = np.concatenate([microbatch.members for microbatch in self.carried])
            rows = np.delete(rows, taken)
            if not work.lengths[rows].any():  # these need no microbatch of their own
                self._add_to_carried(rows)
                rows = rows[:0]
            self._portions = [self._portion(work, rows)]
        else:
            planner = Planner(
                work,
                alignment,
                micro_batch_size=micro_batch_size,
                max_tokens=max_tokens,
                rows_per_group=rows_per_group,
                cuts=cuts,
                why_not_carried=self._why_not_carried,
            )
            self._portions = [_Portion(rows, work, planner)]
        if options.attention_is_optional and work.forest is not None and cuts is None:
            self._portions = self._by_attention(self._portions[0])
        self.fewest = len(self.carried) + sum(each.planner.fewest for each in self._portions)

    def cut(self, count: int, *, lockstep: bool = False) -> list[PlannedMicrobatch]:
        """`count` microbatches, which start with `carried`."""
        microbatches = list(self.carried)
        spare = count - self.fewest
        for rows, work, planner in self._portions:
            for own in planner.cut(planner.fewest + spare, lockstep=lockstep):
                is_tree = work.forest is not None and self._stays_a_tree(rows[own])
                microbatches.append(
                    PlannedMicrobatch(work if is_tree else self._separate, rows[own])
                )
            spare = 0
        return microbatches

    def _carry(self) -> list[PlannedMicrobatch]:
        max_tokens, options = self._max_tokens, self._options
        if self._why_not_carried or max_tokens is None or max_tokens < self._alignment.total:
            return []
        if self._work.lengths.sum() <= max_tokens - self._alignment.total:
            return []
        planner = CarryPlanner(
            self._work,
            self._alignment,
            options.costs,
            max_tokens=max_tokens,
            rows_per_group=self._rows_per_group,
            training=options.training,
            attention_is_optional=options.attention_is_optional,
        )
        carried = planner.plan()
        if planner.lacked_memory:
            self.why_repeated = _NOT_CARRIED + "the keys need more memory than max_tokens leaves"
        elif planner.lost_to_attention:
            self.why_repeated = _OWN_ATTENTION
        return carried

    def _add_to_carried(self, rows: np.ndarray) -> None:
        last = max(index for index, each in enumerate(self.carried) if len(each.members))
        members = np.union1d(self.carried[last].members, rows)
        self.carried[last] = self.carried[last]._replace(members=members)

    def _portion(self, work: Work, rows: np.ndarray) -> _Portion:
        planner = Planner(
            work.part(rows),
            self._alignment,
            max_tokens=self._max_tokens,
            rows_per_group=self._rows_per_group,
        )
        return _Portion(rows, work, planner)

    def _by_attention(self, portion: _Portion) -> list[_Portion]:
        """The rows of the trees that would not pay are packed anew, each by its whole length."""
        rows, work, planner = portion
        in_tree = np.zeros(len(work.lengths), bool)
        for own in planner.cut(planner.fewest):
            groups = work.lengths[rows[own]].reshape(-1, self._rows_per_group).sum(1)
            fit_apart = self._fits(int(groups.max(initial=0)))
            in_tree[rows[own]] = not fit_apart or self._sharing_pays(rows[own])
        trees, apart = rows[in_tree[rows]], rows[~in_tree[rows]]
        if not len(apart):
            return [portion]
        portions = [self._portion(work, trees), self._portion(self._separate, apart)]
        return sorted(portions, key=lambda each: each.planner.fewest, reverse=True)

    def _stays_a_tree(self, members: np.ndarray) -> bool:
        return (
            not self._options.attention_is_optional
            or not self._fits(int(self._work.lengths[members].sum()))
            or self._sharing_pays(members)
        )

    def _sharing_pays(self, members: np.ndarray) -> bool:
        """If not, and the rows have something in common, it notes that as the reason."""
        if self._options.costs.sharing_pays(self._work, members):
            return True
        if self._work.count(members.tolist()) < self._work.lengths[members].sum():
            self.why_repeated = self.why_repeated or _OWN_ATTENTION
        return False

    def _fits(self, tokens: int) -> bool:
        assert self._max_tokens is not None
        return tokens + -tokens % self._alignment.total <= self._max_tokens
