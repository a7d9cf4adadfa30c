"""Each test here that takes `run` runs on GPUs (make test-gpu), and on the stand-in (make test-te).

`make gpu-report` rehearses a few on a CPU, with rlcore's own layers.
"""

import functools
import importlib.util
import os

import pytest
import torch

from tests.gpu.cases import save_checkpoint
from tests.ranks import run_ranks


@pytest.fixture(
    params=[pytest.param("stand-in", marks=pytest.mark.te), pytest.param("nccl", marks=pytest.mark.gpu), "plain"]
)
def backend(request):
    if request.param == "stand-in":
        if "RLCORE_TEST_TE" not in os.environ:
            pytest.fail("run these tests with make test-te")
    elif request.node.get_closest_marker("needs_te") and importlib.util.find_spec("transformer_engine") is None:
        pytest.skip("needs Transformer Engine")
    return "nccl" if request.param == "nccl" else "gloo"


@pytest.fixture(scope="session")
def checkpoint(tiny, tmp_path_factory):
    """Returns the folder of a family's small bfloat16 model, saving it on first use."""

    @functools.cache
    def folder(family):
        path = str(tmp_path_factory.mktemp(family))
        save_checkpoint(tiny(family), path)
        return path

    return folder


@pytest.fixture
def run(backend, checkpoint):
    """`run(case, function, *args)` calls `function(load, *args)` on each of the case's ranks, and lists the results.

    The process groups are set up by then, and `load(**overrides)` returns the case's model.
    """

    def launch(case, function, *args):
        if backend == "nccl" and torch.cuda.device_count() < case.ranks:
            pytest.skip(f"needs {case.ranks} GPUs")
        return run_ranks(case.ranks, case.enter, checkpoint(case.family), function, *args, backend=backend)

    return launch
