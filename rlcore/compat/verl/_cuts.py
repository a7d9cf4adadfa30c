"""The microbatches that verl would have cut.

rlcore's pass has other ones. But verl's metrics are means over its own, and they tell how much a
pass may hold.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from verl.utils.tensordict_utils import assign_non_tensor
from verl.workers.engine.utils import prepare_micro_batches

from ..._distributed import all_reduce_max, collectively, group_size
from ...batching import Row
from ._call import VerlCall
from ._rows import jagged

_CUTTING_OPTIONS = ("use_dynamic_bsz", "micro_batch_size_per_gpu", "force_group_size")
_FP8_MULTIPLE = 16


class Cuts(NamedTuple):
    rows: list[list[int]]  # of each microbatch on this replica
    # The rest is about all replicas.
    longest_row: int
    most_tokens: int  # in a microbatch
    most_padded: int  # the same, with its rows padded to its longest
    tokens: int
    # verl's per-token loss rounds each microbatch's tokens down to a multiple of the CP size.
    counted_tokens: int


def cut_as_verl_does(call: VerlCall, rows: Sequence[Row]) -> Cuts:
    view, lengths = call.view, [len(row["input_ids"]) for row in rows]
    cp = group_size(view.cp)
    (longest,) = all_reduce_max([max(lengths)], [view.dp])

    ids = jagged([row["input_ids"] for row in rows])
    data = TensorDict({"input_ids": ids, "row": torch.arange(len(rows))}, batch_size=len(rows))
    given = call.options()
    assign_non_tensor(data, **{name: given[name] for name in _CUTTING_OPTIONS if name in given})
    if call.option("use_dynamic_bsz", True):
        # verl refuses a row above its budget, which rlcore runs in pieces.
        budget = max(call.data["max_token_len_per_gpu"] * cp, longest)
        assign_non_tensor(data, max_token_len_per_gpu=budget)
    divisor = view.config.microbatch_group_size_per_vp_stage if len(view.chunks) > 1 else None

    with collectively([view.dp]) as replicas:
        microbatches, _ = prepare_micro_batches(data, view.dp, num_batches_divided_by=divisor)
        cuts = [microbatch["row"].tolist() for microbatch in microbatches]
        by_replica = replicas.gather([[lengths[row] for row in cut] for cut in cuts])
    sizes = [cut for replica in by_replica for cut in replica]
    return Cuts(
        rows=cuts,
        longest_row=longest,
        most_tokens=max(map(sum, sizes)),
        most_padded=max(len(cut) * max(cut) for cut in sizes),
        tokens=sum(map(sum, sizes)),
        counted_tokens=sum(sum(cut) // cp * cp for cut in sizes),
    )


def budget_arguments(call: VerlCall, cuts: Cuts) -> dict[str, Any]:
    """For `megatron_forward_backward`, so that no microbatch is larger than verl's may be."""
    view = call.view
    # Users turn packing off where their attention kernel cannot take packs. rlcore's own can.
    if not call.engine.engine_config.use_remove_padding and not call.share_prefixes:
        return {"micro_batch_size": cuts.most_padded // cuts.longest_row}
    tokens = cuts.most_tokens
    if call.option("use_dynamic_bsz", True):
        tokens = call.data["max_token_len_per_gpu"] * group_size(view.cp)
    if not call.training:
        tokens += 1  # see `rlcores_batch`
    # verl's budget does not count padding, and rlcore's does.
    multiple = 2 * group_size(view.cp) * group_size(view.tp)
    multiple *= _FP8_MULTIPLE if view.config.fp8 else 1
    return {
        "max_tokens": math.ceil(tokens / multiple) * multiple,
        "share_prefixes": call.share_prefixes,
    }
