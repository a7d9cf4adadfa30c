"""Torch's fused attention, as rlcore calls it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention


@contextlib.contextmanager
def without_cudnn(device: torch.device) -> Iterator[None]:
    """Torch prefers cuDNN on an H100, but cuDNN builds a plan for each new shape, and here shapes
    rarely repeat.

    A caller who has chosen among the kernels, as with `sdpa_kernel`, keeps that choice.
    """
    flags = torch.backends.cuda
    if device.type == "cpu" or not (flags.cudnn_sdp_enabled() and flags.flash_sdp_enabled()):
        yield
        return
    flags.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        flags.enable_cudnn_sdp(True)


def attend_one_run(
    query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float, mask: Tensor | None
) -> Tensor:
    """All are [tokens, b, heads, d].

    The queries are the last of the keys' positions. A `mask` replaces the causal.
    """
    rows, columns = len(query), len(key)
    query, key, value = (x.permute(1, 2, 0, 3) for x in (query, key, value))
    options: dict[str, Any] = {
        "scale": scale,
        "dropout_p": dropout,
        "enable_gqa": query.shape[1] != key.shape[1],
    }
    if mask is not None:
        output = scaled_dot_product_attention(query, key, value, mask, **options)
    elif rows == columns:
        output = scaled_dot_product_attention(query, key, value, is_causal=True, **options)
    elif not query.is_cpu:
        from torch.nn.attention.bias import CausalBias, CausalVariant

        # Its constructor would reserve rows x columns of host memory.
        bias = CausalBias.__new__(CausalBias)
        CausalBias.__init__(bias, CausalVariant.LOWER_RIGHT, rows, columns)
        output = scaled_dot_product_attention(query, key, value, bias, **options)
    elif columns - rows < rows // 4:
        # Only `is_causal` skips the masked half, and it counts from the upper left. A few idle
        # queries cost less.
        padded = pad(query, (0, 0, columns - rows, 0))
        output = scaled_dot_product_attention(padded, key, value, is_causal=True, **options)[
            :, :, -rows:
        ]
    else:
        # With the queries reversed, the mask depends on row + column only, and so is a view of one
        # vector.
        band = query.new_zeros(rows + columns - 1)
        band[columns:] = -math.inf
        mask = band.as_strided((rows, columns), (1, 1))
        output = scaled_dot_product_attention(query.flip(2), key, value, mask, **options).flip(2)
    return output.permute(2, 0, 1, 3)
