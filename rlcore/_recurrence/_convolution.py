"""A short causal convolution, in which each strand goes on from the tail of its own sequence."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._strands import Strands

_LENGTH_STEP = 128  # cuDNN and oneDNN plan anew for each length that they have not seen


class _Windows(NamedTuple):
    """Rows of a table that holds a zero, then the given tails, and then the pack's inputs."""

    rows: Tensor  # each strand's tokens, with the tail that it starts from before them
    own: Tensor  # where the pack's tokens are in the convolution of those rows
    kept_tails: Tensor


def _plan_windows(strands: Strands, tail_length: int) -> _Windows:
    first_input = 1 + strands.given * tail_length
    tails = [np.zeros(tail_length, np.int64)]  # of each state
    tails += list(np.arange(1, first_input).reshape(strands.given, tail_length))
    rows = []
    for first, length, start in zip(strands.first_places, strands.lengths, strands.starts):
        rows.append(np.append(tails[start], first_input + first + np.arange(length)))
        tails.append(rows[-1][length:])
    shifts = np.repeat(np.arange(len(rows)) * tail_length, strands.lengths)
    padding = np.zeros(-sum(map(len, rows)) % _LENGTH_STEP, np.int64)
    return _Windows(
        rows=strands.index(np.concatenate([*rows, padding])),
        own=strands.index(np.arange(len(shifts)) + shifts),
        kept_tails=strands.index(np.array(tails)[strands.given + 1 + strands.kept]),
    )


def convolve(
    inputs: Tensor, weight: Tensor, strands: Strands, tails: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each channel on its own, for `inputs` [tokens, channels] and `weight` [channels, width].

    Returns the outputs and the kept tails. A tail is a sequence's last width - 1 inputs.
    """
    channels, width = weight.shape
    windows = strands.plan(_plan_windows, width - 1)
    given = [] if tails is None else [tails.flatten(0, 1)]
    table = torch.cat([inputs.new_zeros(1, channels), *given, inputs])
    # As an image of one row with its channels last, it needs no transposed copy.
    image = table.index_select(0, windows.rows)[None, None].permute(0, 3, 1, 2)
    filters = weight.to(image.dtype)[:, None, None]
    outputs = torch.nn.functional.conv2d(image, filters, groups=channels)
    outputs = outputs.permute(0, 2, 3, 1).reshape(-1, channels)
    return outputs.index_select(0, windows.own), table[windows.kept_tails]
