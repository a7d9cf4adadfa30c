"""Checks and times rlcore on one GPU, or rehearses that on a CPU. It installs and downloads nothing."""

import argparse
import importlib.util
import math
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from .journal import Journal
from .stages import STAGES
from .supervisor import run_stage

NEEDED = ("torch", "megatron", "transformers", "pytest")
STAGE_SECONDS = 8 * 60
ITEM_SECONDS = 200  # the slowest compiles a model's layers


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(STAGES)}; by default all")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path(time.strftime("runs/gpu-report-%Y%m%d-%H%M%S.md")),
        help="the Markdown file; one that exists is added to",
    )
    parser.add_argument("--minutes", type=float, default=math.inf, help="a time limit that the stages share evenly")
    args = parser.parse_args()
    if unknown := set(args.stages) - STAGES.keys():
        parser.error(f"unknown stage {min(unknown)}; choose from {', '.join(STAGES)}")
    if not args.minutes > 0:
        parser.error("--minutes must be positive")
    if args.output.is_dir():
        parser.error(f"--output names the folder {args.output}; name a file in it")
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        parser.error(f"{sys.executable} lacks {', '.join(missing)}; name another with PYTHON=")
    deadline = time.monotonic() + 60 * args.minutes
    from . import markdown  # which imports torch

    # Workers have process groups of their own, so a signal to this one has to unwind it to reach them.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    args.output.parent.mkdir(parents=True, exist_ok=True)
    clean = True
    with tempfile.TemporaryDirectory() as workspace, args.output.open("a", buffering=1) as report:
        # Whatever a killed worker leaves behind goes with the workspace.
        os.environ.update(TMPDIR=workspace, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
        print(f"Writing {args.output}", flush=True)
        report.write(markdown.header())
        stages = list(dict.fromkeys(args.stages or STAGES))
        for done, stage in enumerate(stages):
            journal, began = Journal(Path(workspace, f"{stage}.jsonl")), time.monotonic()
            command = [sys.executable, "-m", "benchmarks.report.worker", stage, str(journal.path)]
            share = (deadline - began) / (len(stages) - done)
            try:
                run_stage(command, journal, min(share, STAGE_SECONDS), ITEM_SECONDS)
            finally:
                items, seconds = journal.items(), time.monotonic() - began
                report.write(markdown.section(stage, STAGES[stage].subject, items, seconds))
                print(f"{stage}: {markdown.tally(items)}, in {seconds:.0f} s", flush=True)
            clean &= bool(items) and all(item.outcome in ("passed", "skipped") for item in items)
    return 0 if clean else 1


sys.exit(main())
