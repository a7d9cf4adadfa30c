"""Acts on other people's modules as they are imported."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


def after_import(matches: Callable[[str], bool], action: Callable[[ModuleType], None]) -> None:
    """Calls `action` on each module whose name `matches`: now if it is there, or once it is."""
    for name, module in list(sys.modules.items()):
        if matches(name) and module is not None:
            action(module)
    sys.meta_path.insert(0, _Finder(matches, action))


@dataclass
class _Finder:
    matches: Callable[[str], bool]
    action: Callable[[ModuleType], None]

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if self.matches(name) else None
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self.action(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
