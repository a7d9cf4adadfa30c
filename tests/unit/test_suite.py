"""What the tests share lives in helper modules, so that any test file can move, split or go by itself."""

import ast

from tests.launch import ROOT


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module or ''}.{alias.name}" for alias in node.names)


def test_no_module_imports_a_test_module():
    paths = list((ROOT / "tests").rglob("*.py"))
    test_modules = {path.stem for path in paths if path.stem.startswith("test_")}
    imports = [(str(path.relative_to(ROOT)), name) for path in paths for name in imported_names(path)]
    assert [(path, name) for path, name in imports if test_modules.intersection(name.split("."))] == []
