"""Attention over a cache in which every sequence has its own length. Megatron's static cache has one for all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_GROWTH = 64  # tokens


@dataclass(frozen=True)
class Prefill:
    tokens: list[int]
    samples: int  # how many sequences go on from it


class Pass:
    """The flat tokens of one forward pass: one for each running slot, then the prefills, which take the next slots."""

    def __init__(self, positions: Sequence[int], prefills: Sequence[Prefill], device: torch.device) -> None:
        self.prefills, self.running = prefills, len(positions)
        self.slots = self.running + sum(prefill.samples for prefill in prefills)
        self.width = max(positions, default=-1) + 1
        self.longest = max([self.width, *(len(prefill.tokens) for prefill in prefills)])
        self.positions = torch.tensor(positions, dtype=torch.int64, device=device)
        self.rows = torch.arange(self.running, device=device)
        self.visible = (torch.arange(self.width, device=device) <= self.positions[:, None])[:, None, None]


class KVCache:
    """Running sequences fill the first slots, so decoding attends to a plain view."""

    def __init__(self) -> None:
        self.layers: dict[int, Tensor] = {}  # [2, slots, heads, capacity, head size]

    def attend(self, layer: int, step: Pass, scale: float | None, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[tokens, 1, heads, d] to [tokens, 1, heads * d]."""
        query, new = query[:, 0], torch.stack([key[:, 0], value[:, 0]], 1)
        cache, output = self._reserve(layer, step, new), query.new_zeros(query.shape)
        start = slot = step.running
        if step.running:
            cache[:, step.rows, :, step.positions] = new[:start]
            keys, values = cache[:, :start, :, : step.width]
            grouped = query[:start].unflatten(1, (key.shape[2], -1))  # a head's queries stand in for a query length
            attended = scaled_dot_product_attention(grouped, keys, values, step.visible, scale=scale)
            output[:start] = attended.flatten(1, 2)
        for prefill in step.prefills:
            end = start + len(prefill.tokens)
            own = new[start:end].permute(1, 2, 0, 3)[:, None]
            cache[:, slot : slot + prefill.samples, :, : end - start] = own
            keys, values = own.repeat_interleave(query.shape[1] // key.shape[2], 2)
            queries = query[start:end].transpose(0, 1)[None]
            (attended,) = scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scale)
            output[start:end] = attended.transpose(0, 1)
            start, slot = end, slot + prefill.samples
        return output.flatten(1)[:, None]

    def move(self, sources: list[int], targets: list[int], length: int) -> None:
        """Fills the slots of finished sequences with the last running ones."""
        if sources and self.layers:
            source, target = torch.tensor([sources, targets], device=next(iter(self.layers.values())).device)
            for cache in self.layers.values():
                cache[:, target, :, :length] = cache[:, source, :, :length]

    def _reserve(self, layer: int, step: Pass, new: Tensor) -> Tensor:
        cache = self.layers.get(layer)
        if cache is None or cache.shape[1] < step.slots or cache.shape[3] < step.longest:
            slots = max(step.slots, 0 if cache is None else cache.shape[1])
            capacity = step.longest + max(_GROWTH, step.longest // 4)
            old, cache = cache, new.new_zeros(2, slots, new.shape[2], capacity, new.shape[3])
            if old is not None:
                width = min(step.width, old.shape[3])
                cache[:, : step.running, :, :width] = old[:, : step.running, :, :width]
            self.layers[layer] = cache
        return cache
