"""Makes a model trainable."""

from __future__ import annotations

import dataclasses
from typing import Any

from .._checks import check_type
from .._distributed import collectively, differ_from_megatrons, group_rank
from .._entry import entry_point
from .._megatron import ModelView, view_or_raise
from .._megatron.build import parameters_by_expert
from .._megatron.step import freeze_tied_copies_alike

# Ranks that differ in one of these would make different collectives.
_SHARED_SETTINGS = (
    "use_distributed_optimizer",
    "overlap_grad_reduce",
    "overlap_param_gather",
    "grad_reduce_in_fp32",
)


@entry_point
def wrap_ddp(model: Any, ddp_config: Any = None, *, shard_optimizer: bool = False) -> list[Any]:
    """Wraps each chunk in Megatron's DDP, ready for `get_megatron_optimizer`.

    By default, gradients are float32, and every data-parallel replica holds the whole optimizer.
    `shard_optimizer=True` splits it among them, by turning on `use_distributed_optimizer` in a copy
    of `ddp_config`.

    Every rank of the model must call it, after freezing what is not to train. DDP takes the model's
    process groups.
    """
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    view = view_or_raise(model)
    ddp_config = ddp_config or DistributedDataParallelConfig(grad_reduce_in_fp32=True)

    with collectively(view.all_ranks) as ranks:
        check_type("ddp_config", ddp_config, DistributedDataParallelConfig)
        check_type("shard_optimizer", shard_optimizer, bool)
        if shard_optimizer:
            ddp_config = dataclasses.replace(ddp_config, use_distributed_optimizer=True)
        if any(isinstance(chunk, DistributedDataParallel) for chunk in view.chunks):
            raise ValueError("the model is already wrapped in DDP")
        view.check_resident(training=False)
        stage = group_rank(view.pp)
        ranks.compare(
            {f"{name} of stage {stage}": getattr(ddp_config, name) for name in _SHARED_SETTINGS}
        )

    freeze_tied_copies_alike(view)
    groups = view.groups if _has_own_data_groups(view) else None
    wrapped = []
    for index, (chunk, core) in enumerate(zip(view.chunks, view.cores)):
        options = {"disable_bucketing": index > 0, "pg_collection": groups}
        with parameters_by_expert(chunk):
            wrapped.append(DistributedDataParallel(core.config, ddp_config, chunk, **options))
    return wrapped


def _has_own_data_groups(view: ModelView) -> bool:
    """If not, DDP takes Megatron's global groups, since a model's collection may lack some that it
    needs.
    """
    if view.dp is None:
        return False
    own = {
        "data": view.dp,
        "context": view.cp,
        "expert_data": getattr(view.groups, "expt_dp", None),
    }
    return differ_from_megatrons(own)
