"""A sampler's ragged kept sets as one field of a batch."""

from __future__ import annotations

import array
import itertools
from collections.abc import Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._checks import check_int

_LARGEST_ID = 2**31 - 1


class _Sets(NamedTuple):
    """One row's kept sets, end to end."""

    ids: np.ndarray
    sizes: np.ndarray


def pad_kept_ids(
    kept_ids: Sequence[Any] | np.ndarray | Tensor,
    prompt_lengths: int | Sequence[int] | np.ndarray | Tensor,
    *,
    width: int | None = None,
) -> Tensor:
    """The field that a post-processor's `support` names: int32 [B, S, K] on the CPU, padded with
    -1.

    `kept_ids[row]` has one list or array of ids per generated token, as SGLang's
    "output_token_sampling_mask" does. It may also be vLLM's `SamplingMask`, or an array [tokens, k]
    padded with -1. None stands for no sets, in place of a row or of a token; mask such tokens.

    A row's first set goes to column `prompt_lengths[row]`, so count any left padding. One number
    serves all rows. `width` is the S of `input_ids`, by default the end of the longest row. K is
    the size of the largest set.
    """
    check_int("width", width, 0, optional=True)
    if not _is_list(kept_ids):
        raise TypeError(
            f"kept_ids must be a list with one entry per row, not {type(kept_ids).__name__}"
        )
    starts = _read_starts(prompt_lengths, len(kept_ids))
    rows = [_read_row(row, f"kept_ids[{index}]") for index, row in enumerate(kept_ids)]
    ends = [start + len(row.sizes) for start, row in zip(starts, rows)]
    width = max(ends, default=0) if width is None else width
    for index, (start, end) in enumerate(zip(starts, ends)):
        if end > width:
            raise ValueError(
                f"row {index} has a prompt of {start} and {end - start} kept sets, "
                f"which is more than width={width}; "
                "pass the sets of the generated tokens only"
            )

    largest = max((int(row.sizes.max(initial=1)) for row in rows), default=1)
    padded = np.full((len(rows), width, largest), -1, np.int32)
    for own, row, start, end in zip(padded, rows, starts, ends):
        own[start:end][np.arange(largest) < row.sizes[:, None]] = row.ids
    return torch.from_numpy(padded)


def _read_starts(prompt_lengths: Any, count: int) -> list[int]:
    starts: Any = (
        prompt_lengths.tolist()
        if isinstance(prompt_lengths, np.ndarray | Tensor)
        else prompt_lengths
    )
    if not _is_list(starts):
        check_int("prompt_lengths", starts, 0)
        return [int(starts)] * count
    if len(starts) != count:
        raise ValueError(f"prompt_lengths has {len(starts)} rows, but kept_ids has {count}")
    starts = [start.tolist() if isinstance(start, Tensor) else start for start in starts]
    for row, start in enumerate(starts):
        check_int(f"prompt_lengths[{row}]", start, 0)
    return list(map(int, starts))


def _read_row(row: Any, name: str) -> _Sets:
    if getattr(row, "offsets", None) is not None and hasattr(row, "token_ids"):  # vLLM's flat form
        ids = _integers(row.token_ids, f"{name}.token_ids")
        offsets = _integers(row.offsets, f"{name}.offsets")
        sets = _Sets(ids, np.diff(offsets.astype(np.int64)))
        if offsets[:1].any() or (sets.sizes < 0).any() or sets.sizes.sum() != len(ids):
            raise ValueError(f"{name}.offsets must rise from 0 to the number of ids, {len(ids)}")
    else:
        sets = _read_lists(getattr(row, "token_ids", row), name)
    if len(sets.ids) and (sets.ids.min() < -1 or sets.ids.max() > _LARGEST_ID):
        place = np.flatnonzero((sets.ids < -1) | (sets.ids > _LARGEST_ID))[0]
        token = np.searchsorted(sets.sizes.cumsum(), place, side="right")
        raise ValueError(
            f"{name}[{token}] has {sets.ids[place]}, which is neither a token id nor the padding -1"
        )
    return sets._replace(ids=sets.ids.astype(np.int32))


def _read_lists(row: Any, name: str) -> _Sets:
    row = () if row is None else row
    if not _is_list(row):
        raise TypeError(
            f"{name} must hold one list of ids per generated token, not be {type(row).__name__}"
        )
    if getattr(row, "ndim", None) == 2 and row.dtype != object:
        return _Sets(_integers(row.reshape(-1), name), np.full(len(row), row.shape[1]))

    entries: list[Any] = [() if entry is None else entry for entry in row]
    kinds = set(map(type, entries))
    try:  # A whole row at a time. The loop below is slower, and names what is wrong.
        sizes = np.fromiter(map(len, entries), np.int64, len(entries))
        if kinds <= {list, tuple}:
            return _Sets(
                np.asarray(array.array("q", list(itertools.chain.from_iterable(entries)))), sizes
            )
        if kinds == {Tensor}:  # one copy from the device
            return _Sets(_integers(torch.cat(entries), name), sizes)
    except (TypeError, OverflowError, RuntimeError):
        pass
    parts = [_integers(entry, f"{name}[{token}]") for token, entry in enumerate(entries)]
    return _Sets(
        np.concatenate(parts, dtype=np.int64), np.fromiter(map(len, parts), np.int64, len(parts))
    )


def _integers(values: Any, name: str) -> np.ndarray:
    if not _is_list(values):
        raise TypeError(
            f"{name} must be a list of ids, not {type(values).__name__}; "
            "kept_ids has three levels: rows, generated tokens and ids"
        )
    if not len(values):
        return np.zeros(0, np.int64)
    values = list(values) if isinstance(values, set | frozenset) else values
    if isinstance(values, Tensor) and values.is_floating_point():
        raise TypeError(f"{name} must hold integers, not {values.dtype}")
    try:
        found = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    except ValueError:  # ragged
        found = None
    if found is None or found.ndim != 1:
        raise TypeError(f"{name} must be a flat list of ids, but holds lists")
    if found.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {found.dtype}")
    return found


def _is_list(value: Any) -> bool:
    return (
        isinstance(value, Sized)
        and not isinstance(value, str | bytes | Mapping)
        and getattr(value, "ndim", 1) > 0
    )
