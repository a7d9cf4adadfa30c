"""Torch's fused attention, as rlcore calls it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def without_cudnn(device: torch.device) -> Iterator[None]:
    """Torch prefers cuDNN on an H100, but cuDNN builds a plan for each new shape, and here shapes rarely repeat.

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
