"""Causal attention over runs, in memory that is linear in the pack."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ._gather import gathered
from ._runs import RunList
from ._sdpa import attend_one_run, without_cudnn
from ._varlen import attend_varlen, can_use_varlen

# How many keys may be gathered at once, in packs. The varlen kernel gets more, so that one call serves a layer.
_SDPA_PACKS = 2
_VARLEN_PACKS = 16
_VARLEN_KEYS_ANYWAY = 1 << 18


def attend(
    query: Tensor, key: Tensor, value: Tensor, runs: RunList, *, scale: float | None = None, dropout: float = 0.0
) -> Tensor:
    """All are [tokens, b, heads, d]: this rank's queries, and the keys and values of the whole pack.

    Keys may have fewer heads than queries, and values another d. A run's keys come in the order of their positions,
    so a sliding window is a band at its lower right.
    """
    use_varlen = can_use_varlen(query, value, dropout)
    if use_varlen:
        groups = runs.groups(max(_VARLEN_PACKS * runs.pack_length, _VARLEN_KEYS_ANYWAY))
    else:
        groups = runs.groups(_SDPA_PACKS * runs.pack_length)
        if not query.is_cpu:  # in float32, only the quadratic kernel takes grouped queries
            key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], 2) for x in (key, value))

    outputs = []
    for group, queries in zip(groups, _split(query, [sum(group.query_lengths) for group in groups])):
        with gathered([key, value], group.key_index) as (keys, values), without_cudnn(query.device):
            if use_varlen:
                outputs.append(attend_varlen(queries, keys, values, group, scale))
                continue
            by_run = zip(
                _split(queries, group.query_lengths),
                _split(keys, group.key_lengths),
                _split(values, group.key_lengths),
            )
            outputs += [attend_one_run(*tensors, scale, dropout) for tensors in by_run]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _split(tensor: Tensor, lengths: list[int]) -> Sequence[Tensor]:
    """Even a split into one part would copy the gradient."""
    return [tensor] if len(lengths) == 1 else tensor.split(lengths)
