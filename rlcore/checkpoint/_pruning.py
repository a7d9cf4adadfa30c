"""Deletes the checkpoints that a new one has made needless."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from .._checks import warn_once
from .._files import delete_folder, list_hidden, read_json
from ._contents import Contents, contents_of, in_words
from ._folder import Listed, list_checkpoints, plain_name
from ._manifest import MANIFEST

_OWN_FILE = re.compile(r"megatron|(rank|state)-[0-9]+\.pt|tensors-[0-9]+\.(bin|json)")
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
        newest = contents_of(new.path)
    except (ValueError, OSError):  # another job has replaced it already
        return
    steps = {new.step}  # the newest `keep`
    kept: list[tuple[int, Contents]] = [(new.step, newest)]
    for entry in reversed(list_checkpoints(new.path.parent)):
        if entry >= new or entry.path.is_symlink() or not is_ours(entry.path):
            continue
        try:
            contents = contents_of(entry.path)
        except (ValueError, OSError):  # it is gone, or too damaged to tell
            continue
        if keep is None or len(steps) < keep:
            steps.add(entry.step)
        # A step that stays keeps all its parts. Any later save can stand for a step that does not.
        later = [held for step, held in kept if step == entry.step or entry.step not in steps]
        if any(held >= contents for held in later):
            yield entry.path
            continue
        if later and (lacking := in_words(contents - newest)):
            warn_once(f"{entry.path} is kept, because the newest checkpoint has no {lacking}")
        kept.append((entry.step, contents))


def _foreign_files(checkpoint: Path) -> list[str]:
    names = {file.name for file in checkpoint.iterdir()}
    names -= {hidden.path.name for hidden in list_hidden(checkpoint)}
    if MANIFEST in names:
        return sorted(names - {MANIFEST, *read_json(checkpoint / MANIFEST)["files"]})
    # Format 1 and a save that was killed have no list of their files.
    return sorted(name for name in names if not _OWN_FILE.fullmatch(name))


def remove_leftovers(folder: Path) -> None:
    """Of deletions that were killed, and of release 0.2.0's saves."""
    for entry in list_checkpoints(folder):
        with contextlib.suppress(OSError):
            for hidden in list_hidden(entry.path):
                if hidden.state == "deleted":
                    delete_folder(hidden.path)
    for path in folder.glob(".step-*"):
        with contextlib.suppress(OSError, ValueError):
            if _LEFTOVER_OF_0_2_0.fullmatch(path.name) and not _foreign_files(path):
                delete_folder(path)
