"""`collectively`, on a grid of two replicas with two ranks each."""

import contextlib
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from rlcore._distributed import collectively
from tests.checks import Checks
from tests.ranks import same_error

checks = Checks()


def make_grid():
    replica, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    peers, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    return SimpleNamespace(rank=dist.get_rank(), replica=replica, peers=peers, all=[replica, peers])


@checks.add
def values_arrive_with_the_last_group_outermost(grid):
    with collectively([grid.peers, grid.replica]) as ranks:
        numbers, squares = ranks.gather(grid.rank), ranks.gather(grid.rank**2)
        assert numbers == []
    assert (numbers, squares) == ([0, 2, 1, 3], [0, 4, 1, 9])


@checks.add
def an_inner_error_reaches_the_outer_ranks_unchanged(grid):
    def call():
        with collectively([grid.peers]), collectively([grid.replica]):
            if grid.rank == 3:
                raise KeyError("lost")

    same_error(RuntimeError, "^rank 3: KeyError: 'lost'$", call)


@checks.add
def only_ranks_of_one_team_are_compared(grid):
    def call(team):
        with collectively(grid.all) as ranks:
            ranks.compare({"size": [grid.rank // 2] if grid.rank % 2 else (grid.rank // 2,)}, team=team)
            ranks.compare({"last": True} if grid.rank == 3 else {})

    call(grid.rank // 2)
    same_error(ValueError, r"^size is \(0,\) on rank 0, but \(1,\) on rank 2$", lambda: call(None))


@checks.add
def a_rule_may_only_warn(grid):
    def is_far(pair):
        return f"{pair.name}: {pair.first_rank} and {pair.rank}" if pair.value - pair.first > 2 else None

    warnings = []
    with collectively(grid.all) as ranks:
        ranks.compare({"far": grid.rank}, rule=is_far, warn=warnings.append)
    assert warnings == ["far: 0 and 3"]


@checks.add
def a_replica_is_named_by_its_first_rank(grid):
    def call():
        with collectively([grid.peers]) as replicas:
            with collectively([grid.replica]) as ranks:
                pass
            replicas.speak_for(ranks)
            if grid.rank >= 2:
                raise ValueError("too long")

    same_error(ValueError, "^rank 2: too long$", call)


@checks.add
def ranks_in_different_calls_all_raise(grid):
    def call():
        with collectively(grid.all) as ranks:
            if grid.rank:
                ranks.compare({"step": 1})

    same_error(ValueError, "make different calls", call)


@checks.add
def an_error_keeps_no_memory_once_it_is_handled(grid):
    tensors = []

    def call():
        tensor = torch.zeros(1)
        tensors.append(weakref.ref(tensor))
        with collectively([grid.peers]), collectively([grid.replica]):
            if grid.rank == 1:
                raise ValueError("no")

    gc.disable()
    with contextlib.suppress(ValueError):
        call()
    assert tensors[0]() is None
    gc.enable()


@pytest.fixture(scope="module")
def outcomes():
    return checks.run(4, make_grid)


@pytest.mark.parametrize("check", checks)
def test_collectively(outcomes, check):
    outcomes.assert_passed(check)
