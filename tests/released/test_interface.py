"""Code and command lines written for a release still work. Later releases may add names and optional parameters."""

import dataclasses
import importlib
import inspect
import pkgutil
import subprocess
import sys

import pytest

import rlcore
from tests.launch import ROOT
from tests.ranks import run_ranks
from tests.released import interface
from tests.released.samples import FOLDERS, read_json

EXPORTS, SIGNATURES, FLAGS = (
    {f"{release} {key}": value for release in FOLDERS for key, value in read_json(release, name).items()}
    for name in ("exports", "signatures", "flags")
)
CALLABLES = [name for name, parameters in SIGNATURES.items() if parameters is not None]
ATTRIBUTES = [name for name, parameters in SIGNATURES.items() if parameters is None]


def without_release(key):
    return key.partition(" ")[2]


@pytest.mark.parametrize("key", EXPORTS)
def test_no_name_is_gone(key):
    module = without_release(key)
    assert set(EXPORTS[key]) <= set(interface.exports(module))
    assert all(hasattr(importlib.import_module(module), name) for name in EXPORTS[key])


@pytest.mark.parametrize("key", [key for key in EXPORTS if not key.endswith(("rlcore", "nemo"))])
def test_a_subpackage_exports_the_same_objects_as_rlcore(key):
    package = getattr(rlcore, without_release(key).removeprefix("rlcore."))
    for name in EXPORTS[key]:
        assert getattr(package, name) is getattr(rlcore, name)


# Each statement runs in a fork that has imported nothing of rlcore, since an import can hide what the next one lacks.
EACH_FIRST = """
import os, sys, torch
sys.pycache_prefix, sys.dont_write_bytecode = sys.argv[1], False  # so that only the first fork compiles
for statement in sys.argv[2:]:
    if os.fork() == 0:
        exec(statement)
        os._exit(0)
    if os.wait()[1]:
        sys.exit(f"failed: {statement}")
"""


def test_each_import_path_works_as_the_first_use_of_rlcore(tmp_path):
    statements = ["import rlcore; rlcore.compat"]
    for module, names in read_json("0.2.0", "exports").items():
        statements.append(f"from {module} import {', '.join(names)}")
        if module != "rlcore.compat.nemo":  # that one has to be imported
            statements.append("import rlcore; " + ", ".join(f"{module}.{name}" for name in names))
    command = [sys.executable, "-c", EACH_FIRST, tmp_path, *statements]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_an_attribute_is_still_there_and_is_no_method(name):
    path, _, attribute = without_release(name).rpartition(".")
    owner = pkgutil.resolve_name(path)
    fields = [field.name for field in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []
    assert attribute in fields or not inspect.isfunction(getattr(owner, attribute))


@pytest.mark.parametrize("name", CALLABLES)
def test_released_calls_still_mean_the_same(name):
    current = interface.parameters(pkgutil.resolve_name(without_release(name)))
    interface.assert_calls_mean_the_same(SIGNATURES[name], current)


def test_an_engine_with_only_the_released_methods_is_a_generation():
    class Engine:
        generate = submit = step = drain = sleep = wake = print

    rlcore.check_colocated(Engine())
    assert isinstance(Engine(), rlcore.Generation)


@pytest.fixture(scope="module")
def flags():
    return run_ranks(1, interface.flags, "0.2.0")[0]


@pytest.mark.parametrize("name", FLAGS)
def test_a_flag_takes_the_same_values_and_has_the_same_default(flags, name):
    released, current = dict(FLAGS[name]), dict(flags[without_release(name)])
    if name.startswith("0.1.0") and name.endswith(" --dtype") and current["default"] == "auto":
        current["default"] = "float32"  # what it means without CUDA, or the stored GRPO run would not resume
    choices, released_choices = current.pop("choices"), released.pop("choices")
    assert not choices or (released_choices and set(released_choices) <= set(choices))
    assert current == released


def test_new_flags_are_optional(flags):
    assert not [name for name, flag in flags.items() if flag["required"]]


def models_of_score_transformers():
    from transformers import AutoModelForCausalLM

    call = AutoModelForCausalLM, "from_pretrained", "score_transformers.py"
    return interface.first_argument(*call), interface.first_argument(*call, "another")


def test_score_transformers_takes_an_optional_model():
    assert run_ranks(1, models_of_score_transformers) == [("HuggingFaceTB/SmolLM2-135M-Instruct", "another")]
