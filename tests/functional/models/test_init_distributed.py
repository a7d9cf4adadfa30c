"""`init_distributed` finds its ranks, refuses a layout that does not fit them, and cleans up at exit."""

import os
import socket
import subprocess
import sys

import pytest
import torch.distributed as dist

import rlcore
from tests.ranks import run_ranks, same_error


def check_indivisible_world():
    with pytest.raises(ValueError, match="3 does not divide the world size of 2"):
        rlcore.init_distributed(tp=3)
    rlcore.init_distributed(tp=2)


def test_a_layout_that_does_not_divide_the_world_is_refused_and_another_then_works():
    run_ranks(2, check_indivisible_world)


def join_by_slurm_variables(port):
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    os.environ |= {"SLURM_PROCID": str(1 - rank), "SLURM_NTASKS": "2", "SLURM_LOCALID": "0"}
    with pytest.raises(RuntimeError, match="MASTER_ADDR"):
        rlcore.init_distributed()
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    same_error(ValueError, "rank 0: tp must be", lambda: rlcore.init_distributed(tp=1 - rank, timeout=60))
    rlcore.init_distributed(timeout=60)
    return dist.get_rank(), dist.get_world_size()


def test_ranks_come_from_slurm():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    assert run_ranks(2, join_by_slurm_variables, port) == [(1, 2), (0, 2)]


@pytest.mark.parametrize(("ending", "destroyed"), [("pass", True), ("1 / 0", False)])
def test_the_process_group_is_destroyed_only_at_a_clean_exit(ending, destroyed):
    code = f"""
import atexit, datetime, torch.distributed as dist
from rlcore.models._launch import _join
atexit.register(lambda: print(not dist.is_initialized()))
_join(0, 1, "gloo", datetime.timedelta(seconds=60))
{ending}
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert result.stdout.splitlines()[-1] == str(destroyed), result.stderr
