"""Checksums that tell whether weights have changed."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from .._distributed import as_bytes
from .._megatron import ModelView, adapters_are_off

_WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)
_SAMPLE_BYTES = 2048
_MIXER = -7046029254386353131  # 2^64 over the golden ratio


class WeightWatch:
    """Remembers which weights a cache was made with. If it is not `enabled`, they never differ."""

    def __init__(self, view: ModelView, enabled: bool) -> None:
        self._view, self.enabled = view, enabled
        self._checksums: list[int] | None = None
        self._sample: bytes | None = None
        self._without_lora = adapters_are_off(view)

    def switched(self) -> bool:
        """Whether the model has entered or left `without_lora` since, which no checksum shows."""
        return self._without_lora != adapters_are_off(self._view)

    def forget(self) -> None:
        self._checksums = self._sample = None

    def remember(self) -> None:
        """Unless it knows some already."""
        if self._checksums is None:
            self.differ()

    def differ(self, *, only_sample: bool = False) -> bool:
        """From those it knew. Unless it looks only at a sample of each tensor, it knows the present ones afterwards."""
        if self.switched() and not only_sample:
            self.forget()
            self._without_lora = adapters_are_off(self._view)
        if not self.enabled:
            return False
        device = self._view.device
        tensors = [tensor for core in self._view.cores for tensor in (*core.parameters(), *core.buffers())]
        starts = [as_bytes(tensor)[:_SAMPLE_BYTES].to(device) for tensor in tensors]
        sample = torch.cat(starts).cpu().numpy().tobytes()
        if only_sample:
            return sample != self._sample
        before, self._checksums, self._sample = self._checksums, checksums(tensors, device), sample
        return self._checksums != before


def checksums(tensors: Iterable[Tensor], device: torch.device) -> list[int]:
    """One for each piece of each tensor, in a single wait for the device.

    A plain sum of words misses a permutation, and any change that adds the same to many words, as halving or negating
    does. So each word is offset by its place, and scrambled, before the sum.
    """
    at_once = 1 << 16 if device.type == "cpu" else 1 << 22  # to stay in the cache, or to launch few kernels
    places = torch.arange(at_once, device=device) * _MIXER
    scratch = places.new_empty(2, at_once)
    sums = []
    for tensor in tensors:
        data = as_bytes(tensor).to(device)
        word = next(word for word in _WORDS if len(data) % word.itemsize == data.storage_offset() % word.itemsize == 0)
        for piece in data.view(word).split(at_once):
            mixed, high_bits = scratch[:, : len(piece)]
            torch.add(piece, places[: len(piece)], out=mixed).mul_(_MIXER)
            torch.bitwise_right_shift(mixed, 29, out=high_bits)
            sums.append(mixed.bitwise_xor_(high_bits).sum())
    return torch.stack(sums).tolist()
