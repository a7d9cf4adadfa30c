"""Losses and advantages. A loss is `loss_fn(scores, batch, totals) -> (loss, metrics)` on whole sequences."""

from ._advantages import gae, group_advantages, whiten
from ._contract import LossFn, Max, Metrics, Min, Scores, Totals
from ._policy import ClippedPolicyLoss
from ._supervised import DistillationLoss, DPOLoss, NLLLoss
from ._value import ClippedValueLoss

__all__ = [
    "ClippedPolicyLoss",
    "ClippedValueLoss",
    "DPOLoss",
    "DistillationLoss",
    "Max",
    "Min",
    "NLLLoss",
    "Scores",
    "Totals",
    "gae",
    "group_advantages",
    "whiten",
]
