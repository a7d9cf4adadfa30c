"""Integers that sort like float32 logits. NaN sorts on top, and -0.0 equals 0.0."""

import math

import torch
from torch import Tensor

NO_KEY = -(2**63)  # sorts below every key
_ID_MASK = 2**32 - 1


def _flip_negatives(words: Tensor) -> Tensor:
    """Float bits sort like integers, but backwards among the negatives. This is its own inverse."""
    return words ^ ((words >> 31) & 0x7FFFFFFF)


def encode(logits: Tensor) -> Tensor:
    """int64 values in the range of int32."""
    values = logits.float() + 0.0  # a copy, in which -0.0 has become 0.0
    values.masked_fill_(logits.isnan(), math.nan)  # a NaN with its sign bit set would sort last
    values = _flip_negatives(values.view(torch.int32))
    return values.long()


def decode(ordered: Tensor) -> Tensor:
    return _flip_negatives(ordered.int()).view(torch.float32)


def digit(logits: Tensor, bit_shift: int) -> Tensor:
    """One byte of the code, made unsigned so that higher digits mean higher logits."""
    return ((encode(logits) + 2**31) >> bit_shift) & 255


def pack(logits: Tensor, ids: Tensor) -> Tensor:
    """Keys that sort by logit, and among ties put the lower id first."""
    return (encode(logits) << 32) + (_ID_MASK - ids)


def unpack(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Logits and ids."""
    return decode(keys >> 32), _ID_MASK - (keys & _ID_MASK)


def logits_of(keys: Tensor) -> Tensor:
    """-inf where there is no key."""
    return decode(keys >> 32).masked_fill_(keys == NO_KEY, -math.inf)


def merge_candidates(
    keys: Tensor, count: int, lowest: Tensor, spilled: Tensor
) -> tuple[Tensor, Tensor]:
    """The best `count` of keys [rows, n], sorted, and the number of other logits that tie with the
    last.

    Beside `keys`, there are `spilled` [rows, lists] logits that tie with the keys `lowest`
    [rows, lists].
    """
    best = keys.topk(count).values
    last = best[:, -1:]
    left_out = (keys < last) & (keys >> 32 == last >> 32)
    return best, left_out.sum(1) + (spilled * (lowest >> 32 == last >> 32)).sum(1)
