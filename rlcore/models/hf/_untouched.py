"""The tensors of a multimodal checkpoint that are not the text model's, such as its vision tower.

No rank loads them. A save copies their bytes from the files that the model came from.
"""

from __future__ import annotations

import json
import math
import os
import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_BYTES_AT_ONCE = 1 << 24
_LENGTH_BYTES = 8  # a safetensors file begins with the length of its header


class _OpenFile:
    """Stays readable after its name has been deleted, or given to another file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._first_stamp = self._stamp()

    def __deepcopy__(self, _memo: object) -> _OpenFile:
        return self  # a copy would not keep the descriptor open

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_ctime_ns

    def may_have_changed(self) -> bool:
        return self._stamp() != self._first_stamp

    def read(self, start: int, size: int) -> Iterator[bytes]:
        for offset in range(start, start + size, _BYTES_AT_ONCE):
            yield os.pread(self._descriptor, min(_BYTES_AT_ONCE, start + size - offset), offset)


class UntouchedTensor(NamedTuple):
    name: str
    dtype: str  # as safetensors names it
    shape: list[int]
    file: _OpenFile
    start: int
    nbytes: int
    checksum: int

    def read(self) -> Iterator[bytes]:
        """Raises at the end if these were not the bytes that the file had at first."""
        checksum = 0
        for part in self.file.read(self.start, self.nbytes):
            checksum = zlib.crc32(part, checksum)
            yield part
        if checksum != self.checksum:
            raise OSError(f"{self.name!r} has been overwritten since the model was loaded")


def hold_untouched(names_by_file: Mapping[Path, Sequence[str]]) -> list[UntouchedTensor]:
    """The files stay open for as long as the result lives."""
    tensors = []
    for path, names in names_by_file.items():
        file = _OpenFile(path)
        length = int.from_bytes(b"".join(file.read(0, _LENGTH_BYTES)), "little")
        header = json.loads(b"".join(file.read(_LENGTH_BYTES, length)))
        for name in names:
            entry = header[name]
            first, last = entry["data_offsets"]
            start, size, checksum = _LENGTH_BYTES + length + first, last - first, 0
            for part in file.read(start, size):
                checksum = zlib.crc32(part, checksum)
            tensors.append(
                UntouchedTensor(name, entry["dtype"], entry["shape"], file, start, size, checksum)
            )
    # With the widest elements first, each tensor is aligned in the file that it goes to.
    return sorted(tensors, key=lambda tensor: -tensor.nbytes // max(1, math.prod(tensor.shape)))


def check_untouched(tensors: Sequence[UntouchedTensor] | None) -> None:
    """That a save on this rank will be able to copy them."""
    if tensors is None:
        raise ValueError(
            "only the job's first rank holds the tensors beside the text model, "
            "so a model whose groups leave that rank out cannot be saved"
        )
    for tensor in tensors:
        try:
            if tensor.file.may_have_changed():
                for _ in tensor.read():
                    pass
        except OSError as error:
            raise OSError(
                f"cannot copy the tensors beside the text model from {tensor.file.path}: {error}. "
                "Call save_checkpoint, load that into a model from an intact copy of the folder, "
                "and save from there"
            ) from error


def as_safetensors(tensors: Sequence[UntouchedTensor]) -> Iterator[bytes]:
    """The parts of a file that holds them."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in tensors:
        start, end = end, end + tensor.nbytes
        entries[tensor.name] = {
            "dtype": tensor.dtype,
            "shape": tensor.shape,
            "data_offsets": [start, end],
        }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % _LENGTH_BYTES)
    yield len(header).to_bytes(_LENGTH_BYTES, "little") + header
    for tensor in tensors:
        yield from tensor.read()
