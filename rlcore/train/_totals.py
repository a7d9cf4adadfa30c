"""The denominators of a global batch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from .._distributed import Group, gather_or_raise, megatron_group, run_or_raise
from ..batching import Batch, Rows, read_parts
from ..losses import Totals


class Counts(NamedTuple):
    """As `Totals`, but for a part of the batch, and so maybe 0."""

    tokens: int
    sequences: int


def count_totals(batches: Batch | Iterable[Batch], *, group: Group = None) -> Totals:
    """What these batches score on all data-parallel ranks together. Pass it to each call that makes up one step.

    A collective over `group`, by default Megatron's data-parallel group. A bad batch raises on the whole model.
    """
    if group is None:
        replica = [megatron_group(kind) for kind in ("tensor_model", "context", "pipeline_model")]
        group = megatron_group("data")
    else:
        replica = []

    def count() -> list[Counts]:
        parts = [batches] if hasattr(batches, "keys") else batches
        return [count_rows(rows) for part in parts for rows in read_parts(part)]  # type: ignore[arg-type]

    by_replica = gather_or_raise(lambda: run_or_raise(count, replica), [group])
    return sum_counts(counts for parts in by_replica for counts in parts)


def count_rows(rows: Rows) -> Counts:
    return Counts(tokens=int(rows.mask.sum()), sequences=int(rows.mask.any(1).sum()))


def sum_counts(counts: Iterable[Counts]) -> Totals:
    parts = list(counts)
    tokens, sequences = sum(part.tokens for part in parts), sum(part.sequences for part in parts)
    return Totals(max(1, tokens), max(1, sequences))
