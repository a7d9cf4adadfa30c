"""Files that must be whole or absent: they are written under a hidden name, and renamed once they
are on the disk.
"""

from __future__ import annotations

import contextlib
import errno
import filecmp
import itertools
import json
import os
import secrets
import shutil
import time
import zlib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from .._checks import warn_once
from ._hidden import (
    HALF_PUBLISHED,
    delete_folder,
    hidden_path,
    is_abandoned,
    list_hidden,
    remove_abandoned,
)

Seal = list[int]  # a file's size and CRC-32

_SET_ASIDE = "replaced-by-rlcore"


def seal_of(path: Path) -> Seal:
    size = checksum = 0
    with path.open("rb") as file:
        while part := file.read(1 << 22):
            size += len(part)
            checksum = zlib.crc32(part, checksum)
    return [size, checksum]


class StagedFolder:
    """A hidden folder for the files of one save. Nothing in it is read until it is published.

    As a context manager it makes the folder, and afterwards removes what is left of it. Other ranks
    may `write` to the same path meanwhile.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._holds_the_only_copy = False

    @classmethod
    def within(cls, folder: Path, label: str) -> Self:
        """Under a name that no other save has."""
        return cls(hidden_path(folder, label, "partial"))

    def __enter__(self) -> Self:
        self.path.mkdir(parents=True)
        remove_abandoned(self.path.parent, self.path)  # they may be filling the disk
        return self

    def __exit__(self, *_error: object) -> None:
        if self._holds_the_only_copy:
            with contextlib.suppress(OSError):  # so that the next save need not wait for this one
                self.path.rename(self.path.with_suffix(".interrupted"))
        else:
            shutil.rmtree(self.path, ignore_errors=True)

    def write(self, name: str, parts: Iterable[Any]) -> Seal:
        """The parts are bytes or arrays of them."""
        path, size, checksum = self.path / name, 0, 0
        try:
            if "/" in name:
                path.parent.mkdir(exist_ok=True)
            with path.open("wb") as file:
                for part in parts:
                    size += file.write(part)
                    checksum = zlib.crc32(part, checksum)
            _sync(path)
        except OSError as error:
            raise OSError(f"cannot write {path}: {error.strerror or error}") from error
        return [size, checksum]

    def write_json(self, name: str, content: Any) -> Seal:
        return self.write(name, [json.dumps(content, indent=2).encode()])

    def write_safetensors(self, name: str, tensors: dict[str, Tensor], **metadata: str) -> int:
        """Returns the file's size."""
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        path = self.path / name
        path.touch()
        usual_mode = path.stat().st_mode  # `save_file` would let only the owner read it
        try:
            save_file(tensors, path, {"format": "pt"} | metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error
        with contextlib.suppress(OSError):  # not every file system has modes
            path.chmod(usual_mode)
        _sync(path)
        return path.stat().st_size

    def publish_as(self, folder: Path) -> bool:
        """In one rename. False if another writer has taken that name."""
        _sync(self.path)
        try:
            self.path.rename(folder)
        except OSError as error:
            if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
                return False
            raise
        _sync(folder.parent)
        _sync(folder.absolute().parent.parent)  # the parent may be new too
        return True

    def take_turn(self, folder: Path) -> None:
        """Waits until no other save is publishing into `folder`, and keeps others waiting from then
        on.

        Each save announces itself by its name, and then looks for others. Two that see each other
        both step back, for a random time.
        """
        while True:
            os.utime(self.path)
            self.path = self.path.rename(folder / self.path.with_suffix(".publishing").name)
            rivals = [
                other
                for other in list_hidden(folder)
                if other.state in HALF_PUBLISHED and other.path != self.path
            ]
            if all(is_abandoned(other, self.path) for other in rivals):
                break
            self.path = self.path.rename(self.path.with_suffix(".partial"))
            time.sleep(secrets.randbelow(100) / 1000)
        for other in rivals:  # one that has only stalled must move no further file
            with contextlib.suppress(OSError):
                other.path.rename(other.path.with_suffix(".interrupted"))

    def publish_into(
        self, folder: Path, *, last: str, own: Collection[str], outdated: Collection[str]
    ) -> None:
        """File by file, beside whatever else the folder holds. Call `take_turn` first.

        `outdated` are the files that must go, besides those that are replaced. Of both, only those
        in `own` are deleted, which the caller knows that rlcore wrote. The others are set aside.

        `last` is the file without which the folder does not load. If it is outdated, it goes first,
        so a folder that is caught halfway fails to load instead of mixing two saves.
        """
        names = [
            file.relative_to(self.path).as_posix()
            for file in self.path.rglob("*")
            if file.is_file()
        ]
        if last not in names:
            raise OSError(f"another job has taken {self.path} for abandoned")
        in_the_way = sorted(
            (name for name in {*outdated, *names} if os.path.lexists(folder / name)),
            key=lambda name: (name != last, name),
        )
        foreign = [name for name in in_the_way if name not in own]
        aside = _room_for(folder, foreign)
        if foreign:
            warn_once(
                f"{folder} held files that may be yours, or have changed since rlcore wrote them. "
                f"They are kept in {aside}: {', '.join(sorted(foreign))}"
            )

        self._holds_the_only_copy = True
        for name in in_the_way:
            if name in foreign:
                _move(folder / name, aside / name)
            elif name in outdated:
                (folder / name).unlink()
        for name in sorted(names, key=lambda name: name == last):
            _move(self.path / name, folder / name)
        self._holds_the_only_copy = False
        _sync(folder)
        for other in list_hidden(folder):
            if other.state == "interrupted":  # this save has taken its place
                with contextlib.suppress(OSError):
                    delete_folder(other.path)


def _room_for(folder: Path, names: list[str]) -> Path:
    """The first folder for files that are set aside in which these would replace nothing else."""

    def fits(name: str, aside: Path) -> bool:
        if not os.path.lexists(aside / name):
            return not os.path.lexists(aside) or aside.is_dir()
        both_are_files = (folder / name).is_file() and (aside / name).is_file()
        return both_are_files and filecmp.cmp(folder / name, aside / name, shallow=False)

    # Beside the folder, they are not uploaded with it, and relative links still lead somewhere.
    place = folder.resolve()
    is_movable = os.access(place.parent, os.W_OK) and not place.is_mount()
    first = f"{place}.{_SET_ASIDE}" if is_movable else f"{place}/{_SET_ASIDE}"
    suffixes = itertools.chain([""], map("-{}".format, itertools.count(2)))
    candidates = (Path(first + suffix) for suffix in suffixes)
    return next(aside for aside in candidates if all(fits(name, aside) for name in names))


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        shutil.move(source, target)  # out of a folder that is mounted on its own


def _sync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Not every folder can be synced.
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP, errno.EACCES)):
            raise
