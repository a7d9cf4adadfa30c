"""Forward and backward passes over Megatron's schedules. Names outside `__all__` are for rlcore's own use."""

from ._checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from ._forward import model_forward
from ._optimizer import make_optimizer, optimizer_step
from ._output import ModelOutput
from ._processors import (
    LogprobsPostProcessor,
    LossPostProcessor,
    PostProcessor,
    SequenceLossPostProcessor,
    SequenceScorePostProcessor,
    TopkLogitsPostProcessor,
    ValueLossPostProcessor,
    ValuesPostProcessor,
)
from ._schedule import megatron_forward_backward
from ._softcap import check_softcap as check_softcap
from ._totals import count_totals

__all__ = [
    "Checkpoint",
    "LogprobsPostProcessor",
    "LossPostProcessor",
    "ModelOutput",
    "PostProcessor",
    "SequenceLossPostProcessor",
    "SequenceScorePostProcessor",
    "TopkLogitsPostProcessor",
    "ValueLossPostProcessor",
    "ValuesPostProcessor",
    "count_totals",
    "load_checkpoint",
    "make_optimizer",
    "megatron_forward_backward",
    "model_forward",
    "optimizer_step",
    "save_checkpoint",
]
