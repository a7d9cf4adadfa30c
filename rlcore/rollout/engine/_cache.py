"""The memory behind the pages: one tensor for each of this rank's layers, which grows on demand."""

from __future__ import annotations

import os

import torch
from torch import Tensor

from ..._attention import PAGE
from ..._distributed import group_size
from ..._megatron.step import cache_entries_per_token, can_defer_head
from ...offload import release_storage, restore_storage, storages_of
from ._scheduler import PREFILL_TOKENS
from ._settings import EngineSettings

_GROWTH = 1.25
_SPARE_BYTES = 2 << 30  # for NCCL's and cuBLAS's buffers, and for gaps between allocations
_BYTES_PER_LOGIT = 16  # the logit, and float32 copies while it is drawn from


class KVCache:
    def __init__(self, settings: EngineSettings) -> None:
        self._settings, view = settings, settings.view
        self._device = view.device
        self._page_bytes = PAGE * cache_entries_per_token(view) * view.config.params_dtype.itemsize
        self._layers: dict[int, Tensor] = {}
        self._pages = 0

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self._layers.values())

    def pages_within(self, budget: int | None) -> int:
        """None stands for what the memory that is free now allows."""
        if budget is None:
            budget = default_budget(self._settings, self._device.type, _free_memory(self._device))
        return int(budget) // max(self._page_bytes, 1)  # a pipeline stage may have no layer

    def reserve(self, pages: int, limit: int) -> None:
        """Each layer grows when it is next used, so that only one at a time exists twice."""
        if pages > self._pages:
            self._pages = min(limit, max(pages, int(self._pages * _GROWTH)))

    def layer(self, number: int, key: Tensor, value: Tensor) -> Tensor:
        """[slots, heads, key d + value d], for a key and a value [..., heads, d]."""
        old = self._layers.get(number)
        if old is not None and old.shape[0] == self._pages * PAGE:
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


def fills_the_device(settings: EngineSettings, device_type: str) -> bool:
    """Whether the cache may take more than half of the free memory without being told to.

    A CPU shares its memory with other processes. A cache that outlasts `sleep` shares it with
    training, whose optimizer may not have its state yet.
    """
    is_freed_in_sleep = settings.kv_cache == "recompute"
    return settings.cache_bytes is None and device_type == "cuda" and is_freed_in_sleep


def default_budget(settings: EngineSettings, device_type: str, free: int) -> int:
    """Half of the free memory, or all of it less a reserve."""
    if not fills_the_device(settings, device_type):
        return free // 2
    # One layer's part exists twice while it grows, and while a prefill gathers its keys.
    layers = len(settings.view.layers())
    return max(free // 2, (free - _SPARE_BYTES - pass_bytes(settings)) * layers // (layers + 1))


def pass_bytes(settings: EngineSettings) -> int:
    """A generous estimate for the largest pass. Without autograd, that is one layer's activations
    and the logits.
    """
    view, config = settings.view, settings.view.config
    tp = group_size(view.tp)
    attention = 8 * config.num_attention_heads * config.kv_channels // tp
    mlp = 4 * config.ffn_hidden_size // tp
    if config.num_moe_experts:
        # Under expert parallelism, a rank's experts may get several times their share.
        copies = config.moe_router_topk * min(config.expert_model_parallel_size, 4)
        shared = config.moe_shared_expert_intermediate_size or 0
        mlp = max(mlp, 4 * (copies * (config.hidden_size + config.moe_ffn_hidden_size) + shared))
    tokens = PREFILL_TOKENS + settings.max_batch
    activations = tokens * (8 * config.hidden_size + attention + mlp) * config.params_dtype.itemsize
    # A head that cannot be deferred makes logits for every token.
    every_logit = 0 if can_defer_head(view.chunks[-1]) or not view.is_last_stage else tokens
    logit_bytes = settings.max_batch * _BYTES_PER_LOGIT + every_logit * 8
    return activations + logit_bytes * view.vocab_size // tp


def _free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        import psutil  # here, so that a clone runs on a GPU without it

        return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    unused_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused_by_torch
