"""Causal attention over runs, in memory that is linear in the pack."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._flash import padded_head_size
from ._gather import Temporaries
from ._runs import Footprint, RunList, merged_mask
from ._sdpa import attend_one_run, without_cudnn
from ._varlen import attend_varlen, can_use_varlen

_GATHERED_PACKS = 2  # how many keys may be gathered at once for SDPA
# SDPA computes what a window's mask hides too, so it takes about a window of queries at a time,
# within these bounds.
_WINDOW_QUERIES = (256, 1024)
_COLUMN_STEP = 8  # of a head, in the fused kernels


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    runs: RunList,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """All are [tokens, b, heads, d]: this rank's queries, and the keys and values of the whole
    pack.

    Keys may have fewer heads than queries, and values another d. A query sees at most `window`
    keys, its own included. `sinks` has a logit for each head, which joins the softmax and brings no
    value.
    """
    value_size = value.shape[3]
    scale = query.shape[3] ** -0.5 if scale is None else scale
    if window is not None and window >= runs.longest:
        window = None
    if can_use_varlen(query, value, dropout):
        size = padded_head_size(max(query.shape[3], value_size))
        query, key, value = (_widen(x, size) for x in (query, key, value))
        output = attend_varlen(query, key, value, runs, scale, window, sinks)
    else:
        output = _attend_run_by_run(query, key, value, runs, scale, dropout, window, sinks)
    return output if output.shape[3] == value_size else output[..., :value_size]


def _attend_run_by_run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    runs: RunList,
    scale: float,
    dropout: float,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    if sinks is not None:
        query, key, value = _add_sink_key(query, key, value, sinks, scale)
    size = max(query.shape[3], value.shape[3])  # only the quadratic kernels take two sizes
    query, key, value = (_widen(x, size) for x in (query, key, value))
    # In float32 or with a mask, only the quadratic kernel takes grouped queries.
    if not query.is_cpu:
        key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], 2) for x in (key, value))

    fewest, most = _WINDOW_QUERIES
    runs = runs.narrowed(
        window, most_queries=window and min(max(window, fewest), most), sink=sinks is not None
    ).merged()
    groups = runs.groups(_GATHERED_PACKS * runs.pack_length, Footprint(key=1, query=0, run=0))

    outputs = []
    for group, queries in zip(
        groups, _split(query, [sum(group.query_lengths) for group in groups])
    ):
        with Temporaries(group.key_index).not_saved() as temporaries, without_cudnn(query.device):
            keys, values = temporaries.gather(key), temporaries.gather(value)
            by_run = zip(
                _split(queries, group.query_lengths),
                _split(keys, group.key_lengths),
                _split(values, group.key_lengths),
                group.hidden,
            )
            for q, k, v, hidden in by_run:
                if hidden is None:
                    mask = runs.window_mask(len(q), len(k), q.dtype)
                else:
                    mask = temporaries.make(functools.partial(merged_mask, hidden, len(k), q.dtype))
                outputs.append(attend_one_run(q, k, v, scale, dropout, mask))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _widen(tensor: Tensor, size: int) -> Tensor:
    return pad(tensor, (0, size - tensor.shape[3])) if tensor.shape[3] < size else tensor


def _add_sink_key(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, scale: float
) -> list[Tensor]:
    """Makes the sink one more key, after the pack's, so that SDPA computes it and its gradient.

    Heads gain columns in which a query holds its head's sink. Only the new key has anything there:
    1 / scale, as the sum of two numbers, since one would be rounded in 16 bits.
    """
    size = query.shape[3]
    extra = 2 + -(size + 2) % _COLUMN_STEP
    columns = sinks.to(query.dtype)[:, None].expand(*query.shape[:3], extra)
    key = pad(key, (0, extra, 0, 0, 0, 0, 0, 1))
    mantissa, exponent = math.frexp(1 / scale)
    leading_bits = math.ldexp(round(mantissa * 128) / 128, exponent)
    key[-1, :, :, size] = leading_bits
    key[-1, :, :, size + 1] = 1 / scale - leading_bits
    return [torch.cat([query, columns], 3), key, pad(value, (0, 0, 0, 0, 0, 0, 0, 1))]


def _split(tensor: Tensor, lengths: list[int]) -> Sequence[Tensor]:
    """Even a split into one part would copy the gradient."""
    return [tensor] if len(lengths) == 1 else tensor.split(lengths)
