"""Post-processors: what to make of the last stage's output."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from .._checks import check_choice, check_int, check_positive, check_type
from ..batching import Microbatch
from ..losses import BradleyTerryLoss, LossFn, Metrics, Scores, Totals
from ..ops import Sampling, TokenScores
from ._output import ModelOutput
from ._traits import if_instance


class PostProcessor(Protocol):
    """Anything with `token_outputs`. docs/losses.md describes the optional members: `loss`,
    `fused_head`, `share_prefixes`, `target_fields`, `required_fields`, `optional_fields` and
    `rows_per_group`.
    """

    def token_outputs(self, output: ModelOutput, microbatch: Microbatch) -> dict[str, Tensor]:
        """Tensors [b, s, ...] for this rank's tokens, aligned with `microbatch.targets` and equal
        on all TP ranks.
        """


@dataclass(kw_only=True)
class _LanguageHead:
    sampling: Sampling | None = None
    chunk_size: int | None = None
    fused_head: bool = True
    cache_bytes: int = 2 << 30
    logits_dtype: torch.dtype | None = None
    softcap: float | None = None  # an old pickle lacks it, and reads this default

    _needs_value_head: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_type("sampling", self.sampling, Sampling, optional=True)
        check_int("chunk_size", self.chunk_size, optional=True)
        check_int("cache_bytes", self.cache_bytes, 0)
        check_choice("logits_dtype", self.logits_dtype, (None, torch.float32))
        check_positive("softcap", self.softcap, optional=True)

    @property
    def _softcap(self) -> float | None:
        """Under a private name for the traits, since a user's own class may use `softcap` for
        something else.
        """
        return self.softcap

    def _options(self, microbatch: Microbatch) -> dict[str, Any]:
        names = ("sampling", "softcap", "chunk_size", "cache_bytes", "logits_dtype")
        return {"mask": microbatch.mask} | {name: getattr(self, name) for name in names}


@dataclass(kw_only=True)
class _TokenScorer(_LanguageHead):
    # An old pickle lacks these two, and reads the class's defaults.
    support: str | None = None
    untruncated: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.support is not None and not isinstance(self.support, str):
            raise TypeError(
                "support must be the name of a field of the batch, "
                f"not {type(self.support).__name__}"
            )
        check_type("untruncated", self.untruncated, bool)

    @property
    def _support_field(self) -> str | None:
        """Under a private name for the traits, since a user's own class may use `support` for
        something else.
        """
        return self.support if isinstance(self.support, str) else None

    @property
    def _wants_untruncated(self) -> bool:
        return self.untruncated

    def _scores(
        self, output: ModelOutput, microbatch: Microbatch, ids: Tensor, entropy: bool
    ) -> TokenScores:
        options = self._options(microbatch)
        if self._support_field is not None:
            if self.support not in microbatch.fields:
                raise ValueError(
                    f"the microbatch has no field {self.support!r}, only {list(microbatch.fields)}"
                )
            options["support"] = microbatch.fields[self._support_field]
        return output.logprobs(ids, entropy=entropy, untruncated=self._wants_untruncated, **options)


class _Loss:
    """Passes on what the loss declares, one member for each, so that reading the traits reads each
    once.
    """

    loss_fn: LossFn

    @property
    def required_fields(self) -> Any:
        return getattr(self.loss_fn, "required_fields", ())

    @property
    def optional_fields(self) -> Any:
        return getattr(self.loss_fn, "optional_fields", {})

    @property
    def rows_per_group(self) -> int:
        return getattr(self.loss_fn, "rows_per_group", 1)

    def loss(
        self, outputs: Mapping[str, Tensor], batch: Mapping[str, Any], totals: Totals
    ) -> tuple[Tensor, Metrics]:
        return self.loss_fn(Scores(**outputs, support=None), batch, totals)

    def _check_loss(self) -> None:
        if not callable(self.loss_fn) or isinstance(self.loss_fn, type):
            raise TypeError(
                f"loss_fn must be a function or an instance of a loss, not {self.loss_fn!r}"
            )


@dataclass(kw_only=True)
class LogprobsPostProcessor(_TokenScorer):
    """Gives "logprobs", and "entropy" and "untruncated_logprobs" if asked for.

    `support` names a [B, S, K] field of kept sets, padded with -1, which take the place of top-k
    and top-p. Without it, a `sampling` that truncates also gives "untruncated_logprobs".
    """

    entropy: bool = False

    def token_outputs(self, output: ModelOutput, microbatch: Microbatch) -> dict[str, Tensor]:
        scores = self._scores(output, microbatch, microbatch.targets, self.entropy)
        outputs = {"logprobs": scores.logprobs}
        truncates = self.sampling is not None and (
            self.sampling.top_k is not None or self.sampling.top_p < 1
        )
        if scores.untruncated_logprobs is not None and (self.untruncated or truncates):
            outputs["untruncated_logprobs"] = scores.untruncated_logprobs
        return outputs if scores.entropy is None else outputs | {"entropy": scores.entropy}


@dataclass
class TopkLogitsPostProcessor(_LanguageHead):
    """Gives "topk_logits", "topk_logprobs" and "topk_indices"."""

    k: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("k", self.k)

    def token_outputs(self, output: ModelOutput, microbatch: Microbatch) -> dict[str, Tensor]:
        top = output.topk(self.k, **self._options(microbatch))
        return {
            "topk_logits": top.logits,
            "topk_logprobs": top.logprobs,
            "topk_indices": top.indices,
        }


@dataclass
class LossPostProcessor(_Loss, _TokenScorer):
    """Trains on `loss_fn(scores, batch, totals)`.

    `candidates` names a [B, S, k] field of further ids to score.

    `support` names a [B, S, K] field of kept sets, padded with -1, which take the place of top-k
    and top-p. `scores.untruncated_logprobs` is then None unless `untruncated` is set.

    `entropy`, `candidates` and `untruncated` are also read from attributes of `loss_fn`.
    """

    loss_fn: LossFn
    _: KW_ONLY
    entropy: bool = False
    candidates: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_loss()
        self.entropy = self.entropy or bool(getattr(self.loss_fn, "entropy", False))
        self.candidates = self.candidates or getattr(self.loss_fn, "candidates", None)
        check_type("candidates", self.candidates, str, optional=True)

    @property
    def target_fields(self) -> tuple[str, ...]:
        return () if self.candidates is None else (self.candidates,)

    @property
    def candidate_vocab_size(self) -> int | None:
        return getattr(self.loss_fn, "candidate_vocab_size", None)

    @property
    def _wants_untruncated(self) -> bool:
        return self.untruncated or bool(
            if_instance(getattr(self.loss_fn, "untruncated", False), int)
        )

    def loss(
        self, outputs: Mapping[str, Tensor], batch: Mapping[str, Any], totals: Totals
    ) -> tuple[Tensor, Metrics]:
        return self.loss_fn(Scores(**outputs, support=self._support_field), batch, totals)

    def token_outputs(self, output: ModelOutput, microbatch: Microbatch) -> dict[str, Tensor]:
        ids = microbatch.targets[..., None]
        if self.candidates is not None:
            candidates = microbatch.fields[self.candidates].to(ids.dtype)
            lacking = self._lacking(candidates, output.shard.vocab_size, microbatch.mask)
            ids = torch.cat([ids, candidates.masked_fill(lacking, 0)], -1)
        scores = self._scores(output, microbatch, ids, self.entropy)
        outputs = {"logprobs": scores.logprobs[..., 0]}
        if scores.untruncated_logprobs is not None:
            outputs["untruncated_logprobs"] = scores.untruncated_logprobs[..., 0]
        if self.candidates is not None:
            outputs["candidate_logprobs"] = scores.logprobs[..., 1:].masked_fill(lacking, -math.inf)
        return outputs if scores.entropy is None else outputs | {"entropy": scores.entropy}

    def _lacking(self, candidates: Tensor, vocab_size: int | None, mask: Tensor | None) -> Tensor:
        """The scored candidates that are in the loss's larger vocabulary, and not in
        the model's.
        """
        larger = self.candidate_vocab_size
        if larger is None or vocab_size is None:
            return torch.zeros_like(candidates, dtype=torch.bool)
        lacking = (candidates >= vocab_size) & (candidates < larger)
        return lacking if mask is None else lacking & (mask != 0)[..., None]


def _values(output: ModelOutput, microbatch: Microbatch) -> Tensor:
    if output.logits.shape[-1] != 1:
        raise ValueError(
            "values need a model with a value head, as from load_pretrained(head='value')"
        )
    values = output.logits[..., 0].float()
    return values if microbatch.mask is None else values.masked_fill(microbatch.mask == 0, 0)


class ValuesPostProcessor:
    """Gives "values", each the value before its token, from a model with a value head."""

    _needs_value_head: ClassVar[bool] = True

    def token_outputs(self, output: ModelOutput, microbatch: Microbatch) -> dict[str, Tensor]:
        return {"values": _values(output, microbatch)}


@dataclass
class ValueLossPostProcessor(_Loss, ValuesPostProcessor):
    """Trains a model with a value head on `loss_fn(scores, batch, totals)`, which reads
    `scores.values`.
    """

    loss_fn: LossFn

    def __post_init__(self) -> None:
        self._check_loss()


class SequenceScorePostProcessor:
    """Gives "sequence_scores" [B]: the value head's output at each row's last token, as a sequence
    classifier does.

    A row scores 0 if it is empty, if `sample_mask` drops it, or if `token_mask` selects none of its
    tokens.
    """

    _needs_value_head: ClassVar[bool] = True
    _per_sequence: ClassVar[bool] = True

    def token_outputs(self, output: ModelOutput, microbatch: Microbatch) -> dict[str, Tensor]:
        return {"sequence_scores": _values(output, microbatch)}


@dataclass
class SequenceLossPostProcessor(_Loss, SequenceScorePostProcessor):
    """Trains a sequence classifier on `loss_fn(scores, batch, totals)`, which reads
    `scores.sequence_scores` [b].
    """

    loss_fn: LossFn

    def __post_init__(self) -> None:
        self._check_loss()
        kind = type(self.loss_fn)
        if kind.__module__.startswith("rlcore.losses.") and kind is not BradleyTerryLoss:
            raise TypeError(
                f"{kind.__name__} needs a score for each token, "
                "and a sequence classifier has one per row"
            )

    def loss(
        self, outputs: Mapping[str, Tensor], batch: Mapping[str, Any], totals: Totals
    ) -> tuple[Tensor, Metrics]:
        # A row's output is 0 except at its last token.
        scores = Scores(outputs["mask"], sequence_scores=outputs["sequence_scores"].sum(1))
        return self.loss_fn(scores, batch, totals)
