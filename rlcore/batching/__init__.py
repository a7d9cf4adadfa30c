"""Rows to microbatches, and per-token results back to rows.

Names outside `__all__` are for rlcore's own use.
"""

from ._balance import balance_rows, distinct_tokens
from ._costs import CostModel
from ._fields import (
    check_fields,
    check_ids,
    check_kept_sets,
    check_positions,
    find_non_finite,
    warn_of_foreign_masks,
)
from ._fingerprint import fingerprint, same_batch
from ._layout import MicrobatchLayout
from ._media import TEXT_ONLY, check_no_media_tokens, check_no_pixels
from ._microbatch import Microbatch
from ._padding import pad_kept_ids
from ._passes import CarriedPiece, Carry, PlannedMicrobatch, most_carried
from ._plan import Alignment, Planner, similar_lengths
from ._reading import read_batch, read_parts
from ._regrouping import Regrouping, Row
from ._route_field import ROUTE_DTYPE, RouteField
from ._rows import Batch, Rows
from ._step_plan import StepPlanner, TreeOptions
from ._work import Work

__all__ = ["Microbatch", "balance_rows", "distinct_tokens", "pad_kept_ids"]
