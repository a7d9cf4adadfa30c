"""Checksums, of bytes on the host and of tensors where they lie.

They show differences, and resist no attacker.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._memory import as_bytes

_INTEGERS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}  # by their size
_MIXER = -7046029254386353131  # 2^64 over the golden ratio


def digest(*parts: Any) -> int:
    """64 bits from strings, bytes or arrays.

    Sampled tokens follow from it, so it must stay the same function.
    """
    state = hashlib.blake2b(digest_size=8)
    for part in parts:
        state.update(part.encode(errors="backslashreplace") if isinstance(part, str) else part)
    return int.from_bytes(state.digest())


def row_checksums(value: Tensor) -> np.ndarray:
    """int64, one for each entry along the first dimension."""
    value = torch.view_as_real(value) if value.is_complex() else value
    width = value.shape[1:].numel()
    words = value.detach().view(_INTEGERS[value.element_size()]).reshape(len(value), width)
    places = _places(width, words.device)
    parts = words.split(max(1, _words_at_once(words.device) // max(1, width)))
    return (torch.cat([_sum_words(part, places) for part in parts]) * _MIXER).cpu().numpy()


def checksums_at(value: Tensor, where: np.ndarray) -> np.ndarray:
    """int64 [B, S], of the entries of `value` [B, S, ...] that `where` marks, and 0 elsewhere.

    It suits a large tensor: it copies a few entries at a time, and reads them in the widest words.
    """
    checksums, entry_bytes = np.zeros(where.shape, np.int64), value[:1, :1].nbytes
    if not (entry_bytes and where.any()):
        return checksums
    size = next(size for size in _INTEGERS if entry_bytes % size == 0)
    places = _places(entry_bytes // size, value.device)
    index = torch.as_tensor(np.stack(np.nonzero(where)), device=value.device)
    sums = []
    for rows, columns in index.split(max(1, _words_at_once(value.device) // len(places)), 1):
        words = as_bytes(value[rows, columns]).view(_INTEGERS[size])
        sums.append(_sum_words(words.view(len(rows), -1), places))
    checksums[where] = (torch.cat(sums) * _MIXER).cpu().numpy()
    return checksums


def tensor_checksums(tensors: Iterable[Tensor], device: torch.device) -> list[int]:
    """One for each piece of each tensor, in a single wait for the device."""
    places = _places(_words_at_once(device), device)
    sums = []
    for tensor in tensors:
        data = as_bytes(tensor).to(device)
        size = next(
            size for size in _INTEGERS if len(data) % size == data.storage_offset() % size == 0
        )
        sums += [
            _sum_words(part, places[: len(part)])
            for part in data.view(_INTEGERS[size]).split(len(places))
        ]
    return torch.stack(sums).tolist()


def _words_at_once(device: torch.device) -> int:
    """Few enough to stay in a CPU's cache, or enough to launch few kernels."""
    return 1 << 16 if device.type == "cpu" else 1 << 22


def _places(count: int, device: torch.device) -> Tensor:
    return torch.arange(1, count + 1, device=device) * _MIXER


def _sum_words(words: Tensor, places: Tensor) -> Tensor:
    """Over the last dimension.

    A plain sum misses a permutation, and any change that adds the same to many words, as halving or
    negating does. So each word is offset by its place, and scrambled, before the sum.
    """
    mixed = (words + places).mul_(_MIXER)
    return mixed.bitwise_xor_(mixed >> 29).sum(-1)
