"""Moves rows between replicas, for a framework that deals them out with no regard to prefixes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from .._distributed import (
    Group,
    all_reduce_max,
    exchange_records,
    gather_objects,
    group_rank,
    group_size,
)
from .._hashing import row_checksums
from ._balance import balance_rows, distinct_tokens

Row = dict[str, Tensor]  # on the host, without padding in "input_ids"

# Every replica plans for all rows. So it sees a row as at most this many checksums of its tokens.
_BLOCKS_PER_ROW = 256
_WORTH_MOVING = 0.9  # of what the busiest replica has to do otherwise


class Regrouping:
    """Which replica computes each row. Making one, and each method, is a collective over `group`.

    Rows stay where they are unless moving them relieves the busiest replica.
    """

    def __init__(self, rows: Sequence[Row], group: Group) -> None:
        self._group = group
        self._outgoing: list[list[int]] | None = None  # this replica's rows, by where they go
        self._incoming: list[int] = []  # how many come from each replica
        if group_size(group) == 1:
            return
        (longest,) = all_reduce_max([max((len(r["input_ids"]) for r in rows), default=0)], [group])
        block = max(1, -(-longest // _BLOCKS_PER_ROW))
        by_replica = gather_objects([_blocks(row["input_ids"], block) for row in rows], [group])
        owners = np.repeat(np.arange(len(by_replica)), list(map(len, by_replica)))
        targets = _choose_replicas(
            [row for own in by_replica for row in own], owners, len(by_replica)
        )
        if np.array_equal(targets, owners):
            return
        rank, replicas = group_rank(group), range(group_size(group))
        self._outgoing = [np.flatnonzero(targets[owners == rank] == to).tolist() for to in replicas]
        self._incoming = np.bincount(owners[targets == rank], minlength=len(replicas)).tolist()

    def send(self, rows: Sequence[Row]) -> list[Row]:
        """Takes this replica's own rows, and returns those that it is to compute."""
        if self._outgoing is None:
            return list(rows)
        parts = [[rows[index] for index in indices] for indices in self._outgoing]
        return [row for part in exchange_records(parts, self._group) for row in part]

    def send_back(self, results: Sequence[Row]) -> list[Row]:
        """Takes a result for each row that `send` returned, and returns those of the own rows."""
        if self._outgoing is None:
            return list(results)
        remaining = iter(results)
        parts = [[next(remaining) for _ in range(count)] for count in self._incoming]
        by_index = {
            index: result
            for indices, part in zip(self._outgoing, exchange_records(parts, self._group))
            for index, result in zip(indices, part)
        }
        return [by_index[index] for index in range(len(by_index))]


def _blocks(ids: Tensor, size: int) -> np.ndarray:
    return row_checksums(pad(ids.long(), (0, -len(ids) % size)).view(-1, size))


def _choose_replicas(rows: list[np.ndarray], owners: np.ndarray, replicas: int) -> np.ndarray:
    if not rows:
        return owners
    # A first block in front, since the first entry of a row takes no position of its own.
    lengths = np.array([len(row) + 1 for row in rows])
    blocks = np.zeros((len(rows), lengths.max()), np.int64)
    for line, row in zip(blocks, rows):
        line[1 : len(row) + 1] = row

    def busiest(targets: np.ndarray) -> int:
        parts = (targets == replica for replica in range(replicas))
        return max(
            distinct_tokens({"input_ids": blocks[part], "input_lengths": lengths[part]})
            for part in parts
        )

    targets = np.empty_like(owners)
    batch = {"input_ids": torch.from_numpy(blocks), "input_lengths": lengths}
    for replica, indices in enumerate(balance_rows(batch, replicas)):
        targets[indices.numpy()] = replica
    return targets if busiest(targets) <= _WORTH_MOVING * busiest(owners) else owners
