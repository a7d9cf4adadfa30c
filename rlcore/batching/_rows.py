"""The caller's batch, in the one form that the rest of rlcore reads."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

Batch = Mapping[str, Any]


@dataclass(frozen=True)
class Rows:
    """Every row starts in column 0, wherever the caller had it."""

    fields: dict[str, Any]  # tensors, or lists of other things, with one entry per row
    lengths: np.ndarray
    mask: Tensor  # bool [B, S]: the tokens that are scored
    left_padding: np.ndarray  # the caller's column of each row's first token
    cuts: list[int] | None = None  # the sizes of the caller's own microbatches
    # To replay: [B, S, MoE layers, k], each token's experts in order, or -1.
    routes: Tensor | None = None
    # A row has one score, the output at its last token, which `mask` marks.
    per_sequence: bool = False

    @property
    def width(self) -> int:
        return self.mask.shape[1]

    @property
    def shift(self) -> int:
        """How far a scored token lies after the position whose output scores it."""
        return 0 if self.per_sequence else 1

    def __len__(self) -> int:
        return len(self.lengths)

    def is_per_token(self, name: str) -> bool:
        return has_token_axis(self.fields.get(name), self.width)

    def take(self, name: str, rows: np.ndarray, columns: slice, device: torch.device) -> Any:
        """Some rows of a field, cut to `columns` if it has one entry per token."""
        value = self.fields[name]
        if not isinstance(value, Tensor):
            return [value[row] for row in rows]
        value = value[:, columns] if self.is_per_token(name) else value
        return value[torch.as_tensor(rows, device=value.device)].to(device)

    @functools.cached_property
    def host_mask(self) -> np.ndarray:
        return self.mask.cpu().numpy()

    def scored_lengths(self) -> np.ndarray:
        """Each row's length up to and with its last scored token, or 0 if it has none."""
        return np.array([row.tobytes().rfind(1) + 1 for row in self.host_mask], np.int64)

    def columns_below(self, ends: np.ndarray, device: torch.device) -> Tensor:
        """bool [B, S]"""
        return (
            torch.arange(self.width, device=device) < torch.as_tensor(ends, device=device)[:, None]
        )


def has_token_axis(value: Any, width: int) -> bool:
    return isinstance(value, Tensor) and value.ndim >= 2 and value.shape[1] == width


def first_bad_value(
    name: str, value: Tensor, bad: Tensor, left_padding: np.ndarray | None = None
) -> str | None:
    """Names the first place where `bad` holds.

    `left_padding` leads back to the caller's columns.
    """
    if not bad.any():
        return None
    row, *rest = place = bad.nonzero()[0].tolist()
    where = f"row {row}"
    if rest:
        where += f", token {rest[0] + (0 if left_padding is None else left_padding[row])}"
    return f"field {name!r} has {value[tuple(place)].item()} at {where}"


def refuse(
    name: str, value: Tensor, bad: Tensor, reason: str, left_padding: np.ndarray | None = None
) -> None:
    if found := first_bad_value(name, value, bad, left_padding):
        raise ValueError(f"{found}, {reason}")


def as_tensor(fields: Batch, name: str, shape: list[int] | None = None) -> Tensor:
    value = fields[name]
    if not isinstance(value, Tensor):
        missing = [f", but row {row} is None" for row, item in enumerate(value) if item is None]
        raise TypeError(
            f"field {name!r} must be a rectangular tensor or array of numbers"
            + "".join(missing[:1])
        )
    if shape is not None and value.shape != tuple(shape):
        raise ValueError(f"field {name!r} must be {shape}, not {list(value.shape)}")
    return value


def check_integers(name: str, value: Tensor) -> None:
    if value.numel() and (
        value.is_floating_point() or value.is_complex() or value.dtype == torch.bool
    ):
        raise TypeError(f"field {name!r} must hold integers, not {value.dtype}")


def as_integers(name: str, value: Tensor) -> Tensor:
    check_integers(name, value)
    return value.long()
