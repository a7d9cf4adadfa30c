"""The memory behind the pages: one tensor for each of this rank's layers, which grows on demand."""

from __future__ import annotations

import os

import psutil
import torch
from torch import Tensor

from ..._attention import PAGE
from ..._megatron import ModelView
from ..._megatron.step import cache_entries_per_token
from ...offload import release_storage, restore_storage, storages_of

_GROWTH = 1.25
_SHARE_OF_FREE_MEMORY = 0.5  # the rest is for a prefill's activations and for logits


class KVCache:
    def __init__(self, view: ModelView) -> None:
        self._device = view.device
        self._page_bytes = PAGE * cache_entries_per_token(view) * view.config.params_dtype.itemsize
        self._layers: dict[int, Tensor] = {}
        self._pages = 0

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self._layers.values())

    def pages_within(self, budget: int | None) -> int:
        """None stands for a share of the memory that is free now."""
        if budget is None:
            budget = int(_SHARE_OF_FREE_MEMORY * _free_memory(self._device))
        return int(budget) // max(self._page_bytes, 1)  # a pipeline stage may have no layer

    def reserve(self, pages: int, limit: int) -> None:
        """Each layer grows when it is next used, so that only one at a time exists twice."""
        if pages > self._pages:
            self._pages = min(limit, max(pages, int(self._pages * _GROWTH)))

    def layer(self, number: int, key: Tensor, value: Tensor) -> Tensor:
        """[slots, heads, key d + value d], for a key and a value [..., heads, d]."""
        old = self._layers.get(number)
        if old is not None and len(old) == self._pages * PAGE:
            return old
        shape = (self._pages * PAGE, key.shape[-2], key.shape[-1] + value.shape[-1])
        new = self._layers[number] = key.new_empty(
            shape, dtype=torch.promote_types(key.dtype, value.dtype)
        )
        if old is not None:
            new[: len(old)] = old
        return new

    def clear(self) -> None:
        self._layers, self._pages = {}, 0

    def offload(self) -> None:
        for storage in storages_of(self._layers.values()):
            release_storage(storage)

    def restore(self) -> None:
        for storage in storages_of(self._layers.values()):
            restore_storage(storage)


def _free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    unused_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused_by_torch
