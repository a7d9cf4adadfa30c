"""What a checkpoint holds besides the weights, and so which of two can stand for the other."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from .._checks import warn_once
from . import _format1
from ._folder import list_checkpoints, saves_of_same_step
from ._manifest import read_manifest, read_plain

Contents = frozenset[str]  # of "optimizer", "scheduler" and "state"

_LARGER_THAN_NONE = 4096  # bytes, as `torch.save` writes it


def contents_of(checkpoint: Path) -> Contents:
    if _format1.is_format1(checkpoint):
        return frozenset({"optimizer", "state"})
    manifest = read_manifest(checkpoint)
    sizes = {name: size for name, (size, _) in manifest["files"].items()}
    holds = {
        "optimizer": manifest["optimizer"] is not None,
        "scheduler": manifest["scheduler"] is not None,
        "state": any(
            size > _LARGER_THAN_NONE or read_plain(checkpoint / name) is not None
            for name, size in sizes.items()
            if name.startswith("state-")
        ),
    }
    return frozenset(name for name, held in holds.items() if held)


def in_words(parts: Collection[str]) -> str:
    return " and ".join(sorted(parts))


def _has(checkpoint: Path, parts: Collection[str]) -> bool:
    try:
        return contents_of(checkpoint).issuperset(parts)
    except (ValueError, OSError):  # loading it would name the damage
        return False


def save_to_resume_from(newest: Path, needed: Collection[str]) -> Path:
    """A step may have been saved again with less. Of its saves, this is the last with all that is
    `needed` and, if possible, with a state.
    """
    saves = saves_of_same_step(newest)
    if len(saves) < 2:
        return newest
    contents_of(newest)  # raises if it is damaged, so that it is not passed over in silence
    for wanted in ({*needed, "state"}, needed):
        if found := [path for path in saves if _has(path, wanted)]:
            if found[-1] != newest:
                lacking = in_words(set(wanted) - contents_of(newest))
                warn_once(f"{newest} has no {lacking}, so the earlier {found[-1]} is loaded")
            return found[-1]
    return newest


def other_with(checkpoint: Path, part: str) -> Path | None:
    """The newest of the same run that has this part."""
    others = (entry.path for entry in reversed(list_checkpoints(checkpoint.parent)))
    return next((path for path in others if _has(path, [part])), None)
