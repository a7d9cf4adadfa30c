"""Reads a batch as users have it: tensors, arrays or lists, padded on either side or not at all."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .._checks import warn_once
from ._route_field import RouteField, join_routes, read_routes
from ._rows import Batch, Rows, as_integers, as_tensor, check_integers, has_token_axis, refuse


def read_batch(
    batch: Batch | Sequence[Batch],
    support: str | None = None,
    routes: RouteField | None = None,
    *,
    per_sequence: bool = False,
) -> Rows:
    """`support` names the field of kept sets, if there is one. `Rows` describes `per_sequence`."""
    if isinstance(batch, Mapping):
        return _read_mapping(batch, support, routes, per_sequence)
    parts = read_parts(batch, support, routes, per_sequence=per_sequence)
    if support is not None:
        _level_kept_sets(parts, support)
    return (
        _concatenate(parts, routes)
        if parts
        else _read_mapping({"input_ids": []}, support, routes, per_sequence)
    )


def read_parts(
    batch: Batch | Sequence[Batch],
    support: str | None = None,
    routes: RouteField | None = None,
    *,
    per_sequence: bool = False,
) -> list[Rows]:
    """Each ready-cut microbatch on its own."""
    if isinstance(batch, Mapping):
        return [_read_mapping(batch, support, routes, per_sequence)]
    if not isinstance(batch, list | tuple) or not all(isinstance(part, Mapping) for part in batch):
        raise TypeError(
            f"batch must be a mapping of fields or a list of them, not {type(batch).__name__}"
        )
    parts = []
    for index, part in enumerate(batch):
        try:
            parts.append(_read_mapping(part, support, routes, per_sequence))
        except (TypeError, ValueError) as error:
            raise type(error)(f"microbatch {index}: {error}") from None
    return parts


def _read_mapping(
    batch: Batch, support: str | None, routes: RouteField | None, per_sequence: bool
) -> Rows:
    fields = _read_fields(batch)
    ids = fields["input_ids"]
    count, width = ids.shape
    if support is not None and not count:  # an empty list tells neither shape nor dtype
        fields[support] = ids.new_empty(0, width, 1)
    elif support is not None and support in fields:
        fields[support] = _read_kept_sets(support, fields[support])

    # 1. Find each row's tokens.
    starts, lengths = ids.new_zeros(count), ids.new_full((count,), width)
    if "input_lengths" in fields:
        lengths = as_integers("input_lengths", as_tensor(fields, "input_lengths", [count])).to(
            ids.device
        )
        refuse(
            "input_lengths",
            lengths,
            (lengths < 0) | (lengths > width),
            f"outside 0 to the width of {width}",
        )
        fields["input_lengths"] = lengths
    # Megatron's own masks have four dimensions, and mean something else.
    if "attention_mask" in fields and getattr(fields["attention_mask"], "ndim", 2) <= 2:
        starts, attended = _attended_span(_read_mask(fields, "attention_mask", [count, width]))
        if "input_lengths" in fields:
            reason = "which is not the number of ones in its 'attention_mask'"
            refuse("input_lengths", lengths, lengths != attended, reason)
        lengths = attended

    # 2. Find the scored ones. Nothing predicts the first, though it may stand for a sequence.
    columns = torch.arange(width, device=ids.device)
    firsts, ends = starts if per_sequence else starts + 1, starts + lengths
    mask = (columns >= firsts[:, None]) & (columns < ends[:, None])
    if "token_mask" in fields:
        mask &= _read_mask(fields, "token_mask", [count, width])
    if "sample_mask" in fields:
        mask &= _read_mask(fields, "sample_mask", [count])[:, None]
    if per_sequence:
        mask = mask.any(1, keepdim=True) & (columns == ends[:, None] - 1)

    # 3. Move any left padding to the right.
    left_padding, own_lengths = torch.stack([starts, lengths]).cpu().numpy()
    replayed = None
    if routes is not None and routes.name in fields and count:
        replayed = read_routes(
            routes, batch[routes.name], left_padding, own_lengths, width, with_last=per_sequence
        )
    if left_padding.any():
        index = (columns + starts[:, None]) % width
        mask = _take_columns(mask, index)
        for name, value in fields.items():
            may_be_short = replayed is not None and routes is not None and name == routes.name
            if has_token_axis(value, width) or not may_be_short:
                fields[name] = _move_left(name, value, index, left_padding)
    return Rows(fields, own_lengths, mask, left_padding, routes=replayed, per_sequence=per_sequence)


def _read_fields(batch: Batch) -> dict[str, Any]:
    """Each has one entry per row, and "input_ids" is int64 [B, S]."""
    if "input_ids" not in batch:
        raise ValueError(f"the batch has no field 'input_ids', only {list(batch)}")
    fields = {
        name: _as_field(name, value)
        for name, value in batch.items()
        if value is not None or name == "input_ids"
    }
    count = len(fields["input_ids"])
    if not isinstance(fields["input_ids"], Tensor):
        fields |= _pad_ragged(fields)
    ids = fields["input_ids"] = as_integers("input_ids", as_tensor(fields, "input_ids"))
    if count and (ids.ndim != 2 or not ids.shape[1]):
        raise ValueError(f"field 'input_ids' must be [B, S] with S > 0, not {list(ids.shape)}")
    for name, value in fields.items():
        if len(value) != count:
            raise ValueError(f"field {name!r} has {len(value)} rows, but 'input_ids' has {count}")
    if ids.ndim != 2:  # empty lists, which tell no shapes
        return {"input_ids": ids.view(0, 1)}
    return fields


def _as_field(name: str, value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value.copy()) if value.dtype.kind in "biuf" else value.tolist()
    elif isinstance(value, list | tuple):
        value = _as_numbers(value)
    if not isinstance(value, Tensor | list | tuple) or (
        isinstance(value, Tensor) and value.ndim == 0
    ):
        raise TypeError(f"field {name!r} must be a tensor, array or list with one entry per row")
    return value


def _as_numbers(values: Any) -> Any:
    """A tensor, unless they are ragged or not numbers."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        # torch would read a list of large arrays number by number.
        if isinstance(values, list | tuple) and any(
            isinstance(row, np.ndarray) and row.ndim > 2 for row in values
        ):
            return torch.from_numpy(np.stack(values))
        tensor = torch.tensor(values, device="cpu")
        # After an empty first row, torch does not look at the others.
        return tensor if tensor.numel() or not any(map(len, values)) else values
    return values


def _pad_ragged(fields: Batch) -> dict[str, Tensor]:
    """For a tokenizer's output without padding: pads "input_ids", and the fields whose rows are as
    long.
    """

    def token_rows(value: Any) -> list[Tensor]:
        rows = (
            []
            if isinstance(value, Tensor)
            else [row if torch.is_tensor(row) else _as_numbers(row) for row in value]
        )
        return rows if all(isinstance(row, Tensor) and row.ndim for row in rows) else []

    sizes = [len(row) for row in token_rows(fields["input_ids"])]
    if not sizes:
        return {}
    padded = {}
    for name, value in fields.items():
        rows = token_rows(value)
        if [len(row) for row in rows] == sizes:
            # A list's dtype depends on its values.
            kind = torch.cat([row[:1] for row in rows if len(row)] or rows)
            rows = [row.to(kind).view(len(row), *kind.shape[1:]) for row in rows]
            padded[name] = pad_sequence(rows, batch_first=True)
    lengths = torch.tensor(sizes, device="cpu")
    if "input_lengths" in fields:
        given = as_tensor(fields, "input_lengths", [len(sizes)]).cpu()
        refuse(
            "input_lengths",
            given,
            given > lengths,
            "which is more than that row of 'input_ids' holds",
        )
    elif "attention_mask" not in fields:
        padded["input_lengths"] = lengths
    return padded


def _read_kept_sets(name: str, value: Any) -> Tensor:
    """In a dtype that holds -1, and with K of at least 1."""
    if not isinstance(value, Tensor):
        raise TypeError(
            f"field {name!r} must be a tensor or array [B, S, K]; "
            "pad ragged lists with pad_kept_ids"
        )
    check_integers(name, value)
    if value.ndim == 3 and not value.shape[2]:
        return value.new_full((*value.shape[:2], 1), -1, dtype=torch.int32)
    return value if value.dtype.is_signed else value.long()


def _level_kept_sets(parts: list[Rows], name: str) -> None:
    """Each microbatch may have been padded to its own largest set."""
    holders = [part.fields for part in parts if getattr(part.fields.get(name), "ndim", None) == 3]
    largest = max((fields[name].shape[2] for fields in holders), default=0)
    for fields in holders:
        fields[name] = torch.nn.functional.pad(
            fields[name], (0, largest - fields[name].shape[2]), value=-1
        )


def _read_mask(fields: Batch, name: str, shape: list[int]) -> Tensor:
    value = as_tensor(fields, name, shape).to(fields["input_ids"].device)
    if value.dtype != torch.bool:
        refuse(name, value, (value != 0) & (value != 1), "but a mask holds 0 or 1")
    return value.bool()


def _attended_span(attended: Tensor) -> tuple[Tensor, Tensor]:
    """The first column and the length of each row's one stretch of ones."""
    lengths = attended.sum(1)
    starts = attended.max(1).indices if attended.numel() else lengths
    columns = torch.arange(attended.shape[1], device=attended.device)
    holes = ~attended & (columns >= starts[:, None]) & (columns < (starts + lengths)[:, None])
    refuse(
        "attention_mask",
        attended.byte(),
        holes,
        "between its ones; take such tokens out, or use 'token_mask'",
    )
    return starts, lengths


def _move_left(name: str, value: Any, index: Tensor, left_padding: np.ndarray) -> Any:
    width = index.shape[1]
    if has_token_axis(value, width):
        return _take_columns(value, index)
    if has_token_axis(value, width - 1):
        warn_once(
            f"field {name!r} is one column short, so it is not moved with its left-padded rows; "
            "make it [B, S]"
        )
    elif isinstance(value, list | tuple) and all(
        isinstance(row, list | tuple) and len(row) == width for row in value
    ):
        return [row[start:] + row[:start] for row, start in zip(value, left_padding.tolist())]
    return value


def _take_columns(value: Tensor, index: Tensor) -> Tensor:
    rows = torch.arange(len(value), device=value.device)
    return value[rows[:, None], index.to(value.device)]


def _concatenate(parts: list[Rows], routes: RouteField | None) -> Rows:
    width = max(part.width for part in parts)
    cuts = [len(part) for part in parts]

    def widen(value: Tensor) -> Tensor:
        return torch.cat(
            [value, value.new_zeros(len(value), width - value.shape[1], *value.shape[2:])], 1
        )

    indices = [index for index, count in enumerate(cuts) if count] or [0]
    for index in indices:
        if differing := parts[index].fields.keys() ^ parts[indices[0]].fields.keys():
            raise ValueError(
                f"field {min(differing)!r} is in only one of microbatches {indices[0]} and {index}"
            )
    parts = [parts[index] for index in indices]
    replayed = join_routes([(len(part), part.routes) for part in parts], width)
    fields: dict[str, Any] = {}
    for name in parts[0].fields:
        values = [part.fields[name] for part in parts]
        if all(part.is_per_token(name) for part in parts):
            values = [widen(value) for value in values]
        if not all(isinstance(value, Tensor) for value in values):
            fields[name] = [item for value in values for item in value]
        elif len({value.shape[1:] for value in values}) > 1:
            if routes is None or replayed is None or name != routes.name:
                raise ValueError(
                    f"field {name!r} has a different shape per row in different microbatches"
                )
            fields[name] = [item for value in values for item in value]
        else:
            fields[name] = torch.cat(values)
    return Rows(
        fields,
        lengths=np.concatenate([part.lengths for part in parts]),
        mask=torch.cat([widen(part.mask) for part in parts]),
        left_padding=np.concatenate([part.left_padding for part in parts]),
        cuts=cuts,
        routes=replayed,
        per_sequence=parts[0].per_sequence,
    )
