"""Which pass serves a call.

Here the tokens are flat: targets are [tokens, K], and the mask is [tokens].
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from ._exchange import NO_TARGET
from ._head_tiles import HeadOptions
from ._kernels._types import Outputs
from ._linear import PickFromHidden, ScoreHidden
from ._options import Options
from ._support import Support, score_support
from ._token import PickLogits, ScoreLogits
from ._types import TokenScores, TopK


class Logits(NamedTuple):
    values: Tensor  # [outer, inner, V/tp]
    inplace: bool

    def score(
        self, targets: Tensor | None, k: int, mask: Tensor | None, options: Options
    ) -> tuple[Outputs, Tensor]:
        """Reads the whole vocabulary. Also returns the ids of the top `k`."""
        *outputs, ids = ScoreLogits.apply(self.values, targets, k, mask, options, self.inplace)
        return Outputs(*outputs), ids

    def pick(self, targets: Tensor, options: Options) -> Tensor:
        """Reads only the targets' logits."""
        return PickLogits.apply(self.values, targets, options, self.inplace)


class Head(NamedTuple):
    """As `Logits`, for logits that have yet to be computed."""

    hidden: Tensor  # [tokens, H]
    weight: Tensor
    bias: Tensor | None
    options: HeadOptions

    def score(
        self, targets: Tensor | None, k: int, mask: Tensor | None, options: Options
    ) -> tuple[Outputs, Tensor]:
        with torch.autocast(self.hidden.device.type, enabled=False):
            inputs = (self.hidden, self.weight, self.bias)
            *outputs, ids = ScoreHidden.apply(*inputs, targets, k, mask, options, self.options)
        return Outputs(*outputs), ids

    def pick(self, targets: Tensor, options: Options) -> Tensor:
        with torch.autocast(self.hidden.device.type, enabled=False):
            return PickFromHidden.apply(
                self.hidden, self.weight, self.bias, targets, options, self.options
            )


def score_top(source: Logits | Head, k: int, mask: Tensor | None, options: Options) -> TopK:
    outputs, ids = source.score(None, k, mask, options)
    return TopK(options.transform(outputs.target_logits.double()).float(), outputs.logprobs, ids)


def score_targets(
    source: Logits | Head,
    targets: Tensor,
    mask: Tensor | None,
    support_ids: Tensor | None,
    untruncated: bool,
    options: Options,
) -> TokenScores:
    if support_ids is None:
        outputs, _ = source.score(targets, 0, mask, options)
        return TokenScores(
            outputs.logprobs,
            outputs.untruncated_logprobs,
            outputs.entropy if options.entropy else None,
        )

    # One pass fetches the logits of the targets and of the support, and so checks the ids of both.
    support, count = Support.of(support_ids, mask), targets.shape[1]
    fetch = dataclasses.replace(options, top_k=None, top_p=1.0, entropy=False, support_from=count)
    if untruncated:
        # Id 0 stands in for padding, since a target that no rank holds would spoil the row's
        # gradient.
        outputs, _ = source.score(
            torch.cat([targets, support.ids.where(support.counted, 0)], 1), 0, mask, fetch
        )
        logits = outputs.target_logits
        untruncated_logprobs = outputs.untruncated_logprobs[:, :count]
    else:
        scored = targets if mask is None else targets.where(mask[:, None], NO_TARGET)
        logits = source.pick(
            torch.cat([scored, support.ids.where(support.counted, NO_TARGET)], 1), fetch
        )
        untruncated_logprobs = None
    outputs = score_support(support, logits[:, count:], targets, logits[:, :count], mask, options)
    return TokenScores(
        outputs.logprobs, untruncated_logprobs, outputs.entropy if options.entropy else None
    )
