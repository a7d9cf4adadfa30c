"""A run's folder of checkpoints.

Each gets or loses its name in one rename, so a kill never leaves half of one.
"""

from __future__ import annotations

import re
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from .._files import StagedFolder
from ._manifest import MANIFEST

# A step that is saved again has a number after it until the older one is gone.
_WHOLE = re.compile(r"step-(?P<step>[0-9]{6,})(?:\.(?P<repeat>[0-9]+))?")
_LEFTOVER = re.compile(r"\.step-[0-9.]+\.(partial|deleted)")
_OWN_FILE = re.compile(rf"{MANIFEST}|(rank|state)-[0-9]+\.pt|tensors-[0-9]+\.(bin|json)")


class Listed(NamedTuple):
    step: int
    repeat: int
    path: Path


def list_checkpoints(folder: Path) -> list[Listed]:
    """Oldest first."""
    names = [_WHOLE.fullmatch(path.name) for path in folder.iterdir()] if folder.exists() else []
    return sorted(
        Listed(int(name["step"]), int(name["repeat"] or 0), folder / name[0])
        for name in names
        if name
    )


def is_one_checkpoint(folder: Path) -> bool:
    """Rather than a run's folder of them. The second file is format 1's."""
    return (folder / MANIFEST).exists() or (folder / "rank-0.pt").exists()


def find_checkpoint(folder: Path) -> Path | None:
    """The newest in a run's folder. If `folder` names one step, that step's last save."""
    if not is_one_checkpoint(folder) and (found := list_checkpoints(folder)):
        return found[-1].path
    if name := _WHOLE.fullmatch(folder.name):
        saves = [
            entry.path
            for entry in list_checkpoints(folder.parent)
            if entry.step == int(name["step"])
        ]
        if not saves:
            raise FileNotFoundError(f"there is no checkpoint {folder}")
        return folder if name["repeat"] else saves[-1]
    return folder if is_one_checkpoint(folder) else None


def staging(folder: Path, step: int) -> StagedFolder:
    return StagedFolder(folder / f".step-{step:06}.partial")


def remove_leftovers(folder: Path) -> None:
    """Of saves and deletions that were killed."""
    for path in folder.glob(".step-*"):
        if _LEFTOVER.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)


def free_name(folder: Path, step: int) -> Path:
    repeats = [entry.repeat + 1 for entry in list_checkpoints(folder) if entry.step == step]
    return folder / (f"step-{step:06}" + (f".{max(repeats)}" if repeats else ""))


def prune(folder: Path, keep: int | None, is_ours: Callable[[Path], bool]) -> None:
    """Leaves the last save of each of the newest `keep` steps, and all that is not ours."""
    *older, newest = list_checkpoints(folder)
    entries = [entry for entry in older if not entry.path.is_symlink() and is_ours(entry.path)] + [
        newest
    ]
    last_of_step = list({entry.step: entry for entry in entries}.values())
    kept = last_of_step[-keep:] if keep else last_of_step
    outdated = [entry.path for entry in entries if entry not in kept]
    for path in outdated:
        of_format_1 = [] if (path / MANIFEST).exists() else ["megatron"]
        names = [file.name for file in path.iterdir() if file.name not in of_format_1]
        if others := [name for name in names if not _OWN_FILE.fullmatch(name)]:
            warnings.warn(f"{path} is kept, because it also holds {others[0]}", stacklevel=1)
            continue
        shutil.rmtree(path.rename(folder / f".{path.name}.deleted"))
    if not (plain := folder / f"step-{newest.step:06}").exists():
        newest.path.rename(plain)
