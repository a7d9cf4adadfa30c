"""Each way to install, into a new environment outside the checkout. Needs a package index."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.launch import ROOT, torchrun

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    # With no options, the wheel is built from the sdist.
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return folder


def install(folder, *arguments, **environment):
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    python = folder / "venv/bin/python"
    command = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
    command += ["--constraint", ROOT / "constraints.txt", *arguments]
    subprocess.run(command, check=True, cwd=folder, env=os.environ | environment)
    return python


@pytest.mark.parametrize("source", os.environ.get("RLCORE_INSTALL_SOURCES", "wheel").split())
def test_the_scoring_example_runs_on_the_native_back_end(dist, tmp_path, source):
    if source == "git":
        python = install(tmp_path, f"git+{ROOT.as_uri()}", "transformers")
    else:
        file = next(dist.glob("*.whl" if source == "wheel" else "*.tar.gz"))
        python = install(tmp_path, f"rlcore[hf] @ {file.as_uri()}")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    flags = ["--model", "HuggingFaceTB/SmolLM2-135M", "--pp", 2, "--steps", 1]
    output = torchrun("examples/score.py", *flags, python=python, cwd=tmp_path)
    assert "back end: native" in output
    shutil.rmtree(tmp_path / "venv")


def test_the_wheel_is_typed_and_licensed(dist):
    names = {name.rpartition("/")[2] for name in zipfile.ZipFile(next(dist.glob("*.whl"))).namelist()}
    assert {"py.typed", "LICENSE"} <= names


def test_without_a_compiler_there_is_one_warning(dist, tmp_path):
    target = tmp_path / "site"
    arguments = ["--no-deps", "--no-cache-dir", "--target", target, next(dist.glob("*.tar.gz"))]
    install(tmp_path, *arguments, CC="no-compiler", CXX="no-compiler")
    code = f"""
import rlcore, torch
assert rlcore.__file__.startswith({str(target)!r})
for _ in range(2):
    assert rlcore.token_logprobs(torch.zeros(1, 1), torch.tensor([0])).logprobs == 0
print(rlcore.default_backend("cpu"))
"""
    # Without `site`, this environment lends torch but not its own editable rlcore.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(target), sysconfig.get_path("purelib")])}
    command = [sys.executable, "-S", "-W", "always", "-c", code]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.stdout == "torch\n", result.stderr
    assert result.stderr.count("UserWarning: rlcore is using") == 1, result.stderr
