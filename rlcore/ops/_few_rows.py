"""The linear layers of a decoding step, which on a CPU should take no longer than reading their weights."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ._kernels import default_backend

_FEW_ROWS = 128
_MOST_NATIVE_ROWS = 32
_SMALLEST_NATIVE_WEIGHT = 1 << 16  # elements; below that, the call costs more than it saves


@functools.cache
def _native_product() -> Callable[[Tensor, Tensor], Tensor] | None:
    if default_backend("cpu") != "native":
        return None
    from ._kernels._native import few_rows_product

    return few_rows_product


def few_rows_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, **_: object) -> Tensor:
    """`F.linear` without autograd."""
    rows = input.shape[:-1].numel()
    if not input.is_cpu or not 1 <= rows <= _FEW_ROWS or input.shape[-1] != weight.shape[1]:
        return torch.nn.functional.linear(input, weight, bias)
    suits_native = (
        rows <= _MOST_NATIVE_ROWS
        and input.dtype == weight.dtype == torch.float32
        and weight.numel() >= _SMALLEST_NATIVE_WEIGHT
        and weight.is_contiguous()
        and not torch.is_autocast_enabled("cpu")
    )
    if suits_native and (product := _native_product()) is not None:
        output = product(input.contiguous(), weight)
    else:  # BLAS takes a few rows up to three times as fast on the right of a product
        transposed = torch.mm(weight, input.reshape(rows, -1).T)
        output = transposed.T.contiguous().view(*input.shape[:-1], -1)
    return output if bias is None else output.add_(bias)
