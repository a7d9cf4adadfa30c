"""Moving rows between replicas, so that those with a common prefix meet."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from rlcore.batching import Regrouping
from tests.checks import Checks
from tests.watch import GpuRules

REPLICAS = 3
checks = Checks()


def sample(prompt, number, length=40):
    """With fields of several shapes and dtypes, one of them strided and one empty."""
    answer = 100_000 + 100 * (10 * prompt + number) + torch.arange(3 + number)
    ids = torch.cat([1000 * prompt + torch.arange(length), answer])
    return {
        "input_ids": ids,
        "mask": ids % 2 == 0,
        "name": torch.tensor(10 * prompt + number),
        "weights": (ids % 7).bfloat16()[::2],
        "nothing": torch.empty(0, 2),
    }


def regroup(rows):
    """Returns the names of the rows that each replica computes, after checking both ways of the trip."""
    with GpuRules():
        regrouping = Regrouping(rows, dist.group.WORLD)
        arrived = regrouping.send(rows)
        returned = regrouping.send_back(arrived)
    assert_close(returned, rows, rtol=0, atol=0)
    names = [None] * REPLICAS
    dist.all_gather_object(names, sorted(int(row["name"]) for row in arrived))
    return names


@checks.each([40, 700])
def the_samples_of_a_prompt_meet(rank, length):
    names = regroup([sample(prompt, rank, length) for prompt in range(REPLICAS)])
    assert sorted(names) == [[0, 1, 2], [10, 11, 12], [20, 21, 22]]


@checks.add
def samples_that_are_together_stay(rank):
    names = regroup([sample(2 - rank, number) for number in range(3)])
    assert names == [[20, 21, 22], [10, 11, 12], [0, 1, 2]]


@checks.add
def replicas_without_rows_get_some(rank):
    names = regroup([sample(prompt, 0) for prompt in range(3)] if rank == 1 else [])
    assert sorted(names) == [[0], [10], [20]]


@checks.add
def no_replica_has_rows(rank):
    assert regroup([]) == [[], [], []]


@pytest.fixture(scope="module")
def outcomes():
    return checks.run(REPLICAS, dist.get_rank)


@pytest.mark.parametrize("check", checks)
def test_regrouping(outcomes, check):
    outcomes.assert_passed(check)
