"""Decoding attention in Triton, with one program for each sequence and key head."""

import contextlib

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._decode import PAGE

# Triton reads annotations as types of its own, so kernel parameters carry only those.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

_SMALLEST_PRODUCT = 16  # `tl.dot` takes no shorter side
_BLOCK_BYTES = 16 << 10  # of the keys that a program reads at once
_LONGEST_BLOCK = 64  # keys
_WARPS = 4


@triton.jit(do_not_specialize=["table_width", "window"])
def _decode_kernel(
    query, cache, output, page_table, table_width, lengths, window, scale, sinks,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    QUERIES: tl.constexpr, KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    PAGE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """QUERIES and the widths are GROUP and the sizes, padded to powers of two."""
    row, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    members = tl.arange(0, QUERIES)[:, None]
    heads = (row * KEY_HEADS + key_head) * GROUP + members
    key_columns = tl.arange(0, KEY_WIDTH)[None, :]
    value_columns = tl.arange(0, VALUE_WIDTH)[None, :]
    queries = tl.load(
        query + heads * KEY_SIZE + key_columns, (members < GROUP) & (key_columns < KEY_SIZE), 0.0
    )

    # An online softmax over blocks of keys.
    max_score = tl.full([QUERIES], -float("inf"), tl.float32)
    sum_exp = tl.zeros([QUERIES], tl.float32)
    if sinks is not None:  # as if there had been a key with that score and no value
        member = tl.arange(0, QUERIES)
        max_score = tl.load(sinks + key_head * GROUP + member, member < GROUP, 0.0).to(tl.float32)
        sum_exp += 1.0
    sums = tl.zeros([QUERIES, VALUE_WIDTH], tl.float32)
    length = tl.load(lengths + row).to(tl.int32)
    for start in range(tl.maximum(length - window, 0), length, BLOCK):
        positions = start + tl.arange(0, BLOCK)
        seen = positions < length
        slots = (
            tl.load(page_table + row * table_width + positions // PAGE, seen, 0) * PAGE
            + positions % PAGE
        )
        entries = cache + ((slots * KEY_HEADS + key_head) * (KEY_SIZE + VALUE_SIZE))[:, None]
        keys = tl.load(entries + key_columns, seen[:, None] & (key_columns < KEY_SIZE), 0.0)
        values = tl.load(
            entries + KEY_SIZE + value_columns, seen[:, None] & (value_columns < VALUE_SIZE), 0.0
        )

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(seen[None, :], scores, -float("inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        exps, rescale = tl.exp(scores - new_max[:, None]), tl.exp(max_score - new_max)
        sum_exp = sum_exp * rescale + tl.sum(exps, 1)
        sums = sums * rescale[:, None] + tl.dot(
            exps.to(values.dtype), values, input_precision="ieee"
        )
        max_score = new_max

    result = (sums / sum_exp[:, None]).to(output.dtype.element_ty)
    tl.store(
        output + heads * VALUE_SIZE + value_columns,
        result,
        (members < GROUP) & (value_columns < VALUE_SIZE),
    )


def _padded(size: int) -> int:
    return max(_SMALLEST_PRODUCT, triton.next_power_of_2(size))


def decode_pages(
    page_table: Tensor,
    lengths: Tensor,
    window: int | None,
    query: Tensor,
    cache: Tensor,
    scale: float,
    sinks: Tensor | None,
) -> Tensor:
    rows, heads, key_size = query.shape
    key_heads, value_size = cache.shape[1], cache.shape[2] - key_size
    output = query.new_empty(rows, heads, value_size)
    block = _BLOCK_BYTES // (_padded(key_size) * cache.dtype.itemsize)
    # Triton launches on the current device, whichever one holds the tensors.
    with (
        torch.cuda.device(query.device) if query.device.type == "cuda" else contextlib.nullcontext()
    ):
        _decode_kernel[(rows, key_heads)](
            *(query.contiguous(), cache, output),
            *(page_table, page_table.shape[1], lengths),
            *(window or page_table.shape[1] * PAGE, float(scale), sinks),
            KEY_HEADS=key_heads,
            GROUP=heads // key_heads,
            KEY_SIZE=key_size,
            VALUE_SIZE=value_size,
            QUERIES=_padded(heads // key_heads),
            KEY_WIDTH=_padded(key_size),
            VALUE_WIDTH=_padded(value_size),
            PAGE=PAGE,
            BLOCK=min(_LONGEST_BLOCK, max(_SMALLEST_PRODUCT, block)),
            # Without tensor cores, as few would spill.
            num_warps=2 * _WARPS if cache.dtype == torch.float32 else _WARPS,
            num_stages=2,
            # Left to itself, the assembler spills a few registers to fit more programs.
            maxnreg=168,
            enable_fp_fusion=True,
        )
    return output
