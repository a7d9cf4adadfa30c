"""Torch's FlashAttention for sequences of varying length: where it runs, and what it allocates.

These are the two operators behind `varlen_attn`. Torch 2.8 lacks that function, later releases
differ in what it takes, and it drops the gradient of the log-sum-exp, which a sink needs. The
operators take these arguments in every release that rlcore allows.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._runs import Footprint, RunGroup

MOST_HEADS = 65535  # of one call, since they are an axis of its grid
_COLUMN_STEP = 8  # the kernels read 16 bytes at a time
# Between these head sizes, torch refuses a backward on cards with little shared memory.
_WIDE_HEAD, _WIDEST_HEAD = 192, 256
_RUN_PADDING = 128  # rows that backward adds to each run, in its float32 sum for the queries


def why_no_flash(device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    if dtype not in (torch.bfloat16, torch.float16):
        return f"FlashAttention does not take {dtype}"
    if head_size > _WIDEST_HEAD:
        return f"FlashAttention does not take heads of size {head_size}"
    if not _has_flash_attention(device):
        return f"torch's FlashAttention is turned off, or does not run on {device}"
    return None


def _has_flash_attention(device: torch.device) -> bool:
    # ROCm has other kernels behind the same operators, whose layouts rlcore does not know.
    if device.type != "cuda" or torch.version.hip:
        return False
    flags = torch.backends.cuda
    built_and_allowed = flags.is_flash_attention_available() and flags.flash_sdp_enabled()
    return built_and_allowed and torch.cuda.get_device_capability(device) >= (8, 0)


def is_flash_attention_2() -> bool:
    """Unless `activate_flash_attention_impl` has put a later one behind the operators."""
    activated = getattr(torch.nn.attention, "current_flash_attention_impl", lambda: None)
    return activated() is None


def padded_head_size(size: int) -> int:
    return _WIDEST_HEAD if size > _WIDE_HEAD else size + -size % _COLUMN_STEP


def aligned(tensor: Tensor) -> Tensor:
    """The kernels take a view, if each head is contiguous and starts at a multiple of 16 bytes."""
    *steps, last = tensor.stride()
    if last == 1 and not any(x % _COLUMN_STEP for x in (*steps, tensor.storage_offset())):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def forward_bytes(query: Tensor, key: Tensor) -> Footprint:
    """For each key head: the gathered keys and values, the output and its log-sum-exp."""
    sharing, head = query.shape[1] // key.shape[1], query.shape[2] * query.element_size()
    return Footprint(key=2 * head, query=sharing * (head + 4), run=0)


def backward_bytes(query: Tensor, key: Tensor) -> Footprint:
    """For each key head."""
    sharing, size = query.shape[1] // key.shape[1], query.shape[2]
    head = size * query.element_size()
    sums = 4 * (size + -size % 64 + 1)  # in float32: a query's gradient, and its softmax's
    return Footprint(
        # The gathered keys and values, their gradients, and those again for every query head.
        key=(4 + 2 * sharing) * head,
        # The query's gradient, and copies of the output, its gradient and the log-sum-exp.
        query=sharing * (sums + 3 * head + 4),
        run=sharing * sums * _RUN_PADDING,
    )


def flash_forward(
    query: Tensor, key: Tensor, value: Tensor, group: RunGroup, scale: float, window: int | None
) -> tuple[Tensor, Tensor]:
    """From [tokens, heads, d], the output and the float32 log-sum-exp, [heads, queries]."""
    output, logsumexp, *_ = torch.ops.aten._flash_attention_forward(  # noqa: SLF001
        query, key, value, return_debug_mask=False, **_arguments(group, scale, window)
    )
    assert logsumexp.shape == (query.shape[1], len(query)), "an unknown layout of the log-sum-exp"
    return output, logsumexp


def flash_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    group: RunGroup,
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of query, key and value."""
    return torch.ops.aten._flash_attention_backward(  # noqa: SLF001
        grad,
        query,
        key,
        value,
        output,
        logsumexp.contiguous(),  # the kernel ignores its strides
        rng_state=query.new_empty(2, dtype=torch.uint64),  # only dropout reads these two
        unused=query.new_empty(0),
        **_arguments(group, scale, window),
    )


def _arguments(group: RunGroup, scale: float, window: int | None) -> dict[str, Any]:
    return {
        "cum_seq_q": group.cu_seqlens_q,
        "cum_seq_k": group.cu_seqlens_k,
        "max_q": max(group.query_lengths),
        "max_k": max(group.key_lengths),
        "dropout_p": 0.0,
        "is_causal": window is None,
        "scale": scale,
        # Earlier and later keys, from the lower right. Without the 0, runs of one query each would
        # take a path for decoding, which lays the log-sum-exp out differently.
        "window_size_left": -1 if window is None else window - 1,
        "window_size_right": 0,
    }
