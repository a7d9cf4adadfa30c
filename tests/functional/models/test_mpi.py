"""One layout per process, since Megatron's groups are set up once. Run by `make test-mpi`, on four ranks."""

import os
import socket

import pytest
import torch.distributed as dist

import rlcore
from tests import tiny as t
from tests.functional.training import LENGTHS, compare

pytestmark = pytest.mark.mpi(min_size=4)


@pytest.fixture(scope="module")
def world():
    from mpi4py import MPI

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(MPI.COMM_WORLD.bcast(port))}
    MPI.COMM_WORLD.barrier()
    rlcore.init_distributed(tp=2, pp=2, timeout=120)
    return MPI.COMM_WORLD


def test_ranks_come_from_mpi(world):
    assert (dist.get_rank(), dist.get_world_size()) == (world.rank, world.size)


def test_rollouts_reach_every_rank(world):
    assert rlcore.broadcast_rollouts([world.rank], 3) == [3]


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_training_matches_transformers(world, tiny, family):
    folder = world.bcast(tiny(family))  # transformers saves on rank 0 only
    model = rlcore.wrap_ddp(rlcore.load_pretrained(folder))
    batch = t.make_batch(LENGTHS)
    compare(model, batch, t.expected(folder, batch), max_tokens=32)
