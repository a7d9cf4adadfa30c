"""Runs a stage in workers, one after another, until every item has had its turn or the time is up.

A fault on a GPU spoils the whole process, and a hung kernel cannot be interrupted. So a worker that meets either is
replaced, and the next one goes on with the following item.
"""

import contextlib
import os
import signal
import subprocess
import time

from .journal import Item, Journal

_POLL_SECONDS = 0.2
_OUTPUT_TAIL = 3000  # characters


def run_stage(command: list[str], journal: Journal, stage_seconds: float, item_seconds: float) -> None:
    deadline = time.monotonic() + stage_seconds
    waiting_before = None
    while time.monotonic() < deadline:
        trouble = _run_worker(command, journal, deadline, item_seconds)
        if time.monotonic() > deadline and not trouble:
            return  # what was running has not failed, and counts as not run
        waiting = len(journal.with_outcome("waiting"))
        if trouble and not journal.with_outcome("running"):
            journal.write(Item("the stage's process", "failed", trouble))
        for item in journal.with_outcome("running"):
            journal.write(Item(item.name, "failed", trouble or "The process left without a result."))
        if waiting in (0, waiting_before):
            return
        waiting_before = waiting


def _run_worker(command: list[str], journal: Journal, deadline: float, item_seconds: float) -> str | None:
    """Returns what went wrong, if anything."""
    log = journal.path.with_suffix(".log")
    with log.open("w") as output:
        worker = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        trouble = _watch(worker, journal, deadline, item_seconds)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)  # with the ranks and compilers that it started
        worker.wait()
    return trouble and f"{trouble} Its last output:\n{log.read_text(errors='replace')[-_OUTPUT_TAIL:]}"


def _watch(worker: subprocess.Popen, journal: Journal, deadline: float, item_seconds: float) -> str | None:
    written, progress = 0, time.monotonic()
    while worker.poll() is None:
        time.sleep(_POLL_SECONDS)
        now, size = time.monotonic(), journal.path.stat().st_size
        if size != written:
            written, progress = size, now
        if now > deadline:
            return None
        if now > progress + item_seconds:
            return f"The process was stopped after {item_seconds:.0f} s without a result."
    return f"The process ended with status {worker.returncode}." if worker.returncode else None
