"""Rows to microbatches, and per-token results back to rows. Names outside `__all__` are for rlcore's own use."""

from ._fingerprint import Fingerprint, fingerprint, first_difference
from ._layout import MicrobatchLayout
from ._microbatch import Microbatch
from ._plan import Alignment, Planner, round_up, similar_lengths
from ._rows import Batch, Rows, check_fields, check_ids, read_batch

__all__ = ["Microbatch"]
