"""A softmax over given ids alone.

Their logits make a small vocabulary of their own, which every rank holds whole.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ._exchange import NO_TARGET
from ._kernels._types import Outputs, Transform
from ._options import Options
from ._token import ScoreLogits


class Support(NamedTuple):
    """Each row's set of ids, as [rows, n]."""

    ids: Tensor  # sorted
    counted: Tensor  # false for padding, for repeats and in masked rows

    @staticmethod
    def of(ids: Tensor, mask: Tensor | None) -> Support:
        # With one more slot of padding, the first slot is always padding.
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
    options: Options,
) -> Outputs:
    """For targets [rows, K]. `target_logits` only tells the bad ones, by NaN."""
    if targets.is_cpu:
        empty = ~support.counted.any(1) if mask is None else mask & ~support.counted.any(1)
        if empty.any():
            raise ValueError(
                f"the support of token {empty.nonzero()[0].item()} is empty; mask that token"
            )

    # The soft cap comes first, since it would lift the padding's -inf. No gradient may pass through
    # a NaN.
    logits, softcap = support_logits, options.transform.softcap
    if softcap is not None:
        broken = logits.isnan()
        logits = logits.where(
            broken, Transform(1, softcap)(logits.masked_fill(broken, 0).double()).float()
        )
    logits = logits.where(support.counted, -math.inf)

    # A target outside the set takes the first slot, and so scores -inf with no gradient.
    slots, found = find_slots(support.ids, targets)
    slots = (slots * found).masked_fill_(target_logits.isnan(), NO_TARGET)
    width = logits.shape[1]
    own = Options(
        kernels=options.kernels,
        transform=Transform(options.transform.scale, softcap=None),
        group=None,
        vocab_start=0,
        local_vocab_size=width,
        vocab_size=width,
        top_k=None,
        top_p=1.0,
        entropy=options.entropy,
        most_elements=None,
    )
    *outputs, _, _ = ScoreLogits.apply(logits[None], slots, 0, mask, None, own, False)
    return Outputs(*outputs)
