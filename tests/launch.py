"""Starts scripts under torchrun, or in a rank that is already running."""

import contextlib
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parent.parent


@contextlib.contextmanager
def launched(*arguments, python=sys.executable, cwd=ROOT):
    """Yields the process of a two-rank job, and afterwards kills whatever is left of it."""
    import psutil  # here, since the GPU report collects tests that import this module

    command = [python, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=cwd, env=environment, **output) as job:
        try:
            yield job
        finally:
            if job.poll() is None:
                for process in [*psutil.Process(job.pid).children(recursive=True), job]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()


def torchrun(*arguments, succeeds=True, **options):
    with launched(*arguments, **options) as job:
        output, _ = job.communicate(timeout=280)
    assert (job.returncode == 0) == succeeds, output
    return output


def run_example(script, *arguments):
    """Runs an example as the main program of this process, which should be a rank that ends afterwards."""
    path = ROOT / "examples" / script
    with (
        mock.patch.object(sys, "path", [str(path.parent), *sys.path]),
        mock.patch.object(sys, "argv", [str(path), *map(str, arguments)]),
    ):
        runpy.run_path(str(path), run_name="__main__")


def blocks_of(page, language):
    """The fenced blocks of a page of the manual."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def code_of(page):
    return blocks_of(page, "python")
