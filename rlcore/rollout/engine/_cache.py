"""The memory behind the pages and the recurrent states, layer by layer. It grows on demand."""

from __future__ import annotations

import math
import os
from typing import NamedTuple

import torch
from torch import Tensor

from ..._attention import PAGE
from ..._distributed import group_size
from ..._megatron import ModelView
from ..._megatron.step import cache_entries_per_token, can_defer_head, is_recurrent
from ..._recurrence import RecurrentStates
from ...offload import release_storage, restore_storage, storages_of
from ._scheduler import PREFILL_TOKENS, CacheSize
from ._settings import EngineSettings

_GROWTH = 1.25
_SPARE_BYTES = 2 << 30  # for NCCL's and cuBLAS's buffers, and for gaps between allocations
_BYTES_PER_LOGIT = 16  # the logit, and float32 copies while it is drawn from
_BYTES_PER_CHANNEL = 64
_STATE_COPIES = 10
_NO_LIMIT = 1 << 60


class _StateShape(NamedTuple):
    """Of one sequence in one layer, as in `RecurrentStates`."""

    tail: tuple[int, int]
    matrices: tuple[int, int, int]

    def nbytes(self, dtype: torch.dtype) -> int:
        tail_bytes = math.prod(self.tail) * dtype.itemsize
        return tail_bytes + math.prod(self.matrices) * _matrix_dtype(dtype).itemsize


def _matrix_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _state_shapes(view: ModelView) -> dict[int, _StateShape]:
    """By the numbers of this rank's recurrent layers."""
    shapes = {}
    for layer in view.layers():
        if is_recurrent(getattr(layer, "self_attention", None)):
            sizes, key_heads = layer.self_attention.sizes, layer.self_attention.key_heads
            shapes[layer.layer_number] = _StateShape(
                tail=(sizes.width - 1, key_heads * sizes.channels),
                matrices=(key_heads * sizes.values_per_key, sizes.key_size, sizes.value_size),
            )
    return shapes


class KVCache:
    def __init__(self, settings: EngineSettings) -> None:
        self._settings, view = settings, settings.view
        dtype = view.config.params_dtype
        # Either may be 0, since a pipeline stage may have no layer of that kind.
        self._page_bytes = PAGE * cache_entries_per_token(view) * dtype.itemsize
        self._state_shapes = _state_shapes(view)
        self.state_bytes = sum(shape.nbytes(dtype) for shape in self._state_shapes.values())
        self._layers: dict[int, Tensor] = {}
        self._states: dict[int, RecurrentStates] = {}
        self._pages = self._slots = 0

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors())

    def states_within(self, budget: int) -> int:
        """They may take half of it, or all if this rank has no pages.

        The split is fixed, since memory that either kind has taken is not given back.
        """
        settings = self._settings
        # Without reuse, there is about one snapshot for each running prompt.
        useful = _NO_LIMIT if settings.reuse_prefixes else 2 * settings.max_batch
        if not self.state_bytes:
            return useful
        share = budget // 2 if self._page_bytes else budget
        return max(1, min(useful, share // self.state_bytes))

    def pages_within(self, budget: int, states: int) -> int:
        """Beside that many states."""
        rest = budget - states * self.state_bytes
        if rest < 0:
            return 0
        return rest // self._page_bytes if self._page_bytes else budget

    def reserve(self, size: CacheSize, limit: CacheSize) -> None:
        """Each layer grows when it is next used, so that only one at a time exists twice."""
        if size.pages > self._pages:
            self._pages = min(limit.pages, max(size.pages, int(self._pages * _GROWTH)))
        if size.states > self._slots:
            self._slots = min(limit.states, max(size.states, int(self._slots * _GROWTH)))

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

    def states(self, number: int) -> RecurrentStates:
        """One in each slot. They outlast a call, so their dtype does not follow autocast."""
        old = self._states.get(number)
        if old is not None and old.tails.shape[0] == self._slots:
            return old
        shape, view = self._state_shapes[number], self._settings.view
        dtype, device = view.config.params_dtype, view.device
        new = self._states[number] = RecurrentStates(
            torch.empty(self._slots, *shape.tail, dtype=dtype, device=device),
            torch.empty(self._slots, *shape.matrices, dtype=_matrix_dtype(dtype), device=device),
        )
        for new_part, old_part in zip(new, old or ()):
            new_part[: len(old_part)] = old_part
        return new

    def clear(self) -> None:
        self._layers, self._states = {}, {}
        self._pages = self._slots = 0

    def offload(self) -> None:
        for storage in storages_of(self._tensors()):
            release_storage(storage)

    def restore(self) -> None:
        for storage in storages_of(self._tensors()):
            restore_storage(storage)

    def _tensors(self) -> list[Tensor]:
        states = [part for layer in self._states.values() for part in layer]
        return [*self._layers.values(), *states]


def rank_budget(settings: EngineSettings) -> int:
    """`cache_bytes`, or else what the memory that is free now allows."""
    if settings.cache_bytes is not None:
        return int(settings.cache_bytes)
    device = settings.view.device
    return default_budget(settings, device.type, _free_memory(device))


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
    # Nearly all of the cache may belong to one kind of layer, so the rarer kind counts.
    recurrent = len(_state_shapes(settings.view))
    attending = len(settings.view.layers()) - recurrent
    layers = min(recurrent, attending) or recurrent + attending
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
    return activations + _recurrence_bytes(settings, tokens) + logit_bytes * view.vocab_size // tp


def _recurrence_bytes(settings: EngineSettings, tokens: int) -> int:
    """A prefill has float32 terms for each token, and a few copies of each leg's state."""
    dtype = settings.view.config.params_dtype
    layers = [
        tokens * shape.tail[1] * _BYTES_PER_CHANNEL
        + settings.max_batch * shape.nbytes(dtype) * _STATE_COPIES
        for shape in _state_shapes(settings.view).values()
    ]
    return max(layers, default=0)


def _free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        import psutil  # here, so that a clone runs on a GPU without it

        return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    unused_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused_by_torch
