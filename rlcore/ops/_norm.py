"""RMSNorm for decoding."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ._kernels import default_backend

_MOST_NATIVE_ELEMENTS = 1 << 16  # beyond that, torch's threads gain more than its operators cost


@functools.cache
def _native_norm() -> Callable[[Tensor, Tensor, float], Tensor] | None:
    if default_backend("cpu") != "native":
        return None
    from ._kernels._native import rms_norm

    return rms_norm


def few_rows_rms_norm(input: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`F.rms_norm` in the weight's dtype, without autograd. On a CPU, torch's is several operators,
    which for a few rows take far longer than their arithmetic.
    """
    if input.dtype != weight.dtype:
        input = input.to(weight.dtype)
    suits_native = (
        input.is_cpu
        and weight.is_cpu
        and input.dtype == torch.float32
        and 0 < input.numel() <= _MOST_NATIVE_ELEMENTS
        and input.shape[-1:] == weight.shape
        and weight.is_contiguous()
    )
    if suits_native and (norm := _native_norm()) is not None:
        return norm(input.contiguous(), weight, eps)
    return torch.nn.functional.rms_norm(input, weight.shape, weight, eps)
