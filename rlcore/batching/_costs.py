"""What a plan costs in time and in memory. docs/reference/packing.md explains the model."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ._work import Work

# A plan replaces a simpler one only if it saves this share of the cost.
WORTHWHILE = 0.02
# With FlashAttention-2, rlcore's attention takes about this much longer than Transformer Engine's
# on an H100. A later FlashAttention counts as level with it.
_ATTENTION_SLOWDOWN = 1.6


class CostModel(NamedTuple):
    """The numbers are in tokens: 1 is what one position costs the layers, less its attention."""

    microbatch: float  # the time that a microbatch takes however small it is
    pair: float  # the time of one query and one key in the model's own attention
    carried: float  # the memory that a carried position takes from `max_tokens`
    owed: float = 0  # the memory of its gradient alone, which is all that its second pass holds
    flash_attention_2: bool = True  # whether that is what rlcore's attention calls

    def sharing_pays(self, work: Work, rows: np.ndarray, repeated: float = 0) -> bool:
        """Whether a tree in rlcore's attention beats separate rows in Transformer Engine's.

        `repeated` is what the tree computes beyond its distinct positions.
        """
        tree = work.tree(rows.tolist())
        lengths, shared = work.lengths[tree.rows].astype(float), np.array(tree.shared, float)
        pairs, shared_pairs = (float((x * (x + 1) / 2).sum()) for x in (lengths, shared))
        apart = lengths.sum() + self.pair * pairs
        distinct = lengths.sum() - shared.sum()
        slowdown = _ATTENTION_SLOWDOWN if self.flash_attention_2 else 1
        together = distinct + repeated + slowdown * self.pair * (pairs - shared_pairs)
        return bool(together < (1 - WORTHWHILE) * apart)
