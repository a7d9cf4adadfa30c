"""Runs the items of a stage that no earlier worker has started: python -m benchmarks.report.worker STAGE JOURNAL"""

import importlib
import os
import sys
import traceback
from pathlib import Path
from typing import Any

import pytest
import torch

import rlcore

from .journal import Item, Journal
from .stages import STAGES, Checks, Timings


def gpu_still_works() -> bool:
    """After an illegal access or a failed assertion in a kernel, every CUDA call raises."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


class Recorder:
    """A pytest plug-in that keeps the journal."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.item = Item("", "running")

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.journal.write(Item(report.nodeid, "failed", report.longreprtext))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        if not items:
            self.journal.write(Item("the choice of tests", "failed", "No test was selected."))
        waiting = self.journal.announce([item.nodeid for item in items])
        items[:] = [item for item in items if item.nodeid in waiting]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.journal.write(Item(nodeid, "running"))
        self.item = Item(nodeid, "passed")

    def pytest_runtest_logreport(self, report: Any) -> None:
        """Called for the set-up, the test and the tear-down."""
        if report.failed:
            self.item = Item(report.nodeid, "failed", report.longreprtext)
        elif report.skipped:
            _, _, reason = report.longrepr
            self.item = Item(report.nodeid, "skipped", reason.removeprefix("Skipped: "))

    def pytest_runtest_logfinish(self) -> None:
        self.journal.write(self.item)
        if not gpu_still_works():
            pytest.exit("the GPU has failed")


def run_checks(stage: Checks, journal: Journal) -> None:
    # Transformer Engine's float32 products, such as a router's, would otherwise round their inputs to TF32.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    choice = ["-m", "gpu"] if torch.cuda.is_available() else ["-m", "not gpu and not te", "-k", stage.rehearsal]
    options = ["--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    status = pytest.main([*stage.paths, *choice, *options], plugins=[Recorder(journal)])
    if status in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR):
        sys.exit(status)


def run_timings(stage: Timings, journal: Journal) -> None:
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    rlcore.init_distributed()
    items = importlib.import_module(f"benchmarks.report.{stage.module}").items()
    waiting = journal.announce(list(items))
    for name in filter(waiting.__contains__, items):
        journal.write(Item(name, "running"))
        try:
            rows = items[name]()
        except Exception:
            journal.write(Item(name, "failed", traceback.format_exc()))
            return  # the next item gets a fresh process, and all of the memory
        errors = [f"{row['contender']}:\n{row.pop('error')}" for row in rows if "error" in row]
        journal.write(Item(name, "failed" if errors else "passed", "\n".join(errors), rows))
        if not gpu_still_works():
            return


if __name__ == "__main__":
    chosen, log = STAGES[sys.argv[1]], Journal(Path(sys.argv[2]))
    if isinstance(chosen, Checks):
        run_checks(chosen, log)
    else:
        run_timings(chosen, log)
