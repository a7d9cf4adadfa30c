"""The report goes on past an item that fails, crashes or hangs. `make gpu-report` rehearses its real stages."""

import sys

import torch

from benchmarks.measure import Contender
from benchmarks.report import markdown
from benchmarks.report.journal import Journal
from benchmarks.report.supervisor import run_stage
from benchmarks.report.timing import race
from tests.launch import ROOT

WORKER = f"""
import os, pathlib, sys, time
sys.path.insert(0, {str(ROOT)!r})
from benchmarks.report.journal import Item, Journal

journal, names = Journal(pathlib.Path(sys.argv[1])), sys.argv[2:]
for name in sorted(journal.announce(names), key=names.index):
    journal.write(Item(name, "running"))
    if name == "crash":
        print("last words", flush=True)
        os._exit(3)
    if name == "hang":
        time.sleep(600)
    journal.write(Item(name, "passed", rows=[{{"contender": name, "ms": 1.5}}]))
"""


def stage_of(folder, names, stage_seconds, item_seconds):
    journal = Journal(folder / "journal")
    run_stage([sys.executable, "-c", WORKER, str(journal.path), *names], journal, stage_seconds, item_seconds)
    return {item.name: item for item in journal.items()}


def test_a_crash_and_a_hang_cost_only_their_own_items(tmp_path):
    items = stage_of(tmp_path, ["first", "crash", "second", "hang", "third"], 60, 2)
    assert [item.outcome for item in items.values()] == ["passed", "failed", "passed", "failed", "passed"]
    assert "status 3" in items["crash"].detail and "last words" in items["crash"].detail
    assert "without a result" in items["hang"].detail


def test_a_stage_that_runs_out_of_time_keeps_its_results_and_names_the_rest(tmp_path):
    items = stage_of(tmp_path, ["first", "hang", "last"], 2, 60)
    text = markdown.section("stage", "Subject.", list(items.values()), 2)
    assert "1 passed, 0 failed, 0 skipped, 2 not run" in text
    assert "| first | 1.5 |" in text and "- `hang`" in text and "- `last`" in text


def test_a_worker_that_cannot_start_is_a_failure(tmp_path):
    journal = Journal(tmp_path / "journal")
    run_stage([sys.executable, "-c", "import no_such_package"], journal, 60, 60)
    (item,) = journal.items()
    assert item.outcome == "failed" and "no_such_package" in item.detail


def test_a_contender_that_raises_or_disagrees_is_not_timed():
    runs = {"first": lambda: [torch.ones(3)], "raises": lambda: 1 / 0, "wrong": lambda: [torch.full((3,), 1.1)]}
    runs |= {"nan": lambda: [torch.full((3,), torch.nan)], "close": lambda: [torch.full((3,), 1.001)]}
    rows = {row["contender"]: row for row in race({name: Contender(run) for name, run in runs.items()}, 1, 0.01)}
    assert {name for name, row in rows.items() if "error" in row} == {"raises", "wrong", "nan"}
    assert "differs from that of first" in rows["wrong"]["error"] and rows["close"]["ms"] > 0
