import contextlib
import os

import pytest
import torch

from tests.interpreter import speed_up_interpreter

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    speed_up_interpreter()
    # Ranks outnumber the cores, and by default each message wakes a thread of gloo's that takes the sender's core.
    # Under this policy of Linux, which child processes inherit, a woken thread waits its turn.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
# Torch's log of recent collectives grows to a fixed size of 2 to 3 MB, which the memory drill would take for a leak.
os.environ["TORCH_FR_BUFFER_SIZE"] = "0"

pytest.register_assert_rewrite(
    "tests.functional", "tests.gpu", "tests.reference", "tests.tiny", "tests.unit", "tests.verl", "tests.vllm"
)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Returns the folder of a small random model of a family, saving it on first use."""
    from tests.tiny import save_tiny

    root = tmp_path_factory.mktemp("models")

    def folder(family="llama", **settings):
        path = root / "-".join([family, *(f"{name}={value}" for name, value in sorted(settings.items()))])
        if not path.exists():
            save_tiny(path, family, **settings)
        return str(path)

    return folder


@pytest.fixture(params=["native", "torch", "triton", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    """The name of each of the ops' back ends. With "cuda", new tensors are on the GPU."""
    if request.param == "triton" and torch.cuda.is_available():
        pytest.skip("the interpreter is off where there is a GPU")
    torch.manual_seed(0)
    if request.param == "cuda":
        torch.set_default_device("cuda")
    from tests.op_cases import narrow_tiles

    with narrow_tiles():
        yield "triton" if request.param == "cuda" else request.param
    torch.set_default_device(None)
