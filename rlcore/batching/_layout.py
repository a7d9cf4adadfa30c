"""Where the tokens of some rows lie in a microbatch: the way in for inputs, and the way out for results."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._distributed import Group, gather_sequences, group_rank, group_size, zigzag_positions
from ._microbatch import Microbatch
from ._plan import Alignment, round_up
from ._rows import Rows


class MicrobatchLayout:
    """With no `members`, a filler: one short sequence of zeros with nothing to score."""

    def __init__(
        self, rows: Rows, members: np.ndarray, packed: bool, alignment: Alignment, cp_group: Group, device: torch.device
    ) -> None:
        self.rows, self.members, self.packed, self.cp_group, self.device = rows, members, packed, cp_group, device
        self.is_filler = len(members) == 0
        self.lengths = np.ones(1, np.int64) if self.is_filler else rows.lengths[members]
        spans = alignment.padded_lengths(self.lengths)
        if packed:
            if spans.max() == 1:  # as in a filler; cuDNN's backward refuses that
                spans[-1] = 2
            spans[-1] += -spans.sum() % alignment.total
        else:
            spans[:] = round_up(spans.max(), alignment.width)
        self._spans, self._starts = spans, np.cumsum(spans) - spans
        self._positions = zigzag_positions(spans if packed else spans[:1], group_size(cp_group))

        # For each local token, its sequence and its place in it.
        local = self._positions[group_rank(cp_group)]
        flat = local[None] if packed else self._starts[:, None] + local
        self._sequence = np.searchsorted(self._starts, flat, side="right") - 1
        self._column = flat - self._starts[self._sequence]
        self.padding = self._column >= self.lengths[self._sequence]

    def microbatch(self, target_fields: Collection[str]) -> Microbatch:
        ids = self.rows.fields["input_ids"]
        # A rank without rows may lack the fields as well.
        fields = {name: self.local(self.rows.fields.get(name, ids[..., None]), 1) for name in target_fields}
        positions = torch.as_tensor(self._column * ~self.padding, device=self.device)
        mask = self.local(self.rows.mask, 1)
        return Microbatch(self.local(ids), self.local(ids, 1), mask, positions, self._packed_seq_params(), fields)

    def scored_tokens(self) -> Tensor:
        """On all context-parallel ranks together."""
        return self.rows.mask[torch.as_tensor(self.members, device=self.rows.mask.device)].sum().to(self.device)

    def local(self, value: Tensor, shift: int = 0) -> Tensor:
        """From [B, S, ...] to this rank's [b, s, ...], `shift` tokens ahead, with zeros past each sequence's end."""
        if self.is_filler:
            return torch.zeros(*self._column.shape, *value.shape[2:], dtype=value.dtype, device=self.device)
        columns = self._column + shift
        inside = columns < self.lengths[self._sequence]
        return _pick(value, (self.members[self._sequence], columns * inside), inside).to(self.device)

    def model_field(self, name: str) -> Any:
        value = self.rows.fields.get(name)
        if value is not None and self.rows.is_per_token(name):
            return self.local(value)
        if not self.is_filler:
            return self.rows.take(name, self.members, self.rows.width, self.device)
        if len(self.rows):
            return self.rows.take(name, np.zeros(1, np.int64), self.rows.width, self.device)
        if not isinstance(value, Tensor):
            return None
        return torch.zeros(1, *value.shape[1:], dtype=value.dtype, device=self.device)

    def gather(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """From this rank's [b, s, ...] to all of the microbatch's tokens, flat. One collective under CP."""
        positions = torch.as_tensor(self._positions, device=self.device)
        whole = gather_sequences(list(outputs.values()), positions, self.cp_group)
        return {name: value.flatten(0, 1) for name, value in zip(outputs, whole)}

    def unpack(self, flat: dict[str, Tensor], which: np.ndarray) -> tuple[dict[str, Tensor], Tensor]:
        """Some of the members as [b, s, ...] where entry t is about token t, zero where not scored, and their mask."""
        width = max(1, int(self.lengths[which].max()))
        members = torch.as_tensor(self.members[which], device=self.rows.mask.device)
        mask = self.rows.mask[members, :width].to(self.device)
        index = self._starts[which, None] + np.clip(np.arange(width) - 1, 0, self._spans[which, None] - 1)
        return {name: _pick(value, (index,), mask) for name, value in flat.items()}, mask

    def write(self, flat: dict[str, Tensor], results: dict[str, Tensor]) -> None:
        """Stores the members' scored tokens in `results`, whose tensors are [B, S, ...] on the batch's device."""
        scored = self.rows.mask
        counts = np.maximum(self.lengths - 1, 0) * (not self.is_filler)
        sequence = np.repeat(np.arange(len(counts)), counts)
        before = np.arange(counts.sum()) - (np.cumsum(counts) - counts)[sequence]
        row = self.members[sequence]
        places = np.stack([row, before + 1, before + 1 + self.rows.left_padding[row]])
        rows, columns, callers_columns = torch.as_tensor(places, device=scored.device)
        for name, value in flat.items():
            if name not in results:
                results[name] = torch.zeros(*scored.shape, *value.shape[1:], dtype=value.dtype, device=scored.device)
            picked = _pick(value.detach(), (self._starts[sequence] + before,), scored[rows, columns])
            results[name][rows, callers_columns] = picked.to(scored.device)

    def _packed_seq_params(self) -> Any:
        if not self.packed:
            return None
        from megatron.core.packed_seq_params import PackedSeqParams

        # Padding counts as part of its sequence: under a causal mask it cannot reach the tokens before it.
        edges = torch.as_tensor(np.append(self._starts, self._spans.sum()), dtype=torch.int32, device=self.device)
        longest = int(self._spans.max())
        return PackedSeqParams("thd", edges, edges, edges, edges, longest, longest)


def _pick(value: Tensor, index: tuple[np.ndarray, ...], keep: np.ndarray | Tensor) -> Tensor:
    picked = value[tuple(torch.as_tensor(part, device=value.device) for part in index)]
    kept = torch.as_tensor(keep, device=value.device)
    return picked.masked_fill(~kept.view(*kept.shape, *[1] * (picked.ndim - kept.ndim)), 0)
