"""The products that touch only some rows of the weight."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._types import SparseMatrix
from ._launch import kernel, launch

# Triton reads annotations as types of its own, so kernel parameters carry only those.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

_WARPS = 4
# A program gathers several rows at once, so that their loads overlap.
_SAMPLED_ROWS, _SAMPLED_WIDTH = 16, 256
_SUMMED_ROWS, _SUMMED_WIDTH = 4, 1024


@kernel("hidden", "hidden_stride", "hidden_step", "weight", "weight_stride", "weight_step", "width")
def _sampled_product_kernel(
    hidden, hidden_stride, hidden_step, weight, weight_stride, weight_step, weight_rows, width,
    columns, per_row, products, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One token, and ROWS of its columns."""
    row = tl.program_id(0).to(tl.int64)
    slots = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    column = tl.load(columns + row * per_row + slots, slots < per_row, -1)
    held = (column >= 0) & (column < weight_rows)
    weight += tl.where(held, column, 0)[:, None] * weight_stride
    sums = tl.zeros([ROWS, BLOCK], tl.float32)
    # Padding, masked tokens and the other ranks' columns cost no read.
    for start in range(0, width * tl.max(held.to(tl.int32)), BLOCK):
        features = (start + tl.arange(0, BLOCK)).to(tl.int64)[None, :]
        state = tl.load(
            hidden + row * hidden_stride + features * hidden_step, features < width, 0.0
        )
        weights = tl.load(weight + features * weight_step, held[:, None] & (features < width), 0.0)
        sums += state.to(tl.float32) * weights.to(tl.float32)
    tl.store(
        products + row * per_row + slots,
        tl.where(held, tl.sum(sums, 1), float("nan")),
        slots < per_row,
    )


@kernel("total", "width", "right", "right_stride", "right_step")
def _sparse_product_kernel(
    total, width, row_starts, columns, values, right, right_stride, right_step,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """BLOCK features of one row of `total`.

    No other program writes them, so the sum has a fixed order.
    """
    row = tl.program_id(0).to(tl.int64)
    first, end = tl.load(row_starts + row), tl.load(row_starts + row + 1)
    if first < end:
        features = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
        inside = features < width
        sums = tl.load(total + row * width + features, inside, 0.0).to(tl.float32)
        while first < end:
            entries = (first + tl.arange(0, ROWS))[:, None]
            column = tl.load(columns + entries, entries < end, 0)
            value = tl.load(values + entries, entries < end, 0.0)
            addresses = right + column * right_stride + features[None, :] * right_step
            terms = tl.load(addresses, (entries < end) & inside[None, :], 0.0)
            sums += tl.sum(value * terms.to(tl.float32), 0)
            first += ROWS
        tl.store(total + row * width + features, sums.to(total.dtype.element_ty), inside)


def sampled_product(hidden: Tensor, weight: Tensor, columns: Tensor) -> Tensor:
    products = torch.empty_like(columns, dtype=torch.float32)
    rows, per_row = columns.shape
    launch(
        _sampled_product_kernel,
        (rows, triton.cdiv(per_row, _SAMPLED_ROWS)),
        *(hidden, *hidden.stride()),
        *(weight, *weight.stride(), *weight.shape),
        *(columns, per_row, products),
        warps=_WARPS,
        ROWS=_SAMPLED_ROWS,
        BLOCK=_SAMPLED_WIDTH,
    )
    return products


def add_sparse_product(total: Tensor, left: SparseMatrix, right: Tensor) -> None:
    rows, width = total.shape
    row_starts = torch.searchsorted(left.rows, torch.arange(rows + 1, device=total.device))
    launch(
        _sparse_product_kernel,
        (rows, triton.cdiv(width, _SUMMED_WIDTH)),
        *(total, width),
        *(row_starts, left.columns, left.values),
        *(right, *right.stride()),
        warps=_WARPS,
        ROWS=_SUMMED_ROWS,
        BLOCK=_SUMMED_WIDTH,
    )
