"""Checksums that tell whether weights have changed."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from .._distributed import as_bytes

_WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)
_MIXER = -7046029254386353131  # 2^64 over the golden ratio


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
