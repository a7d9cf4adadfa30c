"""Reads and checks the caller's batch."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

Batch = Mapping[str, Any]


@dataclass(frozen=True)
class Rows:
    fields: dict[str, Any]  # tensors, or lists of other things, with one entry per row
    lengths: np.ndarray
    mask: Tensor  # bool [B, S]: the tokens that are scored
    cuts: list[int] | None = None  # the sizes of the caller's own microbatches

    @property
    def width(self) -> int:
        return self.mask.shape[1]

    def __len__(self) -> int:
        return len(self.lengths)

    def is_per_token(self, name: str) -> bool:
        value = self.fields[name]
        return isinstance(value, Tensor) and value.ndim >= 2 and value.shape[1] == self.width

    def take(self, name: str, rows: np.ndarray, width: int, device: torch.device) -> Any:
        """Some rows of a field, cut to `width` if it has one entry per token."""
        value = self.fields[name]
        if not isinstance(value, Tensor):
            return [value[row] for row in rows]
        value = value[:, :width] if self.is_per_token(name) else value
        return value[torch.as_tensor(rows, device=value.device)].to(device)


def read_batch(batch: Batch | Sequence[Batch]) -> Rows:
    if isinstance(batch, Mapping):
        return _read_mapping(batch)
    if not isinstance(batch, list | tuple) or not all(isinstance(part, Mapping) for part in batch):
        raise TypeError(f"batch must be a mapping of fields or a list of them, not {type(batch).__name__}")
    parts = []
    for index, part in enumerate(batch):
        try:
            parts.append(_read_mapping(part))
        except (TypeError, ValueError) as error:
            raise type(error)(f"microbatch {index}: {error}") from None
    return _concatenate(parts) if parts else _read_mapping({"input_ids": np.zeros((0, 1), np.int64)})


def _as_field(name: str, value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value.copy()) if value.dtype.kind in "biuf" else value.tolist()
    elif isinstance(value, list | tuple):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # ragged or not numbers: it stays a list
            value = torch.tensor(value, device="cpu")
    if not isinstance(value, Tensor | list | tuple) or (isinstance(value, Tensor) and value.ndim == 0):
        raise TypeError(f"field {name!r} must be a tensor, array or list with one entry per row")
    return value


def _tensor(fields: Batch, name: str, shape: Sequence[int] | None = None) -> Tensor:
    value = fields[name]
    if not isinstance(value, Tensor):
        raise TypeError(f"field {name!r} must be a rectangular tensor or array of numbers")
    if shape is not None and value.shape != tuple(shape):
        raise ValueError(f"field {name!r} must be {list(shape)}, not {list(value.shape)}")
    return value


def _integers(name: str, value: Tensor) -> Tensor:
    if value.numel() and (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool):
        raise TypeError(f"field {name!r} must hold integers, not {value.dtype}")
    return value.long()


def _refuse(name: str, value: Tensor, bad: Tensor, reason: str) -> None:
    if bad.any():
        place = bad.nonzero()[0].tolist()
        where = f"row {place[0]}" + (f", token {place[1]}" if len(place) > 1 else "")
        raise ValueError(f"field {name!r} has {value[tuple(place)].item()} at {where}, {reason}")


def _read_mapping(batch: Batch) -> Rows:
    if "input_ids" not in batch:
        raise ValueError(f"the batch has no field 'input_ids', only {list(batch)}")
    fields = {name: _as_field(name, value) for name, value in batch.items() if value is not None or name == "input_ids"}
    ids = fields["input_ids"] = _integers("input_ids", _tensor(fields, "input_ids"))
    if ids.ndim != 2 or (len(ids) and not ids.shape[1]):
        raise ValueError(f"field 'input_ids' must be [B, S] with S > 0, not {list(ids.shape)}")
    count, width = ids.shape
    for name, value in fields.items():
        if len(value) != count:
            raise ValueError(f"field {name!r} has {len(value)} rows, but 'input_ids' has {count}")

    lengths = ids.new_full((count,), width)
    if "input_lengths" in fields:
        lengths = _integers("input_lengths", _tensor(fields, "input_lengths", [count])).to(ids.device)
        _refuse("input_lengths", lengths, (lengths < 0) | (lengths > width), f"outside 0 to the width of {width}")
        fields["input_lengths"] = lengths
    columns = torch.arange(width, device=ids.device)
    mask = (columns > 0) & (columns < lengths[:, None])
    for name, shape in (("token_mask", [count, width]), ("sample_mask", [count])):
        if name in fields:
            value = _tensor(fields, name, shape).to(ids.device)
            _refuse(name, value, (value != 0) & (value != 1), "but a mask holds 0 or 1")
            mask &= value.bool() if value.ndim == 2 else value.bool()[:, None]
    return Rows(fields, lengths.cpu().numpy(), mask)


def _concatenate(parts: list[Rows]) -> Rows:
    width = max(part.width for part in parts)

    def widen(value: Tensor) -> Tensor:
        return torch.cat([value, value.new_zeros(len(value), width - value.shape[1], *value.shape[2:])], 1)

    for index, part in enumerate(parts):
        if differing := part.fields.keys() ^ parts[0].fields.keys():
            raise ValueError(f"field {min(differing)!r} is in only one of microbatches 0 and {index}")
    fields: dict[str, Any] = {}
    for name in parts[0].fields:
        values = [part.fields[name] for part in parts]
        if all(part.is_per_token(name) for part in parts):
            values = [widen(value) for value in values]
        if not all(isinstance(value, Tensor) for value in values):
            fields[name] = [item for value in values for item in value]
        elif len({value.shape[1:] for value in values}) > 1:
            raise ValueError(f"field {name!r} has a different shape per row in different microbatches")
        else:
            fields[name] = torch.cat(values)
    mask = torch.cat([widen(part.mask) for part in parts])
    return Rows(fields, np.concatenate([part.lengths for part in parts]), mask, [len(part) for part in parts])


def check_fields(rows: Rows, required: Collection[str]) -> None:
    """`required` holds names, or maps each to its allowed shapes: any of "B", "BS" and "BSK", as in "B|BS"."""
    for name in required if len(rows) else ():
        if name not in rows.fields:
            raise ValueError(f"the batch has no field {name!r}, only {list(rows.fields)}")
        if isinstance(required, Mapping) and required[name]:
            value, shapes = _tensor(rows.fields, name), required[name].split("|")
            if not any(value.ndim == len(shape) and (shape == "B" or rows.is_per_token(name)) for shape in shapes):
                sizes = f"B = {len(rows)} and S = {rows.width}"
                expected = " or ".join(f"[{', '.join(shape)}]" for shape in shapes)
                raise ValueError(f"field {name!r} must be {expected} with {sizes}, not {list(value.shape)}")


def check_ids(rows: Rows, vocab_size: int, candidates: str | None, candidate_vocab_size: int | None = None) -> None:
    """Padding may hold any id, and so may candidates that are not scored."""
    ids = rows.fields["input_ids"]
    real = torch.arange(rows.width, device=ids.device) < torch.as_tensor(rows.lengths, device=ids.device)[:, None]
    reason = f"outside the vocabulary of {vocab_size}"
    _refuse("input_ids", ids, ((ids < 0) | (ids >= vocab_size)) & real, reason)
    if candidates is not None and len(rows):
        ids = _integers(candidates, rows.fields[candidates])
        vocab_size = candidate_vocab_size or vocab_size
        reason = f"outside the vocabulary of {vocab_size}; a larger teacher needs DistillationLoss(teacher_vocab_size=)"
        _refuse(candidates, ids, ((ids < 0) | (ids >= vocab_size)) & rows.mask.to(ids.device)[..., None], reason)
