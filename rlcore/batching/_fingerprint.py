"""Checksums that show whether the ranks of one model replica were given the same batch."""

from __future__ import annotations

import numbers
from collections import UserDict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._distributed import RankPair
from .._hashing import checksums_at, digest, row_checksums
from .._memory import as_bytes
from ._route_field import route_checksums
from ._rows import Rows

_FEW = 8
_OPAQUE = "object"


class FieldPrint(NamedTuple):
    shape: tuple[int, ...]
    row_checksums: np.ndarray


def _describe(value: Any, tensors: list[Tensor], parents: tuple[int, ...] = ()) -> str:
    """Plain data by its content, and other objects not at all: equal ones may differ in any
    attribute or address.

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
        return f"{value.dtype}{value.shape}{digest(value.tobytes())}"
    if id(value) in parents:
        return "itself"
    parents += (id(value),)
    if isinstance(value, np.ndarray):
        return _describe(value.tolist(), tensors, parents)
    if isinstance(value, list | tuple):
        if len(value) > _FEW and set(map(type, value)) <= {int, float, bool}:  # such as token ids
            return str(digest(np.array(value, np.float64)))
        return _listing(_describe(item, tensors, parents) for item in value)
    if isinstance(value, set | frozenset):
        return _listing(sorted(_describe(item, [], parents) for item in value))
    if isinstance(value, dict | UserDict):
        items = sorted(
            ((_describe(key, [], parents), item) for key, item in value.items()),
            key=lambda pair: pair[0],
        )
        return _listing(
            f"{key}: {_describe(item, tensors, parents)}" for key, item in items if key != _OPAQUE
        )
    return _OPAQUE


def _listing(parts: Iterable[str]) -> str:
    return f"[{', '.join(parts)}]"


def _item_checksums(items: Sequence[Any]) -> np.ndarray:
    checksums = []
    tensors: dict[torch.device, list[tuple[int, Tensor]]] = {}
    for row, item in enumerate(items):
        found: list[Tensor] = []
        checksums.append(digest(_describe(item, found)))
        for tensor in found:
            tensors.setdefault(tensor.device, []).append((row, as_bytes(tensor)))
    for on_device in tensors.values():  # one wait for each device
        on_host = (
            torch.cat([data for _, data in on_device])
            .cpu()
            .split([len(data) for _, data in on_device])
        )
        for (row, _), data in zip(on_device, on_host):
            checksums[row] = digest(str(checksums[row]), data.numpy())
    return np.array(checksums, np.uint64)


def fingerprint(
    rows: Rows, *, with_lists: bool, routes: str | None = None, scored_only: Collection[str] = ()
) -> dict[str, FieldPrint]:
    """The shape and per-row checksums of each field.

    Lists that nothing will read count only by their length.

    The field that `routes` names counts as it will be replayed, whatever its form. Those in
    `scored_only` count at the scored tokens alone.
    """
    prints: dict[str, FieldPrint] = {}
    for name, value in rows.fields.items():
        if name in ("token_mask", "sample_mask", "attention_mask") and isinstance(value, Tensor):
            value = value.bool()
        if name == routes and rows.routes is not None:
            by_token = torch.from_numpy(route_checksums(rows.routes))
            prints[name] = FieldPrint(tuple(rows.routes.shape), row_checksums(by_token))
        elif name in scored_only and rows.is_per_token(name):
            by_token = torch.from_numpy(checksums_at(value, rows.host_mask))
            prints[name] = FieldPrint(tuple(value.shape), row_checksums(by_token))
        elif isinstance(value, Tensor):
            prints[name] = FieldPrint(tuple(value.shape), row_checksums(value))
        else:
            prints[name] = FieldPrint((len(value),), _item_checksums(value if with_lists else ()))
    return prints


def same_batch(pair: RankPair) -> str | None:
    """The rule for comparing fingerprints. It says where the second differs from the first."""
    ranks = (
        f"ranks {pair.first_rank} and {pair.rank} hold one model replica, but their batches differ"
    )
    if names := pair.first.keys() ^ pair.value.keys():
        return f"{ranks}: only one has field {min(names)!r}"
    for name, ours in pair.first.items():
        theirs = pair.value[name]
        if ours.shape != theirs.shape or len(ours.row_checksums) != len(theirs.row_checksums):
            return f"{ranks}: field {name!r} is {list(ours.shape)} and {list(theirs.shape)}"
        if len(differing := np.flatnonzero(ours.row_checksums != theirs.row_checksums)):
            return f"{ranks} in field {name!r}, row {differing[0]}"
    return None
