"""Process groups.

Inside rlcore, None is a group of one; a caller's None goes through `or_world` or `or_pipeline`.
"""

import sys
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

Group = Any  # a ProcessGroup, which some builds of torch do not define


def group_size(group: Group) -> int:
    return 1 if group is None else group.size()


def group_rank(group: Group) -> int:
    return 0 if group is None else group.rank()


def own_rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def or_world(group: Group) -> Group:
    if not dist.is_available():
        raise RuntimeError("this call needs torch.distributed, which this build of torch lacks")
    if not dist.is_initialized():
        raise RuntimeError("this call needs a process group; call rlcore.init_distributed() first")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group that holds this rank, not {group!r}")
    return dist.group.WORLD if group is None else group


def megatron_group(kind: str) -> Group:
    """Megatron's `get_<kind>_parallel_group()`, or None if Megatron is not set up."""
    state = sys.modules.get("megatron.core.parallel_state")
    if state is None or not state.model_parallel_is_initialized():
        return None
    return getattr(state, f"get_{kind}_parallel_group")()


def or_pipeline(group: Group) -> Group:
    or_world(group)
    group = megatron_group("pipeline_model") if group is None else group
    if group is None:
        raise RuntimeError(
            "Megatron's pipeline group is not set up; call rlcore.init_distributed() or pass group="
        )
    return group


def differ_from_megatrons(groups: Mapping[str, Group]) -> bool:
    """Whether any of these, by kind, has other ranks than Megatron's global group.

    None is left out.
    """
    pairs = [(group, megatron_group(kind)) for kind, group in groups.items() if group is not None]
    ranks = dist.get_process_group_ranks
    return any(default is None or ranks(group) != ranks(default) for group, default in pairs)
