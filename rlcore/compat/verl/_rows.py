"""Between verl's batches and rlcore's, by way of separate rows on the host.

verl's outputs are jagged, and entry t is about token t + 1. rlcore's are padded, and entry t is
about token t.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import NonTensorData, TensorDict
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from ...batching import Row
from ._call import VerlCall

# Beside the fields of verl's batch, a row has these.
SCORED = "rlcore_scored"  # bool [tokens]: what the loss reads, in training
ROUTES = "rlcore_routes"  # [tokens, layers, k] to replay, with -1 to route as usual
TEMPERATURE = "rlcore_temperature"

_NOT_FOR_THE_LOSS = ("position_ids", "routed_experts")
_LOWEST_TEMPERATURE = 1e-8  # verl's


def read_rows(call: VerlCall) -> list[Row]:
    fields = {
        name: value.cpu().unbind()
        for name, value in call.data.items()
        if isinstance(value, Tensor) and name not in _NOT_FOR_THE_LOSS
    }
    rows = [dict(zip(fields, values)) for values in zip(*fields.values())]
    if not call.has_value_head:
        temperatures = torch.as_tensor(call.data["temperature"], dtype=torch.float64).cpu()
        for row, temperature in zip(rows, temperatures.expand(len(rows))):
            row[TEMPERATURE] = temperature.clamp(min=_LOWEST_TEMPERATURE)
    if call.training:
        is_sft = call.loss_name == "sft_loss"
        for row in rows:
            row[SCORED] = row["loss_mask"].bool() if is_sft else _response_tokens(call, row)
    if call.replays_routes:
        for row, routes in zip(rows, call.data["routed_experts"].cpu().unbind()):
            row[ROUTES] = _sampled_routes(call, row, routes) if call.replay_mode == "R3" else routes
    return rows


def _response_tokens(call: VerlCall, row: Row) -> Tensor:
    """The response mask, over all of the row's tokens."""
    length = len(row["responses"])
    if not call.is_jagged("responses"):
        length = int(row["attention_mask"][-length:].sum())
    return pad(row["response_mask"][:length].bool(), (len(row["input_ids"]) - length, 0))


def _sampled_routes(call: VerlCall, row: Row, given: Tensor) -> Tensor:
    """The sampler never ran its last token, nor a tool's answer after it. verl fills in zeros."""
    length = len(row["input_ids"])
    if len(given) not in (length - 1, length):
        raise ValueError(f"'routed_experts' has {len(given)} entries for a row of {length} tokens")
    routes = given.new_full((length, *given.shape[1:]), -1, dtype=torch.int16)
    sampled = _response_tokens(call, row).nonzero()
    if len(sampled):
        routes[:-1] = given[: length - 1]
        after = routes[int(sampled[-1]) :]
        after[(after == 0).flatten(1).all(1)] = -1
    return routes


def rlcores_batch(rows: Sequence[Row], *, training: bool, temperatures: bool) -> dict[str, Any]:
    """Scoring gives an output for every position, as verl does. So each row gets one more token,
    for its last position to predict.
    """
    if not rows:
        return {"input_ids": []}
    ids = [row["input_ids"] if training else pad(row["input_ids"], (0, 1)) for row in rows]
    batch: dict[str, Any] = {
        "input_ids": pad_sequence(ids, batch_first=True),
        "input_lengths": list(map(len, ids)),
    }
    if training:
        batch["token_mask"] = pad_sequence([row[SCORED] for row in rows], batch_first=True)
        batch["row"] = torch.arange(len(rows))
    if temperatures:
        by_row = torch.stack([row[TEMPERATURE] for row in rows]).float()
        batch["temperature"] = by_row[:, None].expand_as(batch["input_ids"]).contiguous()
    if ROUTES in rows[0]:
        batch["routed_experts"] = [row[ROUTES] for row in rows]
    return batch


def verls_microbatch(call: VerlCall, rows: Sequence[Row]) -> Any:
    """These rows as verl's loss functions take them."""
    fields = {}
    for name in rows[0].keys() - {SCORED, ROUTES, TEMPERATURE}:
        values = [row[name] for row in rows]
        fields[name] = jagged(values) if call.is_jagged(name) else torch.stack(values)
    microbatch = TensorDict(fields, batch_size=len(rows))
    for name, value in call.options().items():
        microbatch[name] = NonTensorData(value)
    return microbatch


def jagged(rows: Sequence[Tensor]) -> Tensor:
    return as_jagged(torch.cat(list(rows)), list(map(len, rows)))


def as_jagged(values: Tensor, lengths: Sequence[int]) -> Tensor:
    offsets = torch.tensor([0, *lengths]).cumsum(0).to(values.device)
    return torch.nested.nested_tensor_from_jagged(
        values, offsets, min_seqlen=min(lengths), max_seqlen=max(lengths)
    )


def verls_outputs(outputs: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """From each row's outputs to one jagged tensor for each name."""
    return {name: jagged([row[name] for row in outputs]) for name in outputs[0]}
