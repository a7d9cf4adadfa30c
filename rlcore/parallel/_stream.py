"""A stream of bytes from one rank to others, in messages of bounded size.

Each is announced by its length.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor

from .._distributed import Group, wire_device
from .._memory import as_bytes

CONTROL_BYTES = 8
# Small writes share a message of this size; larger ones travel from where they lie.
_STAGING_BYTES = 4 << 20
_END = -1

Move = Callable[[Tensor], object]  # sends the tensor on the writer, and fills it on the readers


def memory_of(data: Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor.

    Going through numpy would stop its storage from ever being offloaded.
    """
    return memoryview((ctypes.c_char * data.nbytes).from_address(data.data_ptr())).cast("B")


class _Stream:
    def __init__(self, move: Move, group: Group, max_bytes: int) -> None:
        self._move, self.max_bytes = move, max_bytes
        self._wire = wire_device(group)
        self._staging = torch.empty(min(max_bytes, _STAGING_BYTES), dtype=torch.uint8, device="cpu")
        self._staged = memory_of(self._staging)

    def _is_small(self, data: Tensor) -> bool:
        return data.is_cpu and data.nbytes < len(self._staged)


class Writer(_Stream):
    _used = 0

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data).cast("B")
        while rest:
            count = min(len(rest), len(self._staged) - self._used)
            self._staged[self._used : self._used + count] = rest[:count]
            self._used, rest = self._used + count, rest[count:]
            if self._used == len(self._staged):
                self.flush()

    def write_tensor(self, data: Tensor) -> None:
        """`data` is contiguous."""
        if self._is_small(data):
            self.write(memory_of(data))
        elif data.nbytes:
            self.flush()
            for piece in as_bytes(data).split(self.max_bytes):
                self._send(piece)

    def close(self) -> None:
        self.flush()
        self._move(torch.tensor([_END], device=self._wire))

    def flush(self, at_least: int = 1) -> None:
        if self._used >= at_least:
            used, self._used = self._used, 0
            self._send(self._staging[:used])

    def _send(self, data: Tensor) -> None:
        # The copy comes first, so that running out of memory leaves no message half sent.
        data = data.to(self._wire)
        self._move(torch.tensor([len(data)], device=self._wire))
        self._move(data)


class Reader(_Stream):
    _position = _available = _announced = 0
    ended = False

    def read_into(self, target: memoryview) -> None:
        while target:
            if self._position == self._available:
                self._position, self._available = 0, self._next_length()
                self._receive(self._staging[: self._available])
            count = min(len(target), self._available - self._position)
            target[:count] = self._staged[self._position : self._position + count]
            self._position, target = self._position + count, target[count:]

    def read(self, count: int) -> bytearray:
        data = bytearray(count)
        self.read_into(memoryview(data))
        return data

    def read_tensor(self, data: Tensor) -> None:
        if self._is_small(data):
            self.read_into(memory_of(data))
        elif data.nbytes:
            for piece in as_bytes(data).split(self.max_bytes):
                self._next_length()
                self._receive(piece)

    def close(self) -> None:
        """Takes whatever the writer still sends, so that a reader that failed leaves nobody
        waiting.
        """
        try:
            while True:
                length = self._announced or self._next_length()
                self._receive(torch.empty(length, dtype=torch.uint8, device=self._wire))
        except EOFError:
            pass

    def _next_length(self) -> int:
        if not self.ended:
            control = torch.empty(1, dtype=torch.int64, device=self._wire)
            self._move(control)
            length = int(control)
            self.ended = length == _END
        if self.ended:
            raise EOFError("the source ended the stream early")
        self._announced = length
        return length

    def _receive(self, target: Tensor) -> None:
        landing = (
            target if target.device == self._wire else torch.empty_like(target, device=self._wire)
        )
        self._move(landing)
        self._announced = 0
        if landing is not target:
            target.copy_(landing)
