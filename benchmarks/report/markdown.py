"""The text of the report."""

import collections
import platform
import shutil
import subprocess
import time
from importlib import metadata

import torch

import rlcore

from .. import results
from .journal import Item

_PACKAGES = ("torch", "triton", "megatron-core", "transformers", "transformer-engine", "liger-kernel", "pytest")
_LONGEST_DETAIL = 4000  # characters, from the end


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _cards() -> str:
    """From nvidia-smi, so that this process takes none of the card's memory."""
    if not torch.cuda.is_available():
        return "None. This is a rehearsal on a CPU at tiny sizes, and its times mean nothing."
    if shutil.which("nvidia-smi") is None:
        return torch.cuda.get_device_name()
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    return "; ".join(subprocess.run(query, capture_output=True, text=True).stdout.splitlines())


def header() -> str:
    facts = {
        "GPU, memory, driver": _cards(),
        "rlcore": f"{rlcore.__version__}, commit {results.commit() or 'unknown'}",
        "Python": platform.python_version(),
        "CUDA": torch.version.cuda,
        **{package: _version(package) for package in _PACKAGES},
    }
    rows = [{"Part": name, "Version": value} for name, value in facts.items()]
    return (
        f"# rlcore's GPU report, {time.strftime('%Y-%m-%d %H:%M %Z')}\n\n{table(rows)}\n"
        "In the tables of times, `ms` is the median, and `ratio` the median of a contender's time over the first's "
        "in the same round. `extra_mib` is the peak of memory beyond inputs and results.\n\n"
    )


def table(rows: list[dict[str, object]]) -> str:
    def cell(value: object) -> str:
        if isinstance(value, float):
            return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"
        return str(value)

    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [columns, ["---"] * len(columns), *([cell(row.get(name, "")) for name in columns] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def tally(items: list[Item]) -> str:
    counts = collections.Counter(item.outcome for item in items)
    unfinished = counts["waiting"] + counts["running"]
    return f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped, {unfinished} not run"


def section(stage: str, subject: str, items: list[Item], seconds: float) -> str:
    parts = [f"## {stage}\n", f"{subject} In {seconds:.0f} s: **{tally(items)}**.\n"]
    if not items:
        parts.append("It was stopped before it had listed its items.\n")
    skips = collections.Counter(item.detail for item in items if item.outcome == "skipped")
    if skips:
        parts.append(table([{"Skipped": count, "Reason": reason} for reason, count in skips.items()]))
    for item in items:
        if item.rows or item.outcome == "failed":
            parts.append(f"### {'FAILED: ' * (item.outcome == 'failed')}{item.name}\n")
        if item.rows:
            parts.append(table(item.rows))
        if item.outcome == "failed":
            parts.append(f"````text\n{item.detail[-_LONGEST_DETAIL:].strip()}\n````\n")
    if unfinished := [item.name for item in items if item.outcome in ("waiting", "running")]:
        parts += ["### Not run\n", "".join(f"- `{name}`\n" for name in unfinished)]
    return "\n".join(parts) + "\n"
