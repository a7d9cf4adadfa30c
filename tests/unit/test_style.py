"""Rules for the library's source that ruff does not have."""

import ast
from collections import Counter

from tests.launch import ROOT

NODES = [(path, node) for path in (ROOT / "rlcore").rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]


def test_no_two_classes_have_one_name():
    names = Counter(node.name.lstrip("_") for _, node in NODES if isinstance(node, ast.ClassDef))
    assert names["ModelView"] == 1
    assert [name for name, count in names.items() if count > 1] == []


def test_no_if_hides_in_the_header_of_a_for():
    def has_if(header):
        return any(isinstance(node, ast.IfExp) or getattr(node, "ifs", None) for node in ast.walk(header))

    loops = [(path, node) for path, node in NODES if isinstance(node, ast.For | ast.comprehension)]
    assert loops
    assert [f"{path}:{loop.iter.lineno}" for path, loop in loops if has_if(loop.iter)] == []
