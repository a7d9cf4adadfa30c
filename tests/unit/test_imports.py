import importlib
import subprocess
import sys

import rlcore


def run_python(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


def test_every_public_name_is_on_the_top_level():
    packages = [
        importlib.import_module(f"rlcore.{name}")
        for name in ("ops", "parallel", "batching", "losses", "train", "rollout", "models")
    ]
    names = {name: getattr(package, name) for package in packages for name in package.__all__}
    assert {name: getattr(rlcore, name) for name in rlcore.__all__} == names


def test_importing_changes_nothing_and_needs_neither_megatron_nor_distributed():
    run_python("""
import logging, os, sys, warnings, torch
def state():
    return (dict(os.environ), list(warnings.filters), list(sys.meta_path), list(logging.root.handlers),
        dict(vars(torch.Tensor)), torch.get_num_threads(), torch.get_rng_state().tolist(), torch.cuda.current_device)
for name in ("ProcessGroup", "ReduceOp", "group", "all_gather", "all_reduce", "broadcast", "is_initialized"):
    delattr(torch.distributed, name)
torch.distributed.is_available = lambda: False
before = state()
from rlcore import *
import rlcore.compat.nemo
assert state() == before
assert token_logprobs(torch.zeros(1, 1), torch.tensor([0])).logprobs == 0
assert not {"megatron", "triton", "transformers", "torch._dynamo"} & sys.modules.keys()
try:
    broadcast_tensor(None, 0)
except RuntimeError as error:
    assert "needs torch.distributed" in str(error)
else:
    sys.exit("no error")
""")
