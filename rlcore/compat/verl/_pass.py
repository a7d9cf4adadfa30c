"""One call of verl's `forward_backward_batch`, through rlcore."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from verl.utils.py_functional import append_to_dict
from verl.utils.tensordict_utils import assign_non_tensor

from ..._distributed import gather_objects, group_size
from ..._override import override
from ...batching import Regrouping, Row
from ...train import megatron_forward_backward
from ._call import VerlCall
from ._cuts import Cuts, budget_arguments, cut_as_verl_does
from ._processors import VerlLoss, make_processor, output_names
from ._rows import (
    ROUTES,
    SCORED,
    TEMPERATURE,
    rlcores_batch,
    verls_microbatch,
    verls_outputs,
)


def run_pass(call: VerlCall, rows: list[Row]) -> tuple[dict[str, Any], float]:
    """Returns what verl's method would, and the share of all replicas' tokens that was saved."""
    view = call.view

    # 1. Note in the batch what verl's loss functions divide by.
    cuts = cut_as_verl_does(call, rows)
    own_tokens = sum(row["loss_mask"].sum().item() for row in rows)
    assign_non_tensor(
        call.data,
        batch_num_tokens=sum(gather_objects(own_tokens, [view.dp])),
        dp_size=group_size(view.dp),
        sp_size=group_size(view.cp),
        num_micro_batch=len(cuts.rows),
    )

    # 2. Bring rows with a common prefix to one replica, compute them, and send the outputs home.
    needed = _needed_rows(call, rows)
    travelling = [_for_the_pass(call, rows[index]) for index in needed]
    regrouping = Regrouping(travelling, view.dp if _rows_are_alike(call, rows[0]) else None)
    outputs, computed = _compute(call, regrouping.send(travelling), cuts)
    saved = 1 - sum(gather_objects(computed, [view.dp])) / cuts.tokens
    if not view.is_last_stage:
        return {}, saved
    by_row = dict(zip(needed, regrouping.send_back(outputs)))
    outputs = [by_row.get(index) or _blank_output(call, row) for index, row in enumerate(rows)]

    # 3. Take the loss and the metrics on verl's own microbatches.
    result = _measure(call, rows, outputs, [needed or [0]] if call.skips_rows else cuts.rows)
    model_output = {
        name: value if name == "routed_experts" else value.to(view.device)
        for name, value in verls_outputs(outputs).items()
    }
    return result | {"model_output": model_output}, saved


def _needed_rows(call: VerlCall, rows: Sequence[Row]) -> list[int]:
    if not call.training:
        return list(range(len(rows)))
    scored = [index for index, row in enumerate(rows) if row[SCORED].any()]
    if not call.skips_rows or not scored:
        return scored
    with_advantage = [index for index in scored if _has_advantage(rows[index])]
    # verl averages its metrics over the replicas, so each needs a row to take them on.
    return with_advantage or [min(scored, key=lambda index: len(rows[index][SCORED]))]


def _has_advantage(row: Row) -> bool:
    return bool(row["advantages"].masked_select(row["response_mask"].bool()).any())


def _rows_are_alike(call: VerlCall, row: Row) -> bool:
    """Whether all replicas have padded their fields alike, so that their rows can be mixed."""
    shapes = {
        name: None if call.is_jagged(name) or name == ROUTES else tuple(value.shape)
        for name, value in _for_the_pass(call, row).items()
        if name != SCORED
    }
    first, *others = gather_objects((shapes, call.option("max_response_len")), [call.view.dp])
    return all(other == first for other in others)


def _for_the_pass(call: VerlCall, row: Row) -> Row:
    if call.training:
        return row
    return {name: row[name] for name in ("input_ids", ROUTES, TEMPERATURE) if name in row}


def _compute(call: VerlCall, rows: list[Row], cuts: Cuts) -> tuple[list[Row], int]:
    """Returns each row's outputs on the last stage, and how many positions were computed."""
    view = call.view
    temperature = _common_temperature(call, rows)
    loss = VerlLoss(call, rows, _loss_scale(call, cuts)) if call.training else None
    with _megatrons_forward(call):
        results = megatron_forward_backward(
            view.chunks,
            rlcores_batch(rows, training=call.training, temperatures=temperature is None),
            make_processor(call, loss, temperature),
            routes="routed_experts" if call.replays_routes else None,
            record_routes=call.records_routes,
            broadcast_results=False,
            # verl gives the vocabulary's padding a probability too.
            vocab_size=getattr(view.cores[0], "vocab_size", None),
            report=True,
            **budget_arguments(call, cuts),
        )
    computed = results["report"].computed_tokens
    if loss is not None:
        return loss.outputs, computed
    return _split_scores(call, rows, results) if view.is_last_stage else [], computed


def _common_temperature(call: VerlCall, rows: Sequence[Row]) -> float | None:
    """None if it differs between any two rows of any replicas."""
    own = {float(row[TEMPERATURE]) for row in rows if TEMPERATURE in row}
    temperatures = set().union(*gather_objects(own, [call.view.dp]))
    return None if len(temperatures) > 1 else max(temperatures, default=1.0)


def _loss_scale(call: VerlCall, cuts: Cuts) -> float:
    """verl multiplies its loss by the number of replicas, which rlcore adds up."""
    scale = 1 / group_size(call.view.dp)
    if call.view.config.calculate_per_token_loss:
        scale *= cuts.tokens / cuts.counted_tokens
    return scale


@contextlib.contextmanager
def _megatrons_forward(call: VerlCall) -> Iterator[None]:
    """With `use_fused_kernels`, verl has replaced it by one that returns logprobs."""
    with contextlib.ExitStack() as stack:
        for core in call.view.cores:
            if hasattr(core, "forward_backup"):
                stack.enter_context(override(core, forward=core.forward_backup))
        yield


def _split_scores(call: VerlCall, rows: Sequence[Row], results: dict[str, Any]) -> list[Row]:
    outputs = []
    for index, row in enumerate(rows):
        length = len(row["input_ids"])
        output = {
            verls_name: results[name][index, 1 : length + 1]
            for name, verls_name in output_names(call).items()
        }
        if call.records_routes:
            output["routed_experts"] = results["routed_experts"][index, :length]
        outputs.append(output)
    return outputs


def _blank_output(call: VerlCall, row: Row) -> Row:
    return dict.fromkeys(output_names(call).values(), torch.zeros(len(row["input_ids"])))


@torch.no_grad()
def _measure(
    call: VerlCall, rows: Sequence[Row], outputs: Sequence[Row], microbatches: list[list[int]]
) -> dict[str, Any]:
    if call.loss_function is None:
        return {"loss": [1.0] * len(microbatches), "metrics": {}}
    losses: list[float] = []
    metrics: dict[str, Any] = {}
    for members in microbatches:
        loss, of_microbatch = call.loss_function(
            model_output=verls_outputs([outputs[index] for index in members]),
            data=verls_microbatch(call, [rows[index] for index in members]),
            dp_group=call.view.dp,
        )
        losses.append(loss.item())
        append_to_dict(metrics, of_microbatch)
    return {"loss": losses, "metrics": metrics}
