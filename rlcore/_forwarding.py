"""Names that are imported on first use.

That keeps released import paths working without importing upwards.
"""

import importlib
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any


def forwarding(module: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A `__getattr__` for `module`.

    `homes` gives, for each name, the module of rlcore's that has it.
    """

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"rlcore.{homes[name]}"), name)

    return get


def keep_module(old_name: str, homes: Mapping[str, str]) -> None:
    """A pickle names the module of each class, so a module that has moved stays importable for
    those classes.
    """
    name = f"rlcore.{old_name}"
    while name not in sys.modules:  # and so do its parents
        module = sys.modules[name] = types.ModuleType(name)
        vars(module)["__getattr__"] = forwarding(name, homes)
        name = name.rpartition(".")[0]
