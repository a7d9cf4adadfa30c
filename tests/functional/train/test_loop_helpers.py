"""What a loop needs beside its passes: the replicas' mean, a tool that runs once, and a schedule."""

import json
import math
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist

import rlcore
from tests.functional.training import BATCH, EXAMPLE
from tests.ranks import run_ranks, same_error


def check_means(dp):
    assert dp.mean([[1.0], [2, 3, True]][dp.rank]) == 7 / 4
    assert dp.mean([torch.tensor([[2.0, 4.0]], requires_grad=True), []][dp.rank]) == 3
    assert dp.mean([np.float32(1), 2][dp.rank]) == 1.5
    assert math.isnan(dp.mean([]))
    same_error(TypeError, "NoneType", lambda: dp.mean([[1.0], [None]][dp.rank]))


def rates(model, steps, **schedule):
    """Of each update, as multiples of the optimizer's."""
    optimizer = rlcore.make_optimizer(model, lr=1e-3, weight_decay=0.1)
    decays = [group["weight_decay"] for group in optimizer.param_groups]
    scheduler, found = rlcore.make_scheduler(optimizer, **schedule), []
    for _ in range(steps):
        (rate,) = {group["lr"] for group in optimizer.param_groups}
        found.append(rate / 1e-3)
        rlcore.megatron_forward_backward(model, BATCH, EXAMPLE, max_tokens=128)
        rlcore.optimizer_step(model, optimizer, scheduler)
    assert [group["weight_decay"] for group in optimizer.param_groups] == decays
    return pytest.approx(found)


def check_schedules(model):
    assert rates(model, 2) == [1, 1]
    assert rates(model, 5, warmup_steps=3) == [0.25, 0.5, 0.75, 1, 1]
    assert rates(model, 5, warmup_steps=1, total_steps=3, decay="linear", min_lr=2e-4) == [0.5, 1, 0.6, 0.2, 0.2]
    assert rates(model, 4, total_steps=3) == [1, 0.75, 0.25, 0]

    optimizer = rlcore.make_optimizer(model, lr=1e-3)
    for message, schedule in {
        "warmup_steps": {"warmup_steps": -1},
        "includes the warm-up": {"warmup_steps": 4, "total_steps": 4},
        "decay must be": {"total_steps": 4, "decay": "constant"},
        "need total_steps": {"min_lr": 1e-4},
        "never falls": {"decay": "cosine"},
        "above the optimizer's lr": {"total_steps": 4, "min_lr": 1.0},
    }.items():
        with pytest.raises(ValueError, match=message):
            rlcore.make_scheduler(optimizer, **schedule)
    with pytest.raises(ValueError, match="the optimizer was made with"):
        rlcore.make_scheduler(rlcore.make_optimizer(model, lr=1e-3, min_lr=1e-5), total_steps=4)


def on_two_replicas(folder):
    dp = rlcore.init_distributed(ep=2)  # so that the experts have an optimizer of their own
    assert (dp.rank, dp.size) == (dist.get_rank(), 2)
    check_means(dp)
    assert dp.run_once(dist.get_rank) == dp.rank
    check_schedules(rlcore.wrap_ddp(rlcore.load_pretrained(folder)))


def test_means_and_schedules_on_two_replicas(tiny):
    run_ranks(2, on_two_replicas, tiny("qwen3_moe"))


def place_among_replicas():
    dp = rlcore.init_distributed(cp=2)
    for _ in range(1 + dp.rank):  # the replicas do not wait for each other
        assert dp.run_once(dist.get_rank) == 2 * dp.rank
    return dp.rank, dp.size, dist.get_process_group_ranks(dp.group), dp.mean(dp.rank)


@pytest.mark.slow
def test_the_ranks_of_a_replica_count_as_one():
    assert run_ranks(4, place_among_replicas) == [(rank // 2, 2, [rank % 2, rank % 2 + 2], 0.5) for rank in range(4)]


class ToolError(Exception):
    """It pickles, but does not load."""

    def __init__(self, tool, *, status):
        super().__init__(f"{tool} gave {status}")


def fail(tool):
    raise ToolError(tool, status=503)


def run_a_tool_once(layout):
    dp, calls = rlcore.init_distributed(**layout), []

    def tool(query, *, function):
        calls.append(query)
        return {function: dist.get_rank()}

    assert dp.run_once(tool, "cat", function="find") == {"find": 0}
    same_error(ZeroDivisionError, "by zero", lambda: dp.run_once(divmod, 1, 0))
    same_error(json.JSONDecodeError, "Expecting value", lambda: dp.run_once(json.loads, ""))
    same_error(SystemExit, "no such flag", lambda: dp.run_once(sys.exit, "no such flag"))
    same_error(RuntimeError, "ToolError: search gave 503", lambda: dp.run_once(fail, "search"))
    same_error(TypeError, "cannot pickle", lambda: dp.run_once(lambda: (x for x in "ab")))
    assert dp.run_once(lambda: None) is None
    return calls


@pytest.mark.parametrize(
    "layout", [{"tp": 2}, pytest.param({"cp": 2, "pp": 2}, marks=pytest.mark.slow)], ids=["tp2", "cp2-pp2"]
)
def test_a_tool_runs_on_one_rank_of_a_replica(layout):
    ranks = math.prod(layout.values())
    assert run_ranks(ranks, run_a_tool_once, layout) == [["cat"]] + [[]] * (ranks - 1)
