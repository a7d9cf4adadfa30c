import importlib
import subprocess
import sys
from types import SimpleNamespace

import pytest

import rlcore


def run_python(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


CORE = ("ops", "parallel", "losses", "batching", "train")
OPTIONAL = ("models", "checkpoint", "offload", "sync", "rollout")


def test_every_public_name_is_on_the_top_level():
    packages = [importlib.import_module(f"rlcore.{name}") for name in (*CORE, *OPTIONAL)]
    names = {name: getattr(package, name) for package in packages for name in package.__all__}
    assert {name: getattr(rlcore, name) for name in rlcore.__all__} == names


def packages_loaded_by(code):
    """Those of rlcore's that have a file. A module that only old pickles name has none."""
    listing = "print(*(name for name, module in sys.modules.items() if vars(module).get('__file__')))"
    modules = run_python(f"import sys, rlcore\n{code}\n{listing}").split()
    return {name.removeprefix("rlcore.") for name in modules if name.startswith("rlcore.")}


def test_the_core_loads_none_of_the_optional_pieces():
    names = "megatron_forward_backward model_forward optimizer_step run_megatron_on_cpu linear_logprobs NLLLoss"
    loaded = packages_loaded_by(f"from rlcore import {', '.join(names.split())}")
    assert set(CORE) <= loaded
    assert not loaded & {*OPTIONAL, "compat", "_megatron.build", "_megatron.state"}


def test_a_receiver_of_weights_loads_none_of_the_trainer():
    loaded = packages_loaded_by("from rlcore import receive_weights, weight_group")
    assert loaded & {*CORE, *OPTIONAL, "_attention", "_megatron"} == {"sync"}


@pytest.mark.parametrize("found", [None, SimpleNamespace(weight_transfer=SimpleNamespace())], ids=["absent", "old"])
def test_the_source_for_vllm_says_which_vllm_it_needs(monkeypatch, found):
    monkeypatch.setitem(sys.modules, "vllm", found)
    monkeypatch.setitem(sys.modules, "vllm.distributed", found)
    with pytest.raises(ImportError, match=r"needs vLLM 0\.33"):
        importlib.import_module("rlcore.compat.vllm")


def test_a_pickle_of_a_moved_class_opens_before_rlcore_is_imported():
    run_python("""
import pickle
classes = pickle.loads(b"(crlcore.train._checkpoint._load\\nCheckpoint\\ncrlcore.rollout._generation\\nUsage\\nt.")
import rlcore
assert classes[0] is rlcore.Checkpoint and "set_backs" in classes[1]._fields
""")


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
assert not {"megatron", "triton", "transformers", "torch._dynamo", "vllm"} & sys.modules.keys()
try:
    broadcast_tensor(None, 0)
except RuntimeError as error:
    assert "needs torch.distributed" in str(error)
else:
    sys.exit("no error")
""")
