"""Deletes the checkpoints that a new one has made needless."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from .._checks import warn_once
from .._files import delete_folder, list_hidden
from ._contents import Contents, contents_of, in_words
from ._folder import Listed, list_checkpoints, plain_name
from ._manifest import MANIFEST

_OWN_FILE = re.compile(rf"{MANIFEST}|(rank|state)-[0-9]+\.pt|tensors-[0-9]+\.(bin|json)")
_LEFTOVER_OF_0_2_0 = re.compile(r"\.step-[0-9.]+\.(partial|deleted)")
_STEP = re.compile(r"step-([0-9]+)")


def prune(new: Listed, keep: int | None, is_ours: Callable[[Path], bool]) -> None:
    """Another job may be pruning too, and a name may mean another save by the time it is used.

    So a checkpoint is deleted by moving it into the new one. That fails if the other job has
    replaced the new one, and then the pruning is left to that job. The newest always stays.
    """
    folder = new.path.parent
    for path in _outdated(new, keep, is_ours):
        with contextlib.suppress(FileNotFoundError):
            if foreign := _foreign_files(path):
                warnings.warn(f"{path} is kept, because it also holds {foreign[0]}", stacklevel=1)
            else:
                delete_folder(path, into=new.path)
    for hidden in list_hidden(folder):
        # Were its writer still alive, it would publish a step that is no longer the newest.
        if (step := _STEP.fullmatch(hidden.label)) and int(step[1]) < new.step:
            with contextlib.suppress(FileNotFoundError):
                delete_folder(hidden.path)

    same_step = [entry for entry in list_checkpoints(folder) if entry.step == new.step]
    if new.repeat and same_step == [new]:
        with contextlib.suppress(OSError):  # another job has been faster; either name loads
            new.path.rename(folder / plain_name(new.step))


def _outdated(new: Listed, keep: int | None, is_ours: Callable[[Path], bool]) -> Iterator[Path]:
    """All of ours before `new`, except the last save of each of the newest `keep` steps, and except
    one that holds more than any later one that stays.
    """
    try:
        kept: list[Contents] = [contents_of(new.path)]
    except (ValueError, OSError):  # another job has replaced it already
        return
    steps = {new.step}
    for entry in reversed(list_checkpoints(new.path.parent)):
        if entry >= new or entry.path.is_symlink() or not is_ours(entry.path):
            continue
        try:
            contents = contents_of(entry.path)
        except (ValueError, OSError):  # it is gone, or too damaged to tell
            continue
        if entry.step not in steps and (keep is None or len(steps) < keep):
            steps.add(entry.step)
        elif any(later >= contents for later in kept):
            yield entry.path
            continue
        else:
            lacking = in_words(contents - kept[0])
            warn_once(f"{entry.path} is kept, because the newest checkpoint has no {lacking}")
        kept.append(contents)


def _foreign_files(checkpoint: Path) -> list[str]:
    own = {hidden.path.name for hidden in list_hidden(checkpoint)}
    if not (checkpoint / MANIFEST).exists():
        own.add("megatron")  # of format 1
    names = (file.name for file in checkpoint.iterdir())
    return sorted(name for name in names if name not in own and not _OWN_FILE.fullmatch(name))


def remove_leftovers(folder: Path) -> None:
    """Of deletions that were killed, and of release 0.2.0's saves."""
    for entry in list_checkpoints(folder):
        with contextlib.suppress(OSError):
            for hidden in list_hidden(entry.path):
                if hidden.state == "deleted":
                    delete_folder(hidden.path)
    for path in folder.glob(".step-*"):
        with contextlib.suppress(OSError):
            if _LEFTOVER_OF_0_2_0.fullmatch(path.name) and not _foreign_files(path):
                delete_folder(path)
