"""Torch's fused attention, as rlcore calls it."""

from __future__ import annotations

import contextlib
from typing import Any

import torch


def without_cudnn(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Torch prefers cuDNN on an H100, but cuDNN builds a plan for each new shape, and here shapes rarely repeat."""
    if device.type == "cpu":
        return contextlib.nullcontext()
    from torch.nn.attention import SDPBackend, sdpa_kernel

    others = [kind for kind in SDPBackend.__members__ if kind not in ("CUDNN_ATTENTION", "ERROR")]
    return sdpa_kernel([getattr(SDPBackend, kind) for kind in others])
