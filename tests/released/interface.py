"""Describes public names, signatures and the examples' flags as plain data."""

import argparse
import dataclasses
import importlib
import inspect
from unittest import mock

from tests.launch import run_example

MODULES = [
    "rlcore",
    "rlcore.batching",
    "rlcore.compat.nemo",
    "rlcore.losses",
    "rlcore.models",
    "rlcore.ops",
    "rlcore.parallel",
    "rlcore.rollout",
    "rlcore.train",
]
EXAMPLES = {"0.1.0": ["grpo.py", "ppo.py", "score.py"]}
EXAMPLES["0.2.0"] = [*EXAMPLES["0.1.0"], "disaggregated.py", "tool_use.py"]


def exports(module):
    return sorted(importlib.import_module(module).__all__)


def parameters(function):
    """[name, kind, default] for each. The default is a repr, or None if there is none."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        name = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, parameter.name)
        default = None if parameter.default is parameter.empty else repr(parameter.default)
        described.append([name, parameter.kind.name, default])
    return described


def members(cls):
    """The public names that rlcore gives a class, rather than those it inherits from torch or Python."""
    own_classes = [base for base in cls.__mro__ if base.__module__.startswith("rlcore")]
    names = {name for base in own_classes for name in vars(base)}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    return sorted(name for name in names if name == "__call__" or not name.startswith("_"))


def instance_members(value):
    """By name, the parameters of each method and None for other members, those that `__init__` sets included."""
    names = {*members(type(value)), *(name for name in getattr(value, "__dict__", ()) if not name.startswith("_"))}
    names |= {name for name in ("__enter__", "__exit__", "__iter__", "__len__") if hasattr(value, name)}
    found = {name: getattr(value, name) for name in sorted(names)}
    return {name: parameters(member) if inspect.ismethod(member) else None for name, member in found.items()}


def signatures():
    """By dotted name, the parameters of each function, class and method, and None for other members."""
    described = {}
    for module in ("rlcore", "rlcore.compat.nemo"):
        for name in exports(module):
            value = getattr(importlib.import_module(module), name)
            is_protocol = getattr(value, "_is_protocol", False)
            described[f"{module}.{name}"] = None if is_protocol else parameters(value)
            for member in members(value) if inspect.isclass(value) else ():
                method = getattr(value, member, None)
                described[f"{module}.{name}.{member}"] = parameters(method) if inspect.isfunction(method) else None
    return described


def positional(parameters):
    return [name for name, kind, _ in parameters if "POSITIONAL" in kind]


def assert_calls_mean_the_same(released, current):
    """Both are what `parameters` returns."""
    defaults = {parameter: default for parameter, _, default in released}
    kept = [(parameter, kind) for parameter, kind, _ in current if parameter in defaults]
    assert kept == [(parameter, kind) for parameter, kind, _ in released], f"{released} has become {current}"
    assert positional(current)[: len(positional(released))] == positional(released), f"{released} has become {current}"
    for parameter, kind, default in current:
        if parameter not in defaults:
            assert default is not None or kind.startswith("VAR_"), f"the new parameter {parameter} is required"
        elif defaults[parameter] is not None:
            assert default == defaults[parameter], f"the default of {parameter} has changed"


def assert_has_members(value, released):
    """`released` is what `instance_members` returned."""
    for name, released_parameters in released.items():
        member = getattr(value, name)
        if released_parameters is None:
            assert not inspect.ismethod(member), f"{name} has become a method"
        else:
            assert_calls_mean_the_same(released_parameters, parameters(member))


class Intercepted(Exception):
    pass


def first_argument(owner, method, script, *arguments):
    """Runs an example until it calls a method, and returns that call's first argument."""

    def intercept(first, *_, **__):
        raise Intercepted(first)

    with mock.patch.object(owner, method, intercept):
        try:
            run_example(script, *arguments)
        except Intercepted as call:
            return call.args[0]
    raise AssertionError(f"{script} never called {method}")


def flags(release):
    """By "script --flag", what each flag takes and its default."""
    described = {}
    for script in EXAMPLES[release]:
        parser = first_argument(argparse.ArgumentParser, "parse_args", script)
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                described[f"{script} {flag}"] = {
                    "type": getattr(action.type, "__name__", None),
                    "nargs": action.nargs,
                    "const": action.const,
                    "required": action.required,
                    "choices": list(action.choices or ()),
                    "default": str(action.default),
                }
    return described
