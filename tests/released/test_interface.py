"""Code and command lines written for rlcore 0.1.0 still work. Later releases may add names and optional parameters."""

import dataclasses
import importlib
import inspect
import json
import pkgutil

import pytest

import rlcore
from tests.ranks import run_ranks
from tests.released import interface
from tests.released.samples import STORED

EXPORTS, SIGNATURES, FLAGS = (
    json.loads((STORED / f"{name}.json").read_text()) for name in ("exports", "signatures", "flags")
)
CALLABLES = [name for name, parameters in SIGNATURES.items() if parameters is not None]
ATTRIBUTES = [name for name, parameters in SIGNATURES.items() if parameters is None]


@pytest.mark.parametrize("module", EXPORTS)
def test_no_name_is_gone(module):
    assert set(EXPORTS[module]) <= set(interface.exports(module))
    assert all(hasattr(importlib.import_module(module), name) for name in EXPORTS[module])


@pytest.mark.parametrize("module", [module for module in EXPORTS if module not in ("rlcore", "rlcore.compat.nemo")])
def test_a_subpackage_exports_the_same_objects_as_rlcore(module):
    package = getattr(rlcore, module.removeprefix("rlcore."))
    for name in EXPORTS[module]:
        assert getattr(package, name) is getattr(rlcore, name)


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_an_attribute_is_still_there_and_is_no_method(name):
    path, _, attribute = name.rpartition(".")
    owner = pkgutil.resolve_name(path)
    fields = [field.name for field in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []
    assert attribute in fields or not inspect.isfunction(getattr(owner, attribute))


def positional(parameters):
    return [name for name, kind, _ in parameters if "POSITIONAL" in kind]


@pytest.mark.parametrize("name", CALLABLES)
def test_released_calls_still_mean_the_same(name):
    released, current = SIGNATURES[name], interface.parameters(pkgutil.resolve_name(name))
    defaults = {parameter: default for parameter, _, default in released}

    kept = [(parameter, kind) for parameter, kind, _ in current if parameter in defaults]
    assert kept == [(parameter, kind) for parameter, kind, _ in released]
    assert positional(current)[: len(positional(released))] == positional(released)
    for parameter, kind, default in current:
        if parameter not in defaults:
            assert default is not None or kind.startswith("VAR_"), f"the new parameter {parameter} is required"
        elif defaults[parameter] is not None:
            assert default == defaults[parameter], f"the default of {parameter} has changed"


def test_an_engine_with_only_the_released_methods_is_a_generation():
    class Engine:
        generate = submit = step = drain = sleep = wake = print

    rlcore.check_colocated(Engine())
    assert isinstance(Engine(), rlcore.Generation)


@pytest.fixture(scope="module")
def flags():
    return run_ranks(1, interface.flags)[0]


@pytest.mark.parametrize("name", FLAGS)
def test_a_flag_takes_the_same_values_and_has_the_same_default(flags, name):
    released, current = dict(FLAGS[name]), dict(flags[name])
    if name.endswith(" --dtype") and current["default"] == "auto":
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
