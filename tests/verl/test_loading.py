"""How the variable turns the plug-in on, each case in a new interpreter."""

import os
import subprocess
import sys

from tests.launch import blocks_of, code_of

CHOOSE = """
from verl.workers.engine import EngineRegistry
engines = [EngineRegistry.get_engine_cls(kind, "megatron") for kind in ("language_model", "value_model")]
print(*(engine.__module__ for engine in engines))
"""


def python(code, vendor="rlcore"):
    environment = os.environ | {"VERL_ENGINE_VENDOR": vendor, "VERL_ENGINE_DEVICE": "cuda"}
    command = [sys.executable, "-W", "ignore", "-c", code]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)


def test_without_the_variable_nothing_changes():
    result = python(CHOOSE + "import sys; print(*sorted(x for x in sys.modules if x.startswith('rlcore')))", "")
    engines, modules = result.stdout.splitlines()[-2:]
    assert engines.split() == ["verl.workers.engine.megatron.transformer_impl"] * 2
    assert modules.split() == ["rlcore", "rlcore._forwarding", "rlcore.compat", "rlcore.compat.verl"]


def test_the_engines_load_only_where_verls_own_do():
    (check,), printed = code_of("docs/guides/verl.md"), blocks_of("docs/guides/verl.md", "text")[0]
    result = python(f"import sys, verl; assert 'megatron' not in sys.modules\n{check}{CHOOSE}")
    assert result.stdout.split()[-3:] == [printed.strip(), *["rlcore.compat.verl._engine"] * 2], result.stderr
    assert "rlcore" not in result.stderr


def test_another_version_and_a_failure_to_load_are_heard():
    result = python(f"""
import importlib, os, sys
os.environ["VERL_USE_EXTERNAL_PLUGINS"] = "none"
import verl
verl.__version__ = "9.9"
importlib.import_module("rlcore.compat.verl")
sys.modules["rlcore.train"] = None
{CHOOSE}
engines[0]()
""")
    assert "tested with verl 0.9.1, but this is verl 9.9" in result.stderr
    assert "VERL_ENGINE_VENDOR=rlcore is set, but rlcore's plug-in cannot load" in result.stderr
    assert "rlcore.train" in result.stderr.splitlines()[-1]
    assert result.returncode == 1
