"""A softmax over given ids alone. It has only a few columns, so it is plain autograd in float64."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ._kernels._types import Transform


class Support(NamedTuple):
    """Each row's set of ids, as [rows, n]."""

    ids: Tensor  # sorted
    counted: Tensor  # false for padding, for repeats and in masked rows

    @staticmethod
    def of(ids: Tensor, mask: Tensor | None) -> Support:
        # With one more slot of padding, no set has width 0, and every id has a neighbour before it.
        ids = torch.nn.functional.pad(ids, (0, 1), value=-1).sort().values
        counted = (ids != -1) & (ids != ids.roll(1, 1))
        return Support(ids, counted if mask is None else counted & mask[:, None])


def find_slots(sorted_ids: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The first slot of each target among its row's ids, and whether it is there at all."""
    slots = torch.searchsorted(sorted_ids, targets).clamp_(max=sorted_ids.shape[1] - 1)
    return slots, sorted_ids.gather(1, slots) == targets


def score_support(
    support: Support,
    support_logits: Tensor,
    targets: Tensor,
    target_logits: Tensor,
    mask: Tensor | None,
    transform: Transform,
    entropy: bool,
) -> tuple[Tensor, Tensor | None]:
    """The logprobs of targets [rows, K], and the entropy. `target_logits` only tells bad targets, by NaN."""
    scored = torch.ones_like(support.counted[:, :1]) if mask is None else mask[:, None]
    if scored.is_cpu and len(empty := (scored[:, 0] & ~support.counted.any(1)).nonzero()):
        raise ValueError(f"the support of token {empty[0].item()} is empty; mask that token")

    # Logits that do not count may be NaN, and must reach no gradient.
    scaled = transform(support_logits.where(support.counted, 0).double())
    all_logprobs = scaled.masked_fill(scored & ~support.counted, -math.inf).log_softmax(1)

    # A target of probability 0 scores a constant -inf. A broken row or a bad target stays NaN.
    slots, found = find_slots(support.ids, targets)
    logprobs = all_logprobs.gather(1, slots)
    impossible = (~found & ~logprobs.isnan()) | logprobs.isneginf()
    logprobs = logprobs.masked_fill(impossible, -math.inf).masked_fill(target_logits.isnan(), math.nan)
    logprobs = logprobs.where(scored, 0).float()
    if not entropy:
        return logprobs, None
    terms = all_logprobs.exp() * all_logprobs.masked_fill(all_logprobs.isneginf(), 0)
    return logprobs, (-terms.sum(1)).where(scored[:, 0], 0).float()
