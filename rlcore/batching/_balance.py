"""What a batch costs when its prefixes are shared, and how to divide it among replicas."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._checks import check_int
from ._cutting import GroupTree, spread
from ._reading import read_batch
from ._rows import Batch
from ._work import Work

# Whole trees are preferred while the busiest replica has at most this much more to do.
_UNEVENNESS = 1.02


def distinct_tokens(batch: Batch | Sequence[Batch]) -> int:
    """The positions that have to be computed: each common prefix once, and each row up to its last
    scored token.

    A position is common to two rows if they agree up to and with the token that it predicts. No
    collective.
    """
    rows = read_batch(batch)
    return Work.shared(rows).count(range(len(rows)))


def balance_rows(
    batch: Batch | Sequence[Batch], parts: int, *, rows_per_group: int = 1
) -> list[Tensor]:
    """Row indices for each of `parts` replicas, with relatives together and `distinct_tokens`
    level.

    Groups of `rows_per_group` adjacent rows stay whole, and indices rise. Ranks that pass the same
    batch get the same answer. A part may be empty. No collective.
    """
    check_int("parts", parts)
    check_int("rows_per_group", rows_per_group)
    rows = read_batch(batch)
    if len(rows) % rows_per_group:
        raise ValueError(
            f"the batch has {len(rows)} rows, which do not divide into groups of {rows_per_group}"
        )
    tree = GroupTree(Work.shared(rows), rows_per_group)

    # Stretches of the depth-first order cut at most parts - 1 trees. Spreading subtrees may need to
    # cut none.
    busiest, bins = tree.level_stretches(parts)
    pieces = tree.cut(int(busiest * _UNEVENNESS))
    if (whole := spread(pieces.sizes, parts, busiest * _UNEVENNESS - pieces.common)) is not None:
        bins = pieces.groups_in(whole)
    return [torch.from_numpy(indices) for indices in tree.rows_in(bins)]
