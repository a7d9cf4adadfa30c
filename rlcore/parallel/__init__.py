"""Broadcasts whose errors every rank agrees on.

Those of Python objects use pickle, and so trust every rank.
"""

from ._pipeline import (
    broadcast_loss_metrics_from_last_stage,
    broadcast_object_across_pp,
    broadcast_tensors_from_last_stage,
)
from ._rollouts import broadcast_rollouts, scatter_rollouts
from ._tensor import broadcast_tensor

__all__ = [
    "broadcast_loss_metrics_from_last_stage",
    "broadcast_object_across_pp",
    "broadcast_rollouts",
    "broadcast_tensor",
    "broadcast_tensors_from_last_stage",
    "scatter_rollouts",
]
