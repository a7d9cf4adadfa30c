"""All runs of a group in one call of torch's FlashAttention for sequences of varying length."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable

import torch
from torch import Tensor

from ._runs import RunGroup


@functools.cache
def _kernel() -> Callable[..., Tensor] | None:
    """Older releases of torch lack it, or its scale, windows and grouped queries."""
    try:
        kernel = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    except ImportError:
        return None
    return (
        kernel
        if {"scale", "window_size", "enable_gqa"} <= inspect.signature(kernel).parameters.keys()
        else None
    )


def _has_flash_attention(device: torch.device) -> bool:
    flags = torch.backends.cuda
    built_and_allowed = (
        device.type == "cuda" and flags.is_flash_attention_available() and flags.flash_sdp_enabled()
    )
    return built_and_allowed and torch.cuda.get_device_capability(device) >= (8, 0)


def can_use_varlen(query: Tensor, value: Tensor, dropout: float) -> bool:
    _, batch, _, size = query.shape
    # Up to 256 works in forward, but backward then needs more shared memory than some GPUs have.
    fits = batch == 1 and size == value.shape[3] and size % 8 == 0 and size <= 192
    half = query.dtype == value.dtype and query.dtype in (torch.bfloat16, torch.float16)
    return (
        fits
        and half
        and not dropout
        and _has_flash_attention(query.device)
        and _kernel() is not None
    )


def attend_varlen(
    query: Tensor, key: Tensor, value: Tensor, group: RunGroup, scale: float, window: int | None
) -> Tensor:
    kernel = _kernel()
    assert kernel is not None
    output = kernel(
        query.squeeze(1),
        key.squeeze(1),
        value.squeeze(1),
        group.cu_seqlens_q,
        group.cu_seqlens_k,
        max(group.query_lengths),
        max(group.key_lengths),
        scale=scale,
        # Earlier and later keys, from the lower right.
        window_size=(-1 if window is None else window - 1, 0),
        enable_gqa=query.shape[2] != key.shape[2],
    )
    return output.unsqueeze(1)
