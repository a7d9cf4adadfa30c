"""One token's delta rule in Triton, with one program for some columns of each head's state."""

import contextlib

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._chunked import KEY_NORM_EPS

# Triton reads annotations as types of its own, so kernel parameters carry only those.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

_COLUMNS = 32  # 128 bytes of each row
_WARPS = 4


@triton.jit
def _step_kernel(
    mixed, decay, beta, matrices, slots, output, scale, eps,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """GROUP heads share a query and a key. ROWS is KEY_SIZE, padded to a power of two."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    rows, columns = tl.arange(0, ROWS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_column = rows < KEY_SIZE, columns < VALUE_SIZE

    channels = mixed + (token * KEY_HEADS + head // GROUP) * (2 * KEY_SIZE + GROUP * VALUE_SIZE)
    query = tl.load(channels + rows, is_row, 0.0)
    key = tl.load(channels + KEY_SIZE + rows, is_row, 0.0)
    value = tl.load(channels + 2 * KEY_SIZE + head % GROUP * VALUE_SIZE + columns, is_column, 0.0)
    query *= scale / tl.sqrt(tl.sum(query * query) + eps)
    key /= tl.sqrt(tl.sum(key * key) + eps)

    own = token * KEY_HEADS * GROUP + head
    matrix = matrices + (tl.load(slots + token) * KEY_HEADS * GROUP + head) * KEY_SIZE * VALUE_SIZE
    entries = matrix + rows[:, None] * VALUE_SIZE + columns[None, :]
    is_entry = is_row[:, None] & is_column[None, :]
    state = tl.load(entries, is_entry, 0.0) * tl.exp(tl.load(decay + own))
    written = tl.load(beta + own) * (value - tl.sum(key[:, None] * state, 0))
    state += key[:, None] * written[None, :]
    tl.store(entries, state, is_entry)
    tl.store(output + own * VALUE_SIZE + columns, tl.sum(query[:, None] * state, 0), is_column)


def delta_step(
    mixed: Tensor, decay: Tensor, beta: Tensor, matrices: Tensor, slots: Tensor, dtype: torch.dtype
) -> Tensor:
    """`mixed` is the convolution's output after SiLU. It and `matrices` are contiguous."""
    tokens, key_heads, _ = mixed.shape
    _, heads, key_size, value_size = matrices.shape
    output = mixed.new_empty(tokens, heads, value_size, dtype=dtype)
    grid = (tokens, heads, triton.cdiv(value_size, _COLUMNS))
    with torch.cuda.device(mixed.device) if mixed.is_cuda else contextlib.nullcontext():
        _step_kernel[grid](
            mixed, decay.contiguous(), beta.contiguous(), matrices, slots, output,
            key_size**-0.5, KEY_NORM_EPS,
            KEY_HEADS=key_heads, GROUP=heads // key_heads, KEY_SIZE=key_size, VALUE_SIZE=value_size,
            ROWS=triton.next_power_of_2(key_size), COLUMNS=_COLUMNS,
            num_warps=_WARPS, enable_fp_fusion=True,
        )  # fmt: skip
    return output
