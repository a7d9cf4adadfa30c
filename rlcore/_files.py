"""Files that must be whole or absent: they are written under a hidden name, and renamed once they
are on the disk.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from torch import Tensor

Seal = list[int]  # a file's size and CRC-32


class StagedFolder:
    """A hidden folder for the files of one save. Nothing in it is read until it is published.

    As a context manager it makes the folder, and afterwards removes what is left of it. Other ranks
    may `write` to the same path meanwhile.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._holds_the_only_copy = False

    def __enter__(self) -> Self:
        shutil.rmtree(self.path, ignore_errors=True)  # of a save that was killed
        self.path.mkdir(parents=True)
        return self

    def __exit__(self, *_error: object) -> None:
        if not self._holds_the_only_copy:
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

    def write_json(self, name: str, content: Any) -> None:
        self.write(name, [json.dumps(content, indent=2).encode()])

    def write_safetensors(self, name: str, tensors: dict[str, Tensor]) -> None:
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        path = self.path / name
        path.touch()
        usual_mode = path.stat().st_mode  # `save_file` would let only the owner read it
        try:
            save_file(tensors, path, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error
        with contextlib.suppress(OSError):  # not every file system has modes
            path.chmod(usual_mode)
        _sync(path)

    def publish_as(self, folder: Path) -> None:
        """In one rename, to a name that is free."""
        _sync(self.path)
        self.path.rename(folder)
        _sync(folder.parent)
        _sync(folder.absolute().parent.parent)  # the parent may be new too

    def publish_into(self, folder: Path, *, last: str, outdated: Iterable[str]) -> None:
        """File by file, beside whatever else the folder holds.

        `last` is the file without which the folder does not load. If it is among the `outdated`
        ones, which are deleted first, a folder that is caught halfway fails to load instead of
        mixing two saves.
        """
        self._holds_the_only_copy = True
        for name in sorted(outdated, key=lambda name: name != last):
            (folder / name).unlink(missing_ok=True)
        names = [
            file.relative_to(self.path).as_posix()
            for file in self.path.rglob("*")
            if file.is_file()
        ]
        for name in sorted(names, key=lambda name: name == last):
            (folder / name).parent.mkdir(exist_ok=True)
            (self.path / name).replace(folder / name)
        self._holds_the_only_copy = False
        _sync(folder)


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


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a path, not {type(path).__name__}")
    return Path(path).expanduser()


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json detects a BOM and UTF-16
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content
