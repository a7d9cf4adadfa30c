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
EXAMPLES = ["grpo.py", "ppo.py", "score.py"]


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


def flags():
    """By "script --flag", what each flag takes and its default."""
    described = {}
    for script in EXAMPLES:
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
