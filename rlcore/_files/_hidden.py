"""The hidden folders of saves and deletions that are under way, or were killed.

A name such as `.step-000012.rlcore-<host>-<process>-<random>.partial` shows that rlcore made the
folder, and which process did. No two are alike, so a name never comes to mean another folder.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shutil
import socket
from pathlib import Path
from typing import NamedTuple

from .._hashing import digest

# Such a folder may hold the only copy of some files, so only a save that is whole deletes it.
HALF_PUBLISHED = ("publishing", "interrupted")

_NAME = re.compile(
    r"\.(?P<label>.+)\.rlcore-(?P<host>[0-9a-f]{16})-(?P<process>[0-9]{1,9})-[0-9a-f]{8}"
    r"\.(?P<state>partial|publishing|interrupted|deleted)"
)
# A writer on another host counts as dead once it has changed nothing for this many seconds. Should
# it be alive after all, it finds its folder gone, and raises.
_PATIENCE = {"partial": 600, "publishing": 60}


class Hidden(NamedTuple):
    path: Path
    label: str  # what is being saved
    state: str
    host: str
    process: int


def _this_host() -> str:
    """Containers may share a host's name, but then they number their processes differently."""
    namespace = Path("/proc/self/ns/pid")
    return f"{digest(socket.gethostname(), str(namespace.resolve().name)):016x}"


def hidden_path(folder: Path, label: str, state: str) -> Path:
    return folder / f".{label}.rlcore-{_this_host()}-{os.getpid()}-{secrets.token_hex(4)}.{state}"


def list_hidden(folder: Path) -> list[Hidden]:
    try:
        names = list(map(_NAME.fullmatch, os.listdir(folder)))
    except (FileNotFoundError, NotADirectoryError):  # another job may have just deleted it
        return []
    return [
        Hidden(folder / name[0], name["label"], name["state"], name["host"], int(name["process"]))
        for name in names
        if name
    ]


def is_abandoned(hidden: Hidden, own: Path) -> bool:
    """`own` is a folder of the caller's, by which it reads the file server's clock."""
    if hidden.state not in _PATIENCE:
        return True
    if hidden.host == _this_host() and _has_ended(hidden.process):
        return True
    os.utime(own)
    try:
        changed = max(path.stat().st_mtime for path in (hidden.path, *hidden.path.iterdir()))
    except OSError:  # its writer has just moved something
        return False
    return own.stat().st_mtime - changed > _PATIENCE[hidden.state]


def _has_ended(process: int) -> bool:
    try:
        os.kill(process, 0)  # sends nothing
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def remove_abandoned(folder: Path, own: Path) -> None:
    for hidden in list_hidden(folder):
        if hidden.state not in HALF_PUBLISHED and is_abandoned(hidden, own):
            with contextlib.suppress(OSError):  # it is gone already, or another user's
                delete_folder(hidden.path)


def delete_folder(path: Path, *, into: Path | None = None) -> None:
    """It loses its name first, so that nobody reads or publishes a part of it.

    It is moved into the folder `into` for that, and so stays if that folder is gone.
    """
    shutil.rmtree(
        path.rename(hidden_path(into or path.parent, "old", "deleted")), ignore_errors=True
    )
