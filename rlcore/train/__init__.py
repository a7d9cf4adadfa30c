"""Forward and backward passes over Megatron's schedules."""

from ._forward import model_forward
from ._output import ModelOutput
from ._processors import (
    LogprobsPostProcessor,
    LossPostProcessor,
    PostProcessor,
    TopkLogitsPostProcessor,
    ValueLossPostProcessor,
    ValuesPostProcessor,
)
from ._schedule import megatron_forward_backward
from ._totals import count_totals

__all__ = [
    "LogprobsPostProcessor",
    "LossPostProcessor",
    "ModelOutput",
    "PostProcessor",
    "TopkLogitsPostProcessor",
    "ValueLossPostProcessor",
    "ValuesPostProcessor",
    "count_totals",
    "megatron_forward_backward",
    "model_forward",
]
