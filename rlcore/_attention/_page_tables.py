"""The decoding sequences' page numbers, which stay on the device from pass to pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass
class _Row:
    pages: Sequence[int]  # held, so that no other list gets its id
    index: int
    sent: int = 0  # how many of the pages the device has
    last_sent: int = -1


class DevicePageTables:
    """It knows a sequence by the identity of its list of pages.

    From one pass to the next, such a list may only grow, or have its last entry replaced. So a pass
    sends a few numbers for each sequence, however long that is.
    """

    def __init__(self, device: torch.device) -> None:
        self._table = torch.zeros(0, 0, dtype=torch.int64, device=device)
        self._rows: dict[int, _Row] = {}

    def of(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        """[sequences, most pages]. Past a sequence's own pages, its row holds anything.

        Sequences that are left out are forgotten.
        """
        rows = self._assign_rows(sequences)
        longest = max(map(len, sequences))
        self._grow(len(self._rows), longest)

        width, places, numbers = self._table.shape[1], list[int](), list[int]()
        for row in self._rows.values():
            pages = row.pages
            if row.sent != len(pages) or row.last_sent != pages[-1]:
                first = max(row.sent - 1, 0)
                places += range(row.index * width + first, row.index * width + len(pages))
                numbers += pages[first:]
                row.sent, row.last_sent = len(pages), pages[-1]

        # One copy to the device carries all three.
        sent = torch.as_tensor(np.array(rows + places + numbers), device=self._table.device)
        own_rows, own_places, own_numbers = sent.split([len(rows), len(places), len(numbers)])
        if places:
            self._table.view(-1).index_copy_(0, own_places, own_numbers)
        return self._table[:, :longest].index_select(0, own_rows)

    def _assign_rows(self, sequences: Sequence[Sequence[int]]) -> list[int]:
        wanted = dict(zip(map(id, sequences), sequences))
        self._rows = {key: row for key, row in self._rows.items() if key in wanted}
        if len(self._rows) < len(wanted):
            taken = {row.index for row in self._rows.values()}
            free = (index for index in range(len(wanted)) if index not in taken)
            for key, pages in wanted.items():
                if key not in self._rows:
                    self._rows[key] = _Row(pages, next(free))
        return [self._rows[key].index for key in map(id, sequences)]

    def _grow(self, rows: int, width: int) -> None:
        old = self._table
        if rows > len(old) or width > old.shape[1]:
            width = max(1 << (width - 1).bit_length(), old.shape[1])
            self._table = old.new_zeros(max(rows, len(old)), width)
            self._table[: len(old), : old.shape[1]] = old
