"""Whole jobs: one whose rank fails, one that runs for long, and one that runs twice."""

import ctypes
import gc
import re
from types import SimpleNamespace

import psutil
import pytest
import torch

import rlcore
from tests import tiny as t
from tests.launch import torchrun
from tests.ranks import run_ranks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("failure", "cause"),
    [("kill", "SIGKILL"), ("raise", "ArithmeticError: the reward server is down")],
)
def test_a_failing_rank_ends_the_job_with_its_cause(tiny, failure, cause):
    output = torchrun("tests/functional/usage/drill.py", tiny(), failure, succeeds=False)
    pids = [int(pid) for pid in re.findall(r"pid (\d+);", output)]
    assert cause in output
    assert "Timed out" not in output
    assert [psutil.pid_exists(pid) for pid in pids] == [False, False]


def memory_in_use():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    tensors = sum(type(x) is torch.Tensor for x in gc.get_objects())
    return SimpleNamespace(tensors=tensors, resident=psutil.Process().memory_info().rss)


def run_loop(folder, steps, layout, **settings):
    """Returns the final weights, and the memory in use after a quarter of the steps and after all."""
    rlcore.init_distributed(**layout)
    model = rlcore.wrap_ddp(rlcore.load_pretrained(folder, **settings))
    optimizer = t.make_optimizer(model, lr=1e-3)
    engine = rlcore.MegatronGeneration(model, max_new_tokens=2)
    usage = []
    for step in range(1, steps + 1):
        first, _ = engine.generate([[1, 2], [3]])
        engine.sleep()
        rlcore.offload_after_refit(model, optimizer)
        rlcore.prepare_for_training(model, optimizer)
        batch = t.make_batch([5 + step % 7, 9], seed=first.token_ids[0])
        t.train_step(model, optimizer, batch, max_tokens=16)
        rlcore.offload_before_refit(model, optimizer)
        engine.wake(step)
        if step in (steps // 4, steps):
            usage.append(memory_in_use())
    return dict(rlcore.export_weights(model)), usage


@pytest.mark.slow
def test_memory_is_flat_over_200_steps(tiny):
    for _, (early, late) in run_ranks(2, run_loop, tiny(), 200, {"pp": 2}, timeout=280):
        assert late.tensors <= early.tensors
        assert late.resident - early.resident < 2 << 20


@pytest.mark.slow
def test_the_same_seed_and_layout_give_the_same_bits(tiny):
    def final_weights():
        weights, _ = run_ranks(4, run_loop, tiny(), 3, {"tp": 2}, hidden_dropout=0.1)[0]
        return weights

    t.assert_matches(final_weights(), final_weights(), tolerance=0)
