import ctypes
import gc
import re

import psutil
import pytest
import torch

import rlcore
from tests import tiny as t
from tests.launch import torchrun
from tests.ranks import run_ranks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("failure", "cause"), [("kill", "SIGKILL"), ("raise", "ArithmeticError: the reward server is down")]
)
def test_a_failing_rank_ends_the_job_with_its_cause(tiny, failure, cause):
    output = torchrun("tests/functional/drill.py", tiny(), failure, succeeds=False)
    pids = [int(pid) for pid in re.findall(r"pid (\d+);", output)]
    assert cause in output and "Timed out" not in output and len(pids) == 2 and not any(map(psutil.pid_exists, pids))


def run_loop(folder, steps, layout, **settings):
    """Returns the final weights, and the tensor count and resident bytes after a quarter of the steps and after all."""
    rlcore.init_distributed(**layout)
    model = rlcore.wrap_ddp(rlcore.load_pretrained(folder, **settings))
    optimizer, engine, usage = t.make_optimizer(model, lr=1e-3), rlcore.MegatronGeneration(model, max_new_tokens=2), []
    for step in range(1, steps + 1):
        first, _ = engine.generate([[1, 2], [3]])
        engine.sleep()
        rlcore.offload_after_refit(model, optimizer)
        rlcore.prepare_for_training(model, optimizer)
        t.train_step(model, optimizer, t.make_batch([5 + step % 7, 9], seed=first.token_ids[0]), max_tokens=16)
        rlcore.offload_before_refit(model, optimizer)
        engine.wake(step)
        if step in (steps // 4, steps):
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)
            usage.append((sum(type(x) is torch.Tensor for x in gc.get_objects()), psutil.Process().memory_info().rss))
    return dict(rlcore.export_weights(model)), usage


@pytest.mark.slow
def test_memory_is_flat_over_200_steps(tiny):
    for _, ((tensors, resident), (later_tensors, later_resident)) in run_ranks(
        2, run_loop, tiny(), 200, {"pp": 2}, timeout=280
    ):
        assert later_tensors <= tensors and later_resident - resident < 2 << 20


def test_the_same_seed_and_layout_give_the_same_bits(tiny):
    first, second = (run_ranks(4, run_loop, tiny(), 3, {"tp": 2}, hidden_dropout=0.1)[0][0] for _ in range(2))
    t.assert_matches(first, second, tolerance=0)
