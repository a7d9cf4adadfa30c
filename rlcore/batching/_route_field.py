"""Reads and checks the experts that a sampler's tokens went to, in any of the forms that samplers
give.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._checks import warn_once
from .._hashing import row_checksums

ROUTE_DTYPE = torch.int16
_IDS_AT_ONCE = 1 << 21


class RouteField(NamedTuple):
    """Which field holds routes, and what the model expects of them."""

    name: str
    is_named: bool  # by the caller. Otherwise the field may be absent, or hold something else.
    layers: int
    moe_layers: list[int]  # counted from 0
    experts: int
    k: int


def read_routes(
    field: RouteField,
    value: Any,
    starts: np.ndarray,
    lengths: np.ndarray,
    width: int,
    *,
    with_last: bool,
) -> Tensor | None:
    """[B, S, MoE layers, k] with rows from column 0, and each token's experts in rising order.

    Padding gets -1. So does a row's last token, which predicts nothing, unless `with_last` and it
    has an entry. `starts` are the rows' first columns in the batch.
    Returns None if `value` holds no routes. Waits for the device once.
    """
    in_columns = isinstance(value, Tensor) or (
        isinstance(value, np.ndarray) and value.dtype != object
    )
    if not in_columns and all(row is None for row in value):
        return None
    arrays = [_as_array(row) for row in value]
    found = [array for array in arrays if array is not None and array.ndim == 3]
    if not found and not field.is_named:
        warn_once(
            f"field {field.name!r} is not replayed, since it does not hold integers [B, S, layers, "
            "k]; "
            "if it is meant for something else, pass routes=None"
        )
        return None

    # 1. Find each row's entries, and narrow them. Ids out of range stay so.
    device = found[0].device if found else torch.device("cpu")
    routes = torch.full(
        (len(arrays), width, len(field.moe_layers), field.k), -1, dtype=ROUTE_DTYPE, device=device
    )
    moe_layers = torch.tensor(field.moe_layers, device=device)
    given: dict[int, Tensor] = {}
    for row, (array, start, length) in enumerate(zip(arrays, starts.tolist(), lengths.tolist())):
        if not in_columns and (
            value[row] is None or (length <= 1 and array is not None and not array.numel())
        ):
            continue
        array = _check_shape(field, row, array)
        first = _first_entry(field, row, len(array), start, length, width, in_columns)
        ids = given[row] = array[first : first + (length if with_last else max(0, length - 1))].to(
            device
        )
        if not ids.dtype.is_signed or ids.element_size() == 1:
            ids = ids.to(ROUTE_DTYPE if ids.element_size() == 1 else torch.int64)
        if ids.shape[1] != len(moe_layers):  # what dense layers hold does not matter
            ids = ids.index_select(1, moe_layers)
        routes[row, : len(ids)] = ids.clamp(-2, field.experts)

    # 2. In order, equal sets look alike, and a fault shows at the ends or between neighbours.
    parts = routes.view(-1, field.k).split(_IDS_AT_ONCE // field.k)
    bad = torch.cat([_sort_and_check(part, field.experts) for part in parts]).view(routes.shape[:3])
    if bad.any():
        row, token, layer = map(int, np.unravel_index(int(bad.byte().argmax()), bad.shape))
        layer = layer if given[row].shape[1] == len(moe_layers) else field.moe_layers[layer]
        entry = given[row][token, layer].tolist()
        where = f"row {row}, token {token + starts[row]}, layer {layer}"
        raise ValueError(
            f"field {field.name!r} has {entry} at {where}, "
            f"{_fault(entry, field.experts)}{_way_out(field)}"
        )
    return routes


def join_routes(parts: Sequence[tuple[int, Tensor | None]], width: int) -> Tensor | None:
    """From each ready-cut microbatch's number of rows and its routes."""
    found = [routes for _, routes in parts if routes is not None]
    if not found:
        return None
    counts = [count for count, _ in parts]
    joined = found[0].new_full((sum(counts), width, *found[0].shape[2:]), -1)
    for own, (_, routes) in zip(joined.split(counts), parts):
        if routes is not None:
            own[:, : routes.shape[1]] = routes
    return joined


def _as_array(row: Any) -> Tensor | None:
    """None unless it holds integers, or nothing."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        # torch takes neither a read-only array, as from `np.frombuffer`, nor negative strides.
        array = (
            row
            if isinstance(row, Tensor)
            else torch.from_numpy(np.require(row, requirements=["C", "W"]))
        )
        if not array.numel() or not (
            array.is_floating_point() or array.is_complex() or array.dtype == torch.bool
        ):
            return array
    return None


def _check_shape(field: RouteField, row: int, array: Tensor | None) -> Tensor:
    if array is None:
        raise TypeError(
            f"field {field.name!r} must hold integers [tokens, layers, k], but row {row} does not"
        )
    counts = sorted({len(field.moe_layers), field.layers})
    if array.ndim != 3 or array.shape[1] not in counts or array.shape[2] != field.k:
        expected = " or ".join(f"[tokens, {count}, {field.k}]" for count in counts)
        raise ValueError(
            f"field {field.name!r} is {list(array.shape)} in row {row}, but must be {expected}: "
            "the model has "
            f"{len(field.moe_layers)} MoE layers of {field.layers}, "
            f"and takes {field.k} experts{_way_out(field)}"
        )
    return array


def _first_entry(
    field: RouteField, row: int, count: int, start: int, length: int, width: int, in_columns: bool
) -> int:
    """One array for the batch has the batch's columns.

    A row's own array starts at its first token.
    """
    if not in_columns and count in (length - 1, length):
        return 0
    if count == width or (in_columns and count == width - 1):
        return start
    size = width if in_columns else length
    raise ValueError(
        f"field {field.name!r} has {count} tokens in row {row}, "
        f"but must have {size} or {size - 1}; "
        f"routes cover the prompt too{_way_out(field)}"
    )


def _sort_and_check(routes: Tensor, experts: int) -> Tensor:
    """Sorts each line of [n, k] in place, and tells which are faulty.

    An odd-even sort on whole columns. `torch.sort` is slow on short lines, and makes int64 indices.
    """
    ids = routes.T.contiguous()
    for turn in range(len(ids)):
        left, right = ids[turn % 2 : -1 : 2], ids[turn % 2 + 1 :: 2]
        lower = torch.minimum(left, right)
        torch.maximum(left, right, out=right)
        left.copy_(lower)
    routes.copy_(ids.T)
    lowest, highest = ids[0], ids[-1]
    as_usual = (lowest == -1) & (highest == -1)
    return ~as_usual & ((lowest < 0) | (highest >= experts) | (ids[1:] == ids[:-1]).any(0))


def _fault(entry: list[int], experts: int) -> str:
    if min(entry) < -1 or max(entry) >= experts:
        return f"but the model's experts are 0 to {experts - 1}"
    if min(entry) < 0:
        return "which is partly -1; only all -1 means to route as usual"
    return "which repeats an expert; where the route is unknown, fill in -1"


def _way_out(field: RouteField) -> str:
    return "" if field.is_named else ". To run without replay, pass routes=None"


def route_checksums(routes: Tensor) -> np.ndarray:
    """int64 [B, S]. Where it can, it reads four ids as one word."""
    by_token = routes.flatten(2).flatten(0, 1)
    words = by_token if by_token.shape[1] % 4 else by_token.view(torch.int64)
    return row_checksums(words).reshape(routes.shape[:2])
