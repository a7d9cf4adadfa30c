"""The matrix products of the fused head, and those of a decoding step."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ._kernels import default_backend

_FEW_ROWS = 128
_MOST_NATIVE_ROWS = 32
_SMALLEST_NATIVE_WEIGHT = 1 << 16  # elements; below that, the call costs more than it saves

# Before 2.10, `addmm(out_dtype=)` demands that the addend have the matrices' dtype.
# Pre-releases of 2.10 may lack the change, and compare as older.
_ADDMM_TAKES_FLOAT32_ADDEND = torch.__version__ >= "2.10"


@functools.cache
def _cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether the processor has instructions for a 16-bit format."""
    if not hasattr(torch.cpu, "get_capabilities"):  # older versions of torch
        return dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    names = ("avx512_bf16", "amx_bf16", "bf16") if dtype == torch.bfloat16 else ("amx_fp16",)
    return any(torch.cpu.get_capabilities().get(name) for name in names)


def operand_dtype(hidden: Tensor, weight: Tensor, logits_dtype: torch.dtype) -> torch.dtype:
    """What each tile of the operands is converted to."""
    # Tensor cores sum in float32, and can return that sum. In float16, the logits' gradient would
    # underflow.
    if hidden.is_cuda and hidden.dtype == weight.dtype == torch.bfloat16:
        return torch.bfloat16
    if hidden.is_cpu and not _cpu_multiplies(logits_dtype):
        return torch.float32  # many times faster than an emulated 16-bit product
    return logits_dtype


def write_product(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """out = left @ right + bias. On CUDA, `out` may be float32 for bf16 matrices."""
    if out.dtype != left.dtype:
        torch.mm(left, right, out_dtype=out.dtype, out=out)
        return out if bias is None else out.add_(bias)
    if bias is None:
        return torch.mm(left, right, out=out)
    return torch.addmm(bias.to(out.dtype), left, right, out=out)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, for a float32 total.

    On CUDA, the product is never rounded to 16 bits.
    """
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    elif not total.is_cuda:  # there is no `out_dtype` here
        total.add_(left @ right)
    elif _ADDMM_TAKES_FLOAT32_ADDEND:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total.add_(torch.mm(left, right, out_dtype=torch.float32))


class Scratch:
    """One buffer that serves every tile of a pass, allocated when first needed."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._buffer = torch.empty(0, dtype=dtype, device=device)

    def take(self, rows: int, columns: int) -> Tensor:
        if len(self._buffer) < rows * columns:
            self._buffer = self._buffer.new_empty(rows * columns)
        return self._buffer[: rows * columns].view(rows, columns)


def transposed(matrix: Tensor, scratch: Scratch) -> Tensor:
    """`matrix.T` for the left of a product, which may be a copy in `scratch`.

    A CPU's 16-bit GEMM takes about twice as long with a transposed view there.
    """
    if not matrix.is_cpu or matrix.itemsize != 2 or default_backend("cpu") != "native":
        return matrix.T
    from ._kernels._native import write_transpose

    return write_transpose(scratch.take(*matrix.T.shape), matrix)


class ConvertedRows:
    """Blocks of a matrix in the GEMMs' dtype, each valid until another is asked for."""

    def __init__(self, matrix: Tensor, dtype: torch.dtype) -> None:
        self._matrix, self._dtype = matrix, dtype
        self._scratch = Scratch(dtype, matrix.device)
        self._last: tuple[slice, Tensor] | None = None

    def __getitem__(self, rows: slice) -> Tensor:
        if self._last is None or self._last[0] != rows:
            block = self._matrix[rows]
            if block.dtype != self._dtype:
                block = self._scratch.take(*block.shape).copy_(block)
            self._last = rows, block
        return self._last[1]


@functools.cache
def _native_product() -> Callable[[Tensor, Tensor], Tensor] | None:
    if default_backend("cpu") != "native":
        return None
    from ._kernels._native import few_rows_product

    return few_rows_product


def few_rows_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, **_: object
) -> Tensor:
    """`F.linear` without autograd. On a CPU, it should take no longer than reading the weight."""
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
