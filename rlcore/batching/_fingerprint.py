"""Checksums that show whether the ranks of one model replica were given the same batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._rows import Rows

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ELEMENTS_AT_ONCE = 1 << 22
_MIXER = -7046029254386353131  # 2^64 over the golden ratio


class FieldPrint(NamedTuple):
    shape: tuple[int, ...]
    row_checksums: np.ndarray


Fingerprint = dict[str, FieldPrint]


def _row_checksums(value: Tensor) -> np.ndarray:
    value = torch.view_as_real(value) if value.is_complex() else value
    words = value.detach().view(_INTEGERS[value.element_size()]).reshape(len(value), value.shape[1:].numel())
    places = torch.arange(1, words.shape[1] + 1, device=words.device) * _MIXER
    sums = []
    for part in words.split(max(1, _ELEMENTS_AT_ONCE // max(1, words.shape[1]))):
        mixed = (part + places) * _MIXER
        sums.append(((mixed ^ (mixed >> 29)) * _MIXER).sum(1))
    return torch.cat(sums).cpu().numpy()


def fingerprint(rows: Rows) -> Fingerprint:
    """The shape and per-row checksums of each tensor field. Lists of other objects count only by their length."""
    prints: Fingerprint = {}
    for name, value in rows.fields.items():
        if name in ("token_mask", "sample_mask"):
            value = value.bool()
        if isinstance(value, Tensor):
            prints[name] = FieldPrint(tuple(value.shape), _row_checksums(value))
        else:
            prints[name] = FieldPrint((len(value),), np.zeros(0))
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
