"""A run's folder of checkpoints.

Each gets or loses its name in one rename, so a kill never leaves half of one.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from .._files import StagedFolder
from ._manifest import MANIFEST

# A step that is saved again has a number after it until the older one is gone.
_WHOLE = re.compile(r"step-(?P<step>[0-9]{6,})(?:\.(?P<repeat>[0-9]+))?")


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
        if not (saves := saves_of_same_step(folder)):
            raise FileNotFoundError(f"there is no checkpoint {folder}")
        return folder if name["repeat"] else saves[-1]
    return folder if is_one_checkpoint(folder) else None


def saves_of_same_step(checkpoint: Path) -> list[Path]:
    """Oldest first."""
    name = _WHOLE.fullmatch(checkpoint.name)
    if name is None:
        return []
    step = int(name["step"])
    return [entry.path for entry in list_checkpoints(checkpoint.parent) if entry.step == step]


def plain_name(step: int) -> str:
    return f"step-{step:06}"


def publish(staged: StagedFolder, folder: Path, step: int) -> Listed:
    """Under the first name that sorts after all other saves of this step."""
    earlier = [entry.repeat for entry in list_checkpoints(folder) if entry.step == step]
    repeat = max(earlier, default=-1) + 1
    while True:
        path = folder / (f"{plain_name(step)}.{repeat}" if repeat else plain_name(step))
        if staged.publish_as(path):
            return Listed(step, repeat, path)
        repeat += 1
