"""The `core_recurrence` of a gated delta net: what `core_attention` is to an attention layer."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._attention import Runs, separate_segments
from ..._distributed import Group, group_rank, group_size
from ..._recurrence import Exits, Strands, recur, strands_of
from ._attention import read_runs

# For the layers of a pass to share, by the number of rows. They go when the pass does.
_strands_by_runs: weakref.WeakKeyDictionary[Runs, dict[int, Strands]] = weakref.WeakKeyDictionary()


class Recurrence(nn.Module):
    """Takes padded rows, Megatron's packs and `runs_params`.

    Under context parallelism, each rank takes all tokens for a share of the heads.
    """

    def __init__(self, key_size: int, cp_group: Group) -> None:
        super().__init__()
        self.key_size, self._cp_group = key_size, cp_group

    def forward(
        self,
        inputs: Tensor,
        decay: Tensor,
        beta: Tensor,
        filters: Tensor,
        packed_seq_params: Any = None,
    ) -> Tensor:
        """As `recur`, with [s, b] for its tokens."""
        group, (length, rows) = self._cp_group, inputs.shape[:2]
        runs = read_runs(length, packed_seq_params, group, inputs.device)
        strands = _strands(runs, rows, getattr(packed_seq_params, "exits", Exits()))
        gates = torch.stack([decay, beta.to(decay.dtype)], 3)
        if group_size(group) > 1:
            inputs, gates = (_to_heads(x, runs.cp_places, group) for x in (inputs, gates))
            filters = filters.chunk(group_size(group))[group_rank(group)]
        inputs, gates = (x.transpose(0, 1).flatten(0, 1) for x in (inputs, gates))

        joiner, given = getattr(packed_seq_params, "joiner", None), None
        if strands.given:
            assert joiner is not None
            given = joiner.read_states(self, [inputs, gates, filters])
        decay, beta = gates.unbind(2)
        output, kept = recur(
            inputs, decay, beta, filters, key_size=self.key_size, strands=strands, given=given
        )
        if kept is not None:
            assert joiner is not None
            output = joiner.keep_states(self, kept, output)

        output = output.unflatten(0, (rows, -1)).transpose(0, 1)
        return _to_tokens(output, runs.cp_places, group) if group_size(group) > 1 else output


def is_recurrent(attention: Any) -> bool:
    """Whether a layer's `self_attention` is rlcore's gated delta net."""
    return isinstance(getattr(attention, "core_recurrence", None), Recurrence)


def _strands(runs: Runs, rows: int, exits: Exits) -> Strands:
    """Of the rows, one after another. A pack is a single row."""
    if rows not in _strands_by_runs.get(runs, ()):
        segments = runs.segments
        if rows > 1:
            segments = separate_segments(np.tile([own.length for own in segments], rows).tolist())
        strands = strands_of(segments, runs.carried, exits, runs.cp_places.device)
        _strands_by_runs[runs] = {rows: strands}
    return _strands_by_runs[runs][rows]


def _to_heads(tensor: Tensor, cp_places: Tensor, group: Group) -> Tensor:
    """From [own tokens, b, heads, ...] to [all tokens in order, b, own heads, ...]."""
    from megatron.core.tensor_parallel import all_to_all

    by_rank = all_to_all(
        group, tensor.unflatten(2, (len(cp_places), -1)).movedim(2, 0).contiguous()
    )
    return by_rank.flatten(0, 1).index_select(0, cp_places.flatten().argsort())


def _to_tokens(tensor: Tensor, cp_places: Tensor, group: Group) -> Tensor:
    """The way back."""
    from megatron.core.tensor_parallel import all_to_all

    by_rank = all_to_all(group, tensor.index_select(0, cp_places.flatten()))
    return by_rank.unflatten(0, cp_places.shape).movedim(0, 2).flatten(2, 3)
