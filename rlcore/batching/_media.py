"""Keeps images and videos out of a batch for a model that has only its text part."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from .._checks import warn_once
from ._rows import Rows, first_bad_value

TEXT_ONLY = "rlcore runs only the text model of a multimodal checkpoint"

# How the fields of transformers' processors begin.
_PIXEL_FIELDS = ("pixel_", "image_grid_thw", "video_grid_thw", "image_sizes", "second_per_grid_ts")


def check_no_pixels(batch: Any) -> None:
    """Before the batch is read, since such fields seldom have one entry per row."""
    if isinstance(batch, Mapping):
        for name, value in batch.items():
            if value is not None and str(name).startswith(_PIXEL_FIELDS):
                raise ValueError(f"the batch has the field {name!r}, but {TEXT_ONLY}")
    elif isinstance(batch, list | tuple):
        for microbatch in batch:
            check_no_pixels(microbatch)


def check_no_media_tokens(rows: Rows, media_tokens: Mapping[int, str]) -> None:
    """`media_tokens` maps ids to their fields in the config. Padding may hold them.

    A policy can draw one like any other token. It then stands for no image, and transformers too
    takes its embedding. So it passes where "token_mask" says that it was generated.
    """
    ids = rows.fields["input_ids"]
    found = torch.zeros_like(ids, dtype=torch.bool)
    for token in media_tokens:
        found |= ids == token
    found &= rows.columns_below(rows.lengths, ids.device)
    if not found.any():
        return
    given = found
    if "token_mask" in rows.fields:
        given = found & (rows.fields["token_mask"].to(ids.device) == 0)
    if place := first_bad_value("input_ids", ids, given, rows.left_padding):
        field = media_tokens[int(ids[given][0])]
        raise ValueError(
            f"{place}, which is the model's {field}, but {TEXT_ONLY}. "
            "If the model generated this token, mark it in 'token_mask'"
        )
    warn_once(
        "'token_mask' marks an image or video token as generated, so it is read as an ordinary "
        f"token, with no pixels behind it: {TEXT_ONLY}"
    )
