"""Forward and backward passes over Megatron's schedules.

Names outside `__all__` are for rlcore's own use.
"""

from typing import TYPE_CHECKING

from .._forwarding import forwarding, keep_module
from ._agreement import RefusedCallError
from ._forward import model_forward
from ._learning_rate import make_scheduler
from ._optimizer import make_optimizer, optimizer_step
from ._output import ModelOutput, check_softcap
from ._processors import (
    HiddenStatesPostProcessor,
    LogprobsPostProcessor,
    LossPostProcessor,
    PostProcessor,
    SequenceLossPostProcessor,
    SequenceScorePostProcessor,
    TopkLogitsPostProcessor,
    ValueLossPostProcessor,
    ValuesPostProcessor,
)
from ._report import StepReport
from ._schedule import megatron_forward_backward
from ._sharing import why_experts_count_tokens
from ._teacher import head_weight
from ._totals import count_totals

# Release 0.2.0 had checkpoints here.
if TYPE_CHECKING:
    from ..checkpoint import Checkpoint, load_checkpoint, save_checkpoint
else:
    __getattr__ = forwarding(
        __name__, dict.fromkeys(["Checkpoint", "load_checkpoint", "save_checkpoint"], "checkpoint")
    )
keep_module("train._checkpoint._load", {"Checkpoint": "checkpoint"})

__all__ = [
    "Checkpoint",
    "HiddenStatesPostProcessor",
    "LogprobsPostProcessor",
    "LossPostProcessor",
    "ModelOutput",
    "PostProcessor",
    "RefusedCallError",
    "SequenceLossPostProcessor",
    "SequenceScorePostProcessor",
    "StepReport",
    "TopkLogitsPostProcessor",
    "ValueLossPostProcessor",
    "ValuesPostProcessor",
    "count_totals",
    "head_weight",
    "load_checkpoint",
    "make_optimizer",
    "make_scheduler",
    "megatron_forward_backward",
    "model_forward",
    "optimizer_step",
    "save_checkpoint",
]
