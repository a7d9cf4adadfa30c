"""Checksums that show whether the ranks of one model replica were given the same batch."""

from __future__ import annotations

import numbers
import zlib
from collections import UserDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._distributed import as_bytes
from ._rows import Rows

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ELEMENTS_AT_ONCE = 1 << 22
_FEW = 8
_OPAQUE = "object"
_MIXER = -7046029254386353131  # 2^64 over the golden ratio


class FieldPrint(NamedTuple):
    shape: tuple[int, ...]
    row_checksums: np.ndarray


Fingerprint = dict[str, FieldPrint]


def row_checksums(value: Tensor) -> np.ndarray:
    """int64, one for each entry along the first dimension."""
    value = torch.view_as_real(value) if value.is_complex() else value
    words = value.detach().view(_INTEGERS[value.element_size()]).reshape(len(value), value.shape[1:].numel())
    places = torch.arange(1, words.shape[1] + 1, device=words.device) * _MIXER
    sums = []
    for part in words.split(max(1, _ELEMENTS_AT_ONCE // max(1, words.shape[1]))):
        mixed = (part + places) * _MIXER
        sums.append(((mixed ^ (mixed >> 29)) * _MIXER).sum(1))
    return torch.cat(sums).cpu().numpy()


def route_checksums(routes: Tensor) -> np.ndarray:
    """int64 [B, S]. Where it can, it reads four ids as one word."""
    by_token = routes.flatten(2).flatten(0, 1)
    words = by_token if by_token.shape[1] % 4 else by_token.view(torch.int64)
    return row_checksums(words).reshape(routes.shape[:2])


def _describe(value: Any, tensors: list[Tensor], parents: tuple[int, ...] = ()) -> str:
    """Plain data by its content, and other objects not at all: equal ones may differ in any attribute or address.

    The contents of tensors are left to the caller, in `tensors`.
    """
    if value is None or isinstance(value, str | bytes):
        return repr(value.item() if isinstance(value, np.generic) else value)
    if isinstance(value, numbers.Integral | np.bool_):
        return str(int(value))
    if isinstance(value, numbers.Real):
        return repr(float(value)).removesuffix(".0")
    if type(value) is Tensor and value.layout == torch.strided and not value.is_meta:
        tensors.append(value)
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return f"{value.dtype}{value.shape}{zlib.crc32(value.tobytes())}"
    if id(value) in parents:
        return "itself"
    parents += (id(value),)
    if isinstance(value, np.ndarray):
        return _describe(value.tolist(), tensors, parents)
    if isinstance(value, list | tuple):
        if len(value) > _FEW and set(map(type, value)) <= {int, float, bool}:  # such as token ids
            return str(zlib.crc32(np.array(value, np.float64).tobytes()))
        return _listing(_describe(item, tensors, parents) for item in value)
    if isinstance(value, set | frozenset):
        return _listing(sorted(_describe(item, [], parents) for item in value))
    if isinstance(value, dict | UserDict):
        items = sorted(((_describe(key, [], parents), item) for key, item in value.items()), key=lambda pair: pair[0])
        return _listing(f"{key}: {_describe(item, tensors, parents)}" for key, item in items if key != _OPAQUE)
    return _OPAQUE


def _listing(parts: Iterable[str]) -> str:
    return f"[{', '.join(parts)}]"


def _item_checksums(items: Sequence[Any]) -> np.ndarray:
    checksums = []
    tensors: dict[torch.device, list[tuple[int, Tensor]]] = {}
    for row, item in enumerate(items):
        found: list[Tensor] = []
        checksums.append(zlib.crc32(_describe(item, found).encode(errors="backslashreplace")))
        for tensor in found:
            tensors.setdefault(tensor.device, []).append((row, as_bytes(tensor)))
    for on_device in tensors.values():  # one wait for each device
        on_host = torch.cat([data for _, data in on_device]).cpu().split([len(data) for _, data in on_device])
        for (row, _), data in zip(on_device, on_host):
            checksums[row] = zlib.crc32(data.numpy().data, checksums[row])
    return np.array(checksums, np.int64)


def fingerprint(rows: Rows, *, with_lists: bool, routes: str | None = None) -> Fingerprint:
    """The shape and per-row checksums of each field. Lists that nothing will read count only by their length.

    The field that `routes` names counts as it will be replayed, whatever its form.
    """
    prints: Fingerprint = {}
    for name, value in rows.fields.items():
        if name in ("token_mask", "sample_mask", "attention_mask") and isinstance(value, Tensor):
            value = value.bool()
        if name == routes and rows.routes is not None:
            by_token = torch.from_numpy(route_checksums(rows.routes))
            prints[name] = FieldPrint(tuple(rows.routes.shape), row_checksums(by_token))
        elif isinstance(value, Tensor):
            prints[name] = FieldPrint(tuple(value.shape), row_checksums(value))
        else:
            prints[name] = FieldPrint((len(value),), _item_checksums(value if with_lists else ()))
    return prints


def first_difference(prints_by_rank: Mapping[int, Fingerprint]) -> str | None:
    """Says where the first rank that differs from the first of all does so."""
    (first_rank, first), *others = prints_by_rank.items()
    for rank, other in others:
        ranks = f"ranks {first_rank} and {rank} hold one model replica, but their batches differ"
        if names := first.keys() ^ other.keys():
            return f"{ranks}: only one has field {min(names)!r}"
        for name, ours in first.items():
            theirs = other[name]
            if ours.shape != theirs.shape or len(ours.row_checksums) != len(theirs.row_checksums):
                return f"{ranks}: field {name!r} is {list(ours.shape)} and {list(theirs.shape)}"
            if len(differing := np.flatnonzero(ours.row_checksums != theirs.row_checksums)):
                return f"{ranks} in field {name!r}, row {differing[0]}"
    return None
