"""Rows to microbatches, and per-token results back to rows."""

from ._microbatch import Microbatch

__all__ = ["Microbatch"]
