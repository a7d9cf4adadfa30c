"""How the kernels are compiled and started."""

import contextlib
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import triton

# Left to itself, the assembler spills a few registers to fit more programs on a multiprocessor.
_MAX_REGISTERS = 128


def kernel(*specialized: str) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit`, specialising only on these parameters, which wide loads need.

    Others follow the token count, and would recompile. Upper-case ones are constants.
    """

    def jit(function: Callable[..., None]) -> Any:
        names = inspect.signature(function).parameters
        general = [name for name in names if name not in specialized and not name.isupper()]
        return triton.jit(function, do_not_specialize=general)

    return jit


def launch(
    jitted: Any, grid: tuple[int, ...], *arguments: Any, warps: int, **constants: Any
) -> None:
    """The first argument is a tensor."""
    if not math.prod(grid):
        return
    # Triton launches on the current device, whichever one holds the tensors.
    device = arguments[0].device
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        jitted[grid](
            *arguments, **constants, num_warps=warps, maxnreg=_MAX_REGISTERS, enable_fp_fusion=True
        )
