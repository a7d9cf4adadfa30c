"""The post-processors that give verl's outputs, and call verl's loss function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...batching import Microbatch, Row
from ...losses import Scores, Totals
from ...ops import Sampling
from ...train import (
    LogprobsPostProcessor,
    LossPostProcessor,
    ModelOutput,
    ValueLossPostProcessor,
    ValuesPostProcessor,
)
from ._call import VerlCall
from ._rows import SCORED, as_jagged, verls_microbatch


def output_names(call: VerlCall) -> dict[str, str]:
    """verl's name for each of rlcore's outputs in this call."""
    if call.has_value_head:
        return {"values": "values"}
    with_entropy = {"entropy": "entropy"} if call.option("calculate_entropy") else {}
    return {"logprobs": "log_probs"} | with_entropy


def make_processor(call: VerlCall, loss: VerlLoss | None, temperature: float | None) -> Any:
    """With no `temperature`, each row has its own."""
    if call.has_value_head:
        return ValuesPostProcessor() if loss is None else ValueLossPostProcessor(loss)
    options: dict[str, Any] = {"entropy": "entropy" in output_names(call)}
    if temperature is None:
        options["fused_head"] = False
        return _TemperedLogprobs(**options) if loss is None else _TemperedLoss(loss, **options)
    options["sampling"] = Sampling(temperature)
    return LogprobsPostProcessor(**options) if loss is None else LossPostProcessor(loss, **options)


class VerlLoss:
    """verl's loss function on the rows of one of rlcore's microbatches, times `scale`.

    `outputs` collects what the function was given for each row.
    """

    def __init__(self, call: VerlCall, rows: Sequence[Row], scale: float) -> None:
        self._call, self._rows, self._scale = call, rows, scale
        self.outputs: list[Row] = [{} for _ in rows]

    def __call__(
        self, scores: Scores, batch: Mapping[str, Any], totals: Totals
    ) -> tuple[Tensor, dict[str, Any]]:
        call, indices = self._call, batch["row"].tolist()
        rows = [self._rows[index] for index in indices]
        lengths = [len(row[SCORED]) for row in rows]
        predicts_scored = torch.cat([row[SCORED] for row in rows]).roll(-1).to(call.view.device)

        model_output = {}
        for name, verls_name in output_names(call).items():
            scored = getattr(scores, name)[scores.mask]
            values = scored.new_zeros(sum(lengths)).masked_scatter(predicts_scored, scored)
            model_output[verls_name] = as_jagged(values, lengths)
            for index, of_row in zip(indices, values.detach().cpu().split(lengths)):
                self.outputs[index][verls_name] = of_row

        assert call.loss_function is not None
        data = verls_microbatch(call, rows).to(call.view.device)
        loss, _ = call.loss_function(model_output=model_output, data=data, dp_group=call.view.dp)
        return loss * self._scale, {}


class _TemperatureByRow:
    """The fused head takes one temperature, so this divides the logits."""

    target_fields = ("temperature",)

    def token_outputs(self, output: ModelOutput, microbatch: Microbatch) -> dict[str, Tensor]:
        temperature = microbatch.fields["temperature"].view(*microbatch.targets.shape, 1)
        temperature = temperature.where(temperature > 0, 1)  # padding has none
        logits = output.logits / temperature.to(output.logits.dtype)
        return super().token_outputs(ModelOutput(logits, output.shard), microbatch)  # type: ignore[misc]


class _TemperedLogprobs(_TemperatureByRow, LogprobsPostProcessor):
    pass


class _TemperedLoss(_TemperatureByRow, LossPostProcessor):
    pass
