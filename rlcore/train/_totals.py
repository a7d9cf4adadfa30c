"""The denominators of a global batch."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from .._distributed import Group, collectively, megatron_group
from ..batching import Batch, Rows, read_parts
from ..losses import Totals
from ._processors import PostProcessor
from ._traits import read_processor


class Counts(NamedTuple):
    """As `Totals`, but for a part of the batch, and so maybe 0."""

    tokens: int
    sequences: int


def count_totals(
    batches: Batch | Iterable[Batch],
    *,
    group: Group = None,
    post_processor: PostProcessor | None = None,
) -> Totals:
    """What these batches score on all data-parallel ranks together.

    Pass it to each call that makes up one step.

    With a `post_processor` that scores whole sequences, a row of one token counts too, and each as
    one token.

    A collective over `group`, by default Megatron's data-parallel group. A bad batch raises on the
    whole model.
    """
    if group is None:
        replica = [megatron_group(kind) for kind in ("tensor_model", "context", "pipeline_model")]
        group = megatron_group("data")
    else:
        replica = []

    with collectively([group]) as replicas:
        with collectively(replica):
            parts = [batches] if hasattr(batches, "keys") else batches
            per_sequence = (
                post_processor is not None and read_processor(post_processor).per_sequence
            )
            read = (read_parts(part, per_sequence=per_sequence) for part in parts)  # type: ignore[arg-type]
            counts = list(map(count_rows, itertools.chain.from_iterable(read)))
        by_replica = replicas.gather(counts)
    return sum_counts(itertools.chain.from_iterable(by_replica))


def count_rows(rows: Rows) -> Counts:
    return Counts(tokens=int(rows.mask.sum()), sequences=int(rows.mask.any(1).sum()))


def sum_counts(counts: Iterable[Counts]) -> Totals:
    parts = list(counts)
    tokens, sequences = sum(part.tokens for part in parts), sum(part.sequences for part in parts)
    return Totals(max(1, tokens), max(1, sequences))
