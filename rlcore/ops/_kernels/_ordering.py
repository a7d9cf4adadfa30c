"""Integers that sort like float32 logits. NaN sorts on top, and -0.0 equals 0.0."""

import math

import torch
from torch import Tensor

NO_KEY = -(2**63)
_ID_MASK = 2**32 - 1


def _flip_negatives(words: Tensor) -> Tensor:
    return words ^ ((words >> 31) & 0x7FFFFFFF)


def encode(logits: Tensor) -> Tensor:
    """int64 values in the range of int32."""
    return _flip_negatives((logits.float() + 0.0).masked_fill_(logits.isnan(), math.nan).view(torch.int32)).long()


def decode(ordered: Tensor) -> Tensor:
    return _flip_negatives(ordered.int()).view(torch.float32)


def digit(logits: Tensor, shift: int) -> Tensor:
    return ((encode(logits) + 2**31) >> shift) & 255


def pack(logits: Tensor, ids: Tensor) -> Tensor:
    """Keys that sort by logit, and among ties put the lower id first."""
    return (encode(logits) << 32) + (_ID_MASK - ids)


def unpack(keys: Tensor) -> tuple[Tensor, Tensor]:
    return decode(keys >> 32), _ID_MASK - (keys & _ID_MASK)
