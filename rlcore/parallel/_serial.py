"""Lists of Python objects over a stream.

Tensors and arrays travel beside the pickle, never inside it.

The stream is a series of records, each a piece of pickle, a tensor or an array. The data of a
tensor goes out while it is being pickled, and so arrives before the pickle that refers to it.
"""

from __future__ import annotations

import gc
import io
import pickle
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._distributed import own_device
from .._memory import empty_large, is_offloaded
from ._stream import Reader, Writer
from ._tensor import DEVICE_TYPES, DTYPES, OFFLOADED, is_dense

# A pickler remembers every object it has seen, which would grow with the list.
_ITEMS_PER_PICKLE = 256
# This much is sent at once, so that readers unpickle while the writer pickles.
_EARLY_BYTES = 256 << 10
_PICKLE, _TENSOR, _ARRAY = range(3)
# Kind, dtype, device type, requires_grad, and a count of bytes or dimensions.
_RECORD = struct.Struct("<BBB?q")
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}


def _next_buffer() -> Any:
    """Stands in the pickle for the next tensor or array record.

    `_Unpickler` substitutes the real thing.
    """
    raise pickle.UnpicklingError("this pickle refers to data outside it")


def _with_attributes(
    data: Tensor, kind: type, requires_grad: bool, attributes: dict[str, Any]
) -> Tensor:
    tensor = data.requires_grad_(requires_grad) if kind is Tensor else kind(data, requires_grad)
    vars(tensor).update(attributes)
    return tensor


def _pieces(data: Tensor, max_bytes: int) -> Iterator[Tensor]:
    """Slices that cover `data` in order, each small enough to copy."""
    if data.nbytes <= max_bytes or data.ndim == 0:
        yield data
    elif data[0].nbytes > max_bytes:
        for row in data:
            yield from _pieces(row, max_bytes)
    else:
        yield from data.split(max_bytes // data[0].nbytes)


class _Pickler(pickle.Pickler):
    def __init__(self, stream: Writer) -> None:
        super().__init__(_PickleRecords(stream), protocol=5)
        self._stream = stream

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and not value.__dict__ and is_dense(value):
            if is_offloaded(value):  # by a framework that leaves its tensors unguarded
                raise RuntimeError(OFFLOADED)
            codes = (
                _DTYPE_CODES[value.dtype],
                DEVICE_TYPES.index(value.device.type),
                value.requires_grad,
            )
            self._stream.write(
                _RECORD.pack(_TENSOR, *codes, value.ndim)
                + struct.pack(f"<{value.ndim}q", *value.shape)
            )
            for piece in _pieces(value.detach(), self._stream.max_bytes):
                self._stream.write_tensor(piece.resolve_conj().resolve_neg().contiguous())
        elif type(value) in (Tensor, torch.nn.Parameter) and is_dense(value):
            return _with_attributes, (value.detach(), type(value), value.requires_grad, vars(value))
        elif type(value) is np.ndarray and not value.dtype.hasobject and value.nbytes:
            description = pickle.dumps((value.shape, value.dtype))
            self._stream.write(_RECORD.pack(_ARRAY, 0, 0, False, len(description)) + description)
            step = max(1, self._stream.max_bytes // value.itemsize)
            flat = value.reshape(-1) if value.flags.c_contiguous else value.flat
            for start in range(0, value.size, step):
                self._stream.write(flat[start : start + step].view(np.uint8).data)
        else:
            return NotImplemented
        return _next_buffer, ()


class _PickleRecords:
    def __init__(self, stream: Writer) -> None:
        self._stream = stream

    def write(self, data: Any) -> None:
        self._stream.write(_RECORD.pack(_PICKLE, 0, 0, False, memoryview(data).nbytes))
        self._stream.write(data)


class _Records(io.RawIOBase):
    """The pickle as a file. Tensors and arrays met on the way wait in `buffers`."""

    def __init__(self, stream: Reader) -> None:
        self._stream, self._left = stream, 0
        self.buffers: deque[Any] = deque()

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        while not self._left:
            self._read_record()
        count = min(self._left, len(target))
        self._stream.read_into(memoryview(target)[:count])
        self._left -= count
        return count

    def _read_record(self) -> None:
        stream = self._stream
        kind, dtype, device_type, requires_grad, count = _RECORD.unpack(stream.read(_RECORD.size))
        if kind == _PICKLE:
            self._left = count
        elif kind == _TENSOR:
            shape = struct.unpack(f"<{count}q", stream.read(8 * count))
            tensor = empty_large(shape, DTYPES[dtype], own_device(DEVICE_TYPES[device_type]))
            for piece in _pieces(tensor, stream.max_bytes):
                stream.read_tensor(piece)
            self.buffers.append(tensor.requires_grad_() if requires_grad else tensor)
        else:
            array = np.empty(*pickle.loads(stream.read(count)))
            stream.read_into(array.reshape(-1).view(np.uint8).data)
            self.buffers.append(array)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BufferedReader[Any]) -> None:
        super().__init__(file)
        self._buffers = file.raw.buffers

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._buffers.popleft if found is _next_buffer else found


def write_items(items: Sequence[Any], stream: Writer) -> None:
    stream.write(struct.pack("<q", len(items)))
    for start in range(0, len(items), _ITEMS_PER_PICKLE):
        try:
            _Pickler(stream).dump(list(items[start : start + _ITEMS_PER_PICKLE]))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(f"an object cannot be pickled: {error}") from error
        stream.flush(at_least=_EARLY_BYTES)


def read_items(stream: Reader) -> list[Any]:
    (count,) = struct.unpack("<q", stream.read(8))
    file = io.BufferedReader(_Records(stream), 64 << 10)
    items: list[Any] = []
    collecting = gc.isenabled()
    # The collector would take half of the time, searching the new objects again and again.
    gc.disable()
    try:
        while len(items) < count:
            items += _Unpickler(file).load()
    finally:
        if collecting:
            gc.enable()
    return items
