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
from ._teacher import Teacher
from ._token import PickLogits, ScoreLogits
from ._types import TokenScores, TopK


class Scored(NamedTuple):
    """What a pass over the whole vocabulary gives."""

    outputs: Outputs
    top_ids: Tensor
    rest_logprobs: Tensor | None
    teacher_kl: Tensor | None = None


class Logits(NamedTuple):
    values: Tensor  # [outer, inner, V/tp]
    inplace: bool

    def score(
        self,
        targets: Tensor | None,
        k: int,
        mask: Tensor | None,
        options: Options,
        marked: Tensor | None = None,
    ) -> Scored:
        """Reads the whole vocabulary."""
        *outputs, ids, rest = ScoreLogits.apply(
            self.values, targets, k, mask, marked, options, self.inplace
        )
        return Scored(Outputs(*outputs), ids, rest)

    def pick(self, targets: Tensor, options: Options) -> Tensor:
        """Reads only the targets' logits."""
        return PickLogits.apply(self.values, targets, options, self.inplace)


class Head(NamedTuple):
    """As `Logits`, for logits that have yet to be computed."""

    hidden: Tensor  # [tokens, H]
    weight: Tensor
    bias: Tensor | None
    options: HeadOptions
    teacher: Teacher | None = None

    def score(
        self,
        targets: Tensor | None,
        k: int,
        mask: Tensor | None,
        options: Options,
        marked: Tensor | None = None,
    ) -> Scored:
        with torch.autocast(self.hidden.device.type, enabled=False):
            inputs = (self.hidden, self.weight, self.bias)
            *outputs, ids, rest, kl = ScoreHidden.apply(
                *inputs, targets, k, mask, marked, self.teacher, options, self.options
            )
        return Scored(Outputs(*outputs), ids, rest, kl)

    def pick(self, targets: Tensor, options: Options) -> Tensor:
        with torch.autocast(self.hidden.device.type, enabled=False):
            return PickFromHidden.apply(
                self.hidden, self.weight, self.bias, targets, options, self.options
            )


def score_top(source: Logits | Head, k: int, mask: Tensor | None, options: Options) -> TopK:
    outputs, ids, *_ = source.score(None, k, mask, options)
    return TopK(options.transform(outputs.target_logits.double()).float(), outputs.logprobs, ids)


def score_targets(
    source: Logits | Head,
    targets: Tensor,
    mask: Tensor | None,
    support_ids: Tensor | None,
    untruncated: bool,
    marked: Tensor | None,
    options: Options,
) -> TokenScores:
    if support_ids is None:
        # A truncated distribution's rest would take one more pass, after the thresholds are known.
        outputs, _, rest, kl = source.score(
            targets, 0, mask, options, None if options.truncated else marked
        )
        return TokenScores(
            outputs.logprobs,
            outputs.untruncated_logprobs,
            outputs.entropy if options.entropy else None,
            rest_logprobs=rest,
            teacher_kl=kl,
        )

    # One pass fetches the logits of the targets and of the support, and so checks the ids of both.
    support, count = Support.of(support_ids, mask), targets.shape[1]
    fetch = dataclasses.replace(options, top_k=None, top_p=1.0, entropy=False, support_from=count)
    untruncated_logprobs = kl = None
    if untruncated or (isinstance(source, Head) and source.teacher is not None):
        # Id 0 stands in for padding, since a target that no rank holds would spoil the row's
        # gradient.
        outputs, _, _, kl = source.score(
            torch.cat([targets, support.ids.where(support.counted, 0)], 1), 0, mask, fetch
        )
        logits = outputs.target_logits
        if untruncated:
            untruncated_logprobs = outputs.untruncated_logprobs[:, :count]
    else:
        scored = targets if mask is None else targets.where(mask[:, None], NO_TARGET)
        logits = source.pick(
            torch.cat([scored, support.ids.where(support.counted, NO_TARGET)], 1), fetch
        )
    outputs = score_support(support, logits[:, count:], targets, logits[:, :count], mask, options)
    entropy = outputs.entropy if options.entropy else None
    return TokenScores(outputs.logprobs, untruncated_logprobs, entropy, teacher_kl=kl)
