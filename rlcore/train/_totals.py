"""The denominators of a global batch."""

from __future__ import annotations

from collections.abc import Iterable

from .._collectives import Group
from ..batching._rows import Batch, Rows, read_batch
from ..losses import Totals
from ..parallel._agreement import agree, together
from ..parallel._groups import megatron_group


def count_totals(batches: Batch | Iterable[Batch], *, group: Group = None) -> Totals:
    """What these batches score on all data-parallel ranks together. Pass it to each call that makes up one step.

    A collective over `group`, by default Megatron's data-parallel group. A bad batch raises on the whole model.
    """
    if group is None:
        replica = [megatron_group(kind) for kind in ("tensor_model", "context", "pipeline_model")]
        group = megatron_group("data")
    else:
        replica = []

    def count() -> list[tuple[int, int]]:
        parts = [batches] if hasattr(batches, "keys") else batches
        return [count_rows(read_batch(part)) for part in parts]  # type: ignore[arg-type]

    counts = agree(lambda: together(count, replica), [group])
    return sum_counts(pair for rank_counts in counts for pair in rank_counts)


def count_rows(rows: Rows) -> tuple[int, int]:
    return int(rows.mask.sum()), int(rows.mask.any(1).sum())


def sum_counts(counts: Iterable[tuple[int, int]]) -> Totals:
    tokens, sequences = map(sum, zip((0, 0), *counts))
    return Totals(max(1, tokens), max(1, sequences))
