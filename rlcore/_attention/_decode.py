"""One query for each sequence, over its keys in a paged cache.

On CUDA, a Triton kernel reads the pages where they lie. Elsewhere, sequences of similar length
gather their keys for one call of torch's attention.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ._sdpa import without_cudnn

PAGE = 16  # tokens
_KEYS_PER_CALL = 512  # about as many as can be read in the time that one more call takes
_MOST_KEYS = 1 << 16  # gathered at once

# From queries [sequences, heads, d], the cache, the scale and the sinks, to
# [sequences, heads, value d].
Decode = Callable[[Tensor, Tensor, float, Tensor | None], Tensor]


class _Siblings(NamedTuple):
    rows: np.ndarray
    shared_pages: int  # the first pages, which all have in common


class _Block(NamedTuple):
    """The sequences of one call."""

    rows: Tensor
    shared_slots: Tensor | None  # [keys], which all of them see
    own_slots: Tensor  # [rows, keys]
    hidden: Tensor | None  # [rows, 1, 1, keys]: -inf at the padding of `own_slots`, else 0


def slots_of(pages: np.ndarray) -> np.ndarray:
    """From [..., n] to [..., n * PAGE]."""
    return (pages[..., None] * PAGE + np.arange(PAGE)).reshape(*pages.shape[:-1], -1)


@functools.cache
def _has_kernel(device_type: str) -> bool:
    return device_type == "cuda" and importlib.util.find_spec("triton") is not None


def plan_decode(
    pages: Sequence[Sequence[int]],
    lengths: Sequence[int],
    device: torch.device,
    on_device: Callable[[], tuple[Tensor, Tensor]],
    window: int | None,
    share: bool,
) -> Decode:
    """`on_device` gives the pages and the lengths as tensors, which only the kernel needs.

    With `share`, a CPU reads common pages once. That takes no sinks, and values as wide as the
    keys.
    """
    if _has_kernel(device.type):
        from ._decode_kernel import decode_pages

        return functools.partial(decode_pages, *on_device(), window)

    table = np.zeros((len(pages), max(map(len, pages))), np.int64)
    for row, own in zip(table, pages):
        row[: len(own)] = own
    counts, rows = np.asarray(lengths), np.arange(len(pages))
    starts = np.maximum(counts - (window or counts), 0)
    siblings = (
        _find_siblings(table, counts, rows[starts == 0], 0)
        if share and device.type == "cpu"
        else []
    )
    for group in siblings:
        starts[group.rows] = group.shared_pages * PAGE
    alone = np.setdiff1d(rows, np.concatenate([rows[:0], *(group.rows for group in siblings)]))
    blocks = [
        _make_block(table, starts[similar], counts[similar], similar, group.shared_pages, device)
        for group in (*siblings, _Siblings(alone, 0))
        for similar in _similar_lengths(group.rows, counts - starts)
    ]
    return functools.partial(_decode_blocks, blocks)


def _saving(siblings: list[_Siblings]) -> int:
    return sum((len(rows) - 1) * shared * PAGE - _KEYS_PER_CALL for rows, shared in siblings)


def _find_siblings(
    table: np.ndarray, lengths: np.ndarray, rows: np.ndarray, depth: int
) -> list[_Siblings]:
    """Sequences that gain by reading their common pages once.

    `rows` have their first `depth` in common.
    """
    if len(rows) < 2:
        return []
    before_query = (lengths[rows] - 1) // PAGE  # each keeps at least one key of its own
    pages = table[rows, depth : before_query.min()]
    depth += int((pages == pages[0]).all(0).cumprod().sum())

    by_next_page: dict[int, list[int]] = {}
    for row in rows[before_query > depth].tolist():
        by_next_page.setdefault(table[row, depth], []).append(row)
    branches = (np.array(branch) for branch in by_next_page.values() if len(branch) > 1)
    apart = [
        group for branch in branches for group in _find_siblings(table, lengths, branch, depth + 1)
    ]
    return max(apart, [_Siblings(rows, depth)], key=_saving)


def _similar_lengths(rows: np.ndarray, lengths: np.ndarray) -> Iterator[np.ndarray]:
    """Cuts `rows` where padding to the longest would cost more than another call."""
    rows = rows[np.argsort(-lengths[rows], kind="stable")]
    while len(rows):
        longest = lengths[rows[0]]
        # The least padding that the rows from each one on would need.
        padding = (longest - lengths[rows]) * np.arange(len(rows), 0, -1)
        fits = (4 * lengths[rows] >= 3 * longest) | (padding <= _KEYS_PER_CALL)
        count = min(int(fits.cumprod().sum()), max(1, _MOST_KEYS // longest))
        yield np.sort(rows[:count])
        rows = rows[count:]


def _make_block(
    table: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    rows: np.ndarray,
    shared: int,
    device: torch.device,
) -> _Block:
    """Each row's own keys are its positions from `starts` to `stops`."""
    positions = starts[:, None] + np.arange((stops - starts).max())
    is_padding = positions >= stops[:, None]
    hidden = None
    if is_padding.any():
        # A slot that was never written may hold NaN.
        positions = np.where(is_padding, starts[:, None], positions)
        hidden = torch.as_tensor(
            np.where(is_padding, -np.inf, 0)[:, None, None], dtype=torch.float32, device=device
        )
    own = table[rows[:, None], positions // PAGE] * PAGE + positions % PAGE
    return _Block(
        rows=torch.as_tensor(rows, device=device),
        shared_slots=torch.as_tensor(slots_of(table[rows[0], :shared]), device=device)
        if shared
        else None,
        own_slots=torch.as_tensor(own, device=device),
        hidden=hidden,
    )


def _decode_blocks(
    blocks: list[_Block], query: Tensor, cache: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    if len(blocks) == 1:
        return _decode_block(blocks[0], query, cache, scale, sinks)
    output = query.new_empty(*query.shape[:2], cache.shape[2] - query.shape[2])
    for block in blocks:
        own = _decode_block(block, query.index_select(0, block.rows), cache, scale, sinks)
        output.index_copy_(0, block.rows, own)
    return output


def _decode_block(
    block: _Block, query: Tensor, cache: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    rows, _, size = query.shape
    _, key_heads, width = cache.shape

    def gather(slots: Tensor, batch: int) -> Sequence[Tensor]:
        both = cache.index_select(0, slots).view(batch, -1, key_heads, width).transpose(1, 2)
        return both.split_with_sizes([size, width - size], 3)

    # The queries of a key head stand in for a query length.
    query = query.reshape(rows, key_heads, -1, size)
    keys, values = gather(block.own_slots.view(-1), rows)
    hidden = None if block.hidden is None else block.hidden.to(query.dtype)
    if sinks is not None:
        scores = query.float() @ keys.float().mT * scale + (
            0 if block.hidden is None else block.hidden
        )
        lse = torch.logaddexp(
            scores.logsumexp(3, keepdim=True), sinks.float().view(key_heads, -1, 1)
        )
        return ((scores - lse).exp().to(values.dtype) @ values).flatten(1, 2)
    if block.shared_slots is None:
        with without_cudnn(query.device):
            return scaled_dot_product_attention(query, keys, values, hidden, scale=scale).flatten(
                1, 2
            )

    # All sequences' queries meet the shared keys in one product. The log-sum-exps weigh the two
    # parts.
    with_lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # noqa: SLF001 (torch's, not Megatron's)
    own, own_lse = with_lse(query, keys, values, attn_mask=hidden, scale=scale)
    together = query.transpose(0, 1).reshape(1, key_heads, -1, size)
    shared, shared_lse = (
        part[0].unflatten(1, (rows, -1)).transpose(0, 1)
        for part in with_lse(together, *gather(block.shared_slots, 1), scale=scale)
    )
    weight = torch.sigmoid(shared_lse - own_lse)[..., None]
    return torch.lerp(own.float(), shared.float(), weight).to(query.dtype).flatten(1, 2)
