"""Where the tokens of some rows lie in a microbatch: the way in for inputs, and the way out for
results.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._attention import Runs
from .._distributed import Group, gather_sequences, group_rank, group_size, ragged_zigzag_positions
from .._recurrence import Exits
from ._microbatch import Microbatch
from ._passes import Carry
from ._placement import place_rows, place_tree
from ._plan import Alignment
from ._rows import Rows
from ._work import Work


class _ScoredTokens(NamedTuple):
    member: np.ndarray
    column: np.ndarray
    place: np.ndarray  # of the position that scores the token


class MicrobatchLayout:
    """With no `members` and no carried piece, a filler: one short sequence of zeros with nothing to
    score.
    """

    def __init__(
        self,
        rows: Rows,
        work: Work,
        members: np.ndarray,
        *,
        packed: bool,
        alignment: Alignment,
        cp_group: Group,
        device: torch.device,
        carry: Carry | None = None,
    ) -> None:
        self.rows = rows
        self.members = members
        self.packed = packed
        self.cp_group = cp_group
        self.device = device
        self.carry = carry
        self.is_filler = not len(members) and carry is None
        self.is_tree = work.forest is not None
        self._work = work
        if self.is_tree:
            self._placement = placement = place_tree(work, members, alignment, carry)
        else:
            self._placement = placement = place_rows(work, members, alignment, packed=packed)

        # This rank's places, as [b, s]. The rows of a padded microbatch are all split alike.
        stretches = placement.stretches if packed else placement.stretches[:1]
        self._cp_places = ragged_zigzag_positions(stretches, group_size(cp_group))
        row_starts = np.arange(0, len(placement.column), self._cp_places.size)
        self._own = row_starts[:, None] + self._cp_places[group_rank(cp_group)]

        self._row, self._column = placement.row[self._own], placement.column[self._own]
        self._length = np.zeros_like(self._row)
        if not self.is_filler:
            self._length = rows.lengths[self._row] * ~placement.padding[self._own]
        self.padding = self._column >= self._length

        # These two are of all context-parallel ranks together.
        self.size = len(placement.column)
        self.token_count = int((~placement.padding).sum())
        if carry is None:  # an empty row takes a place, but has no token
            self.token_count = min(self.token_count, int(rows.lengths[members].sum()))

    def microbatch(self, target_fields: Collection[str]) -> Microbatch:
        ids = self.rows.fields["input_ids"]
        # Of the rows that share a place, one that scores it gives its target fields.
        scoring_row = self._scoring_rows()[self._own]
        is_scored = scoring_row >= 0
        row = np.where(is_scored, scoring_row, self._row)
        # A rank without rows may lack the fields as well.
        fields = {
            name: self._local(self.rows.fields.get(name, ids[..., None]), row, 1)
            for name in target_fields
        }
        return Microbatch(
            input_ids=self._local(ids, self._row),
            targets=self._local(ids, self._row, 1),
            mask=torch.as_tensor(is_scored, device=self.device),
            position_ids=torch.as_tensor(self._column * ~self.padding, device=self.device),
            packed_seq_params=self._packed_seq_params(),
            fields=fields,
        )

    def runs(self) -> Runs:
        """For the attention, in a pack."""
        segments, carried = self._placement.segments, self._placement.carried
        return Runs(segments, self._cp_places, group_rank(self.cp_group), self.device, carried)

    @property
    def exits(self) -> Exits:
        """For recurrent layers."""
        return self._placement.exits

    @property
    def longest(self) -> int:
        """All positions are below it."""
        return int(self._placement.column.max()) + 1

    @property
    def scored_count(self) -> int:
        """On all context-parallel ranks together."""
        return len(self._scored.place)

    def model_field(self, name: str) -> Any:
        value = self.rows.fields.get(name)
        if value is not None and self.rows.is_per_token(name):
            return self._local(value, self._row)
        if len(self.members):
            return self.rows.take(name, self.members, slice(None), self.device)
        if len(self.rows):
            return self.rows.take(name, np.zeros(1, np.int64), slice(None), self.device)
        if not isinstance(value, Tensor):
            return None
        return torch.zeros(1, *value.shape[1:], dtype=value.dtype, device=self.device)

    def routes(self, layers: slice) -> Tensor:
        """This rank's [b, s, layers, k].

        Padding gets -1: one expert k times would upset the all-to-all's sizes.
        """
        assert self.rows.routes is not None
        return self._local(self.rows.routes[:, :, layers], self._row, fill=-1)

    def gather(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """From this rank's [b, s, ...] to all of the microbatch's places, flat.

        One collective under CP. The methods that take `flat` values want the carried places before
        these.
        """
        cp_places = torch.as_tensor(self._cp_places, device=self.device)
        whole = gather_sequences(list(outputs.values()), cp_places, self.cp_group)
        return {name: value.flatten(0, 1) for name, value in zip(outputs, whole)}

    def columns(self, which: np.ndarray, *, from_first_scored: bool) -> slice:
        """Up to the end of the longest of these members.

        It starts at 0, or else just before the first token that any of them scores.
        """
        stop = max(1, int(self.rows.lengths[self.members[which]].max()))
        if not from_first_scored:
            return slice(0, stop)
        return slice(max(0, int(self._mask[which].any(0).argmax()) - 1), stop)

    def unpack(
        self, flat: dict[str, Tensor], which: np.ndarray, columns: slice
    ) -> tuple[dict[str, Tensor], Tensor]:
        """These columns of some members, as [b, s, ...] with each entry about its own token and
        zero where that is not scored; and their mask.
        """
        shape = len(which), columns.stop - columns.start
        chosen = np.isin(self._scored.member, which)
        scored = _ScoredTokens(*(part[chosen] for part in self._scored))
        index = [np.searchsorted(which, scored.member), scored.column - columns.start, scored.place]
        row, column, place = torch.as_tensor(np.stack(index), device=self.device)
        sequences = {
            name: value.new_zeros(*shape, *value.shape[1:]).index_put_((row, column), value[place])
            for name, value in flat.items()
        }
        return sequences, torch.as_tensor(self._mask[which, columns], device=self.device)

    def write(self, flat: dict[str, Tensor], results: dict[str, Tensor]) -> None:
        """Stores the members' scores in `results`, on the batch's device: [B, S, ...], or per
        sequence [B, ...].
        """
        device = self.rows.mask.device
        row = self.members[self._scored.member]
        callers_column = self._scored.column + self.rows.left_padding[row]
        index = tuple(
            torch.as_tensor(
                np.stack([row] if self.rows.per_sequence else [row, callers_column]), device=device
            )
        )
        shape = self.rows.mask.shape[: len(index)]
        place = torch.as_tensor(self._scored.place, device=self.device)
        for name, value in flat.items():
            if name not in results:
                results[name] = torch.zeros(
                    *shape, *value.shape[1:], dtype=value.dtype, device=device
                )
            results[name][index] = value.detach()[place].to(device)

    def by_token(self, flat: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The caller's row and column of each token computed as an input, and its entry, on the
        batch's device.
        """
        paths = [
            path[:length]
            for path, length in zip(self._placement.paths, self.rows.lengths[self.members])
        ]
        row = np.repeat(self.members, list(map(len, paths)))
        column = (
            np.concatenate([np.arange(len(path)) for path in paths]) + self.rows.left_padding[row]
        )
        device = self.rows.mask.device
        rows, columns = torch.as_tensor(np.stack([row, column]), device=device)
        return (
            rows,
            columns,
            flat[torch.as_tensor(np.concatenate(paths), device=self.device)].to(device),
        )

    @functools.cached_property
    def _mask(self) -> np.ndarray:
        return self.rows.host_mask[self.members]

    @functools.cached_property
    def _scored(self) -> _ScoredTokens:
        member, column = np.nonzero(self._mask)
        paths = self._placement.paths
        path_starts = np.cumsum([0, *map(len, paths)])
        places = np.concatenate([np.zeros(0, np.int32), *paths])
        place = places[path_starts[member] + column - self.rows.shift]
        return _ScoredTokens(member, column, place.astype(np.int64))

    def _scoring_rows(self) -> np.ndarray:
        """For each of the microbatch's own places, a row that scores it, or -1."""
        scoring = np.full(self._placement.carried + self.size, -1)
        scoring[self._scored.place] = self.members[self._scored.member]
        scoring = scoring[self._placement.carried :]
        if self.carry is not None and (piece := self.carry.piece) is not None:
            rows, shift = self.carry.rows_of_piece, self.rows.shift
            has = np.arange(piece.start, piece.stop) < self._work.common(rows, piece.row)[:, None]
            scores = has & self.rows.host_mask[rows, piece.start + shift : piece.stop + shift]
            scoring[: piece.length] = np.where(scores.any(0), rows[scores.argmax(0)], -1)
        return scoring

    def _local(self, value: Tensor, row: np.ndarray, shift: int = 0, fill: int = 0) -> Tensor:
        """From [B, S, ...] to this rank's [b, s, ...], `shift` tokens ahead, with `fill` past each
        sequence's end.
        """
        if self.is_filler:
            return torch.full(
                (*self._own.shape, *value.shape[2:]), fill, dtype=value.dtype, device=self.device
            )
        inside = self._column + shift < self._length
        index = np.stack([row, (self._column + shift) * inside, ~inside])
        rows, columns, outside = torch.as_tensor(index, device=value.device)
        outside = outside.bool().view(*outside.shape, *[1] * (value.ndim - 2))
        return value[rows, columns].masked_fill_(outside, fill).to(self.device)

    def _packed_seq_params(self) -> Any:
        """Megatron's description of a pack. It has none for a tree."""
        if not self.packed or self.is_tree:
            return None
        from megatron.core.packed_seq_params import PackedSeqParams

        spans = self._placement.stretches
        cu_seqlens = torch.as_tensor(
            np.append(0, np.cumsum(spans)), dtype=torch.int32, device=self.device
        )
        longest = int(spans.max())
        return PackedSeqParams(
            "thd", cu_seqlens, cu_seqlens, cu_seqlens, cu_seqlens, longest, longest
        )
