"""Losses and advantages.

A loss is `loss_fn(scores, batch, totals) -> (loss, metrics)` on whole sequences.
"""

from ._advantages import gae, group_advantages, whiten
from ._contract import KL_DIRECTIONS, LossFn, Max, Metrics, Min, MissingScoresError, Scores, Totals
from ._correction import SamplerCorrection
from ._policy import ClippedPolicyLoss, DPPOLoss, ReinforceLoss, SAPOLoss
from ._supervised import BradleyTerryLoss, DistillationLoss, DPOLoss, FullDistillationLoss, NLLLoss
from ._value import ClippedValueLoss

__all__ = [
    "BradleyTerryLoss",
    "ClippedPolicyLoss",
    "ClippedValueLoss",
    "DPOLoss",
    "DPPOLoss",
    "DistillationLoss",
    "FullDistillationLoss",
    "Max",
    "Min",
    "NLLLoss",
    "ReinforceLoss",
    "SAPOLoss",
    "SamplerCorrection",
    "Scores",
    "Totals",
    "gae",
    "group_advantages",
    "whiten",
]
