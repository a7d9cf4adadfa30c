"""The one file of results. Suites may be run apart, so each records its own machine and commit."""

import json
import subprocess
from pathlib import Path
from typing import Any

FORMAT = 2  # 1 is a single suite's file
COMMITTED = Path("benchmarks/results.json")
Suites = dict[str, dict[str, Any]]  # name: {"commit", "machine", "rows"}


def commit() -> str | None:
    """With "-dirty" if tracked code has changed since, and None outside a checkout."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], text=True, stderr=subprocess.DEVNULL).strip()

    try:
        changes = git("status", "--porcelain", "--untracked-files=no", "rlcore", "examples", "benchmarks/*.py")
        return git("rev-parse", "--short", "HEAD") + ("-dirty" if changes else "")
    except (OSError, subprocess.CalledProcessError):
        return None


def load(path: Path = COMMITTED) -> Suites:
    if not path.exists():
        return {}
    results = json.loads(path.read_text())
    if results["format"] != FORMAT:
        raise ValueError(f"{path} has format {results['format']}, not {FORMAT}")
    return results["suites"]


def _rounded(value: object) -> object:
    return float(f"{value:.4g}") if isinstance(value, float) else value


def save(suites: Suites, path: Path) -> None:
    """One line per row, with four significant digits, so that two runs can be diffed."""
    entries = []
    for name, suite in suites.items():
        rows = [json.dumps({key: _rounded(value) for key, value in row.items()}) for row in suite["rows"]]
        fields = [f'  "{key}": {json.dumps(suite[key])},' for key in ("commit", "machine")]
        lines = [f' "{name}": {{', *fields, '  "rows": [', ",\n".join(f"   {row}" for row in rows), " ]}"]
        entries.append("\n".join(lines))
    path.write_text(f'{{"format": {FORMAT}, "suites": {{\n' + ",\n".join(entries) + "\n}}\n")
