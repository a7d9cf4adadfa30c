"""A head whose parameters FSDP2 has sharded. Its module is never called, so nothing else gathers them."""

from __future__ import annotations

from typing import Any

from .._checks import is_dtensor
from ._types import VocabShard


def whole_tensor(name: str, value: Any, shard: VocabShard | None) -> Any:
    """Gathers a DTensor. Its gradient is the mean over its mesh, as FSDP's is. Anything else comes back as it is."""
    if not is_dtensor(value):
        return value
    if getattr(shard, "group", None) is not None:
        raise TypeError(f"{name} is a DTensor, and shard= says that it is this rank's part; pass its to_local()")
    from torch.distributed.tensor import Partial

    mesh = value.device_mesh
    whole = value.full_tensor(grad_placements=[Partial()] * mesh.ndim)
    if whole.requires_grad:
        whole.register_hook(lambda gradient: gradient / mesh.size())
    return whole
