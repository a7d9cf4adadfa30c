"""The matrix products of the fused head."""

import functools

import torch
from torch import Tensor


@functools.cache
def _cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether the processor has instructions for a 16-bit format. Without them, float32 is many times faster."""
    if not hasattr(torch.cpu, "get_capabilities"):
        return dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    names = ("avx512_bf16", "amx_bf16", "bf16") if dtype == torch.bfloat16 else ("amx_fp16",)
    return any(torch.cpu.get_capabilities().get(name) for name in names)


def operand_dtype(logits_dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """What each tile of the operands is converted to."""
    return torch.float32 if device.type == "cpu" and not _cpu_multiplies(logits_dtype) else logits_dtype


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, for a float32 total."""
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total.add_(left @ right)


class Scratch:
    """One buffer that serves every tile of a pass, allocated when first needed."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._buffer = torch.empty(0, dtype=dtype, device=device)

    def take(self, rows: int, columns: int) -> Tensor:
        if len(self._buffer) < rows * columns:
            self._buffer = self._buffer.new_empty(rows * columns)
        return self._buffer[: rows * columns].view(rows, columns)

    def convert(self, matrix: Tensor) -> Tensor:
        return matrix if matrix.dtype == self._buffer.dtype else self.take(*matrix.shape).copy_(matrix)


def few_rows_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, **_: object) -> Tensor:
    """`F.linear` for decoding. On a CPU, BLAS takes a few rows up to three times as fast on the right of a product."""
    rows = input.shape[:-1].numel()
    if not input.is_cpu or not 1 < rows <= 128:
        return torch.nn.functional.linear(input, weight, bias)
    output = torch.mm(weight, input.reshape(rows, -1).T).T.contiguous().view(*input.shape[:-1], -1)
    return output if bias is None else output.add_(bias)
