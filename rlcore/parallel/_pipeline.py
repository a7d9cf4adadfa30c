"""Broadcasts between pipeline stages. `group` defaults to Megatron's pipeline group."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._checks import check_type
from .._distributed import Group, collectively, or_pipeline
from .._entry import entry_point
from ._rollouts import broadcast_items


@entry_point
def broadcast_object_across_pp(
    obj: Any, *, group: Group = None, allow_replicas: bool = False
) -> Any:
    """Returns `obj` from the one stage where it is not None.

    With `allow_replicas`, several stages may hold it, and all get the first one's.
    """
    group = or_pipeline(group)
    with collectively([group]) as stages:
        claims = stages.gather((obj is not None, bool(allow_replicas)))
    ranks = dist.get_process_group_ranks(group)
    owners = [rank for rank, (owns, _) in zip(ranks, claims) if owns]
    if not owners:
        raise ValueError(f"the object is None on all of ranks {ranks}; one stage must own it")
    if len(owners) > 1 and not all(allowed for _, allowed in claims):
        raise ValueError(
            f"ranks {owners} all own the object; pass allow_replicas=True to take the first"
        )
    return broadcast_items([obj], owners[0], group)[0]


@entry_point
def broadcast_tensors_from_last_stage(
    tensors: Mapping[str, Tensor | None] | None, *, group: Group = None
) -> dict[str, Tensor | None]:
    """Returns the last stage's tensors, whose values may be None.

    What other stages pass is ignored.
    """
    group = or_pipeline(group)
    last = dist.get_process_group_ranks(group)[-1]

    with collectively([group]):
        if dist.get_rank() == last:
            if tensors is None:
                raise ValueError("the last stage passed None instead of its tensors")
            check_type("tensors", tensors, Mapping)
            for name, tensor in tensors.items():
                check_type(f"tensors[{name!r}]", tensor, Tensor, optional=True)

    items = list(tensors.items()) if dist.get_rank() == last and tensors else []
    return dict(broadcast_items(items, last, group))


@entry_point
def broadcast_loss_metrics_from_last_stage(metrics: Any, *, group: Group = None) -> Any:
    """Returns the last stage's metrics: any picklable value, None included.

    What other stages pass is ignored.
    """
    group = or_pipeline(group)
    return broadcast_items([metrics], dist.get_process_group_ranks(group)[-1], group)[0]
