"""Post-processors: what to make of the last stage's output."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from .._checks import check_choice, check_int, check_positive, check_type
from ..batching import Microbatch
from ..losses import KL_DIRECTIONS, BradleyTerryLoss, LossFn, Metrics, Scores, Totals
from ..ops import Sampling, TokenScores
from ._output import NEEDS_HIDDEN_STATES, ModelOutput
from ._teacher import TEACHER_FIELD, TeacherHead
from ._traits import if_instance


class PostProcessor(Protocol):
    """Anything with `token_outputs`. docs/guides/custom-loss.md describes the optional members:
    `loss`, `fused_head`, `share_prefixes`, `target_fields`, `required_fields`, `optional_fields`
    and `rows_per_group`.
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
        self, output: ModelOutput, microbatch: Microbatch, ids: Tensor, entropy: bool, **more: Any
    ) -> TokenScores:
        options = self._options(microbatch) | more
        if self._support_field is not None:
            options["support"] = _field(microbatch, self._support_field)
        return output.logprobs(ids, entropy=entropy, untruncated=self._wants_untruncated, **options)


def _field(microbatch: Microbatch, name: str) -> Tensor:
    if name not in microbatch.fields:
        raise ValueError(f"the microbatch has no field {name!r}, only {list(microbatch.fields)}")
    return microbatch.fields[name]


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
        return self.loss_fn(Scores(**outputs, support=None, kl_direction=None), batch, totals)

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

    `candidates` names a [B, S, k] field of further ids, which are scored as "candidate_logprobs".
    """

    entropy: bool = False
    candidates: str | None = None  # an old pickle lacks it, and reads this default

    def __post_init__(self) -> None:
        super().__post_init__()
        check_type("candidates", self.candidates, str, optional=True)

    @property
    def _head_field(self) -> str | None:
        """Not `target_fields`, which a user's subclass may assign to."""
        return if_instance(self.candidates, str)

    def token_outputs(self, output: ModelOutput, microbatch: Microbatch) -> dict[str, Tensor]:
        ids = microbatch.targets[..., None]
        if self._head_field is not None:
            ids = torch.cat([ids, _field(microbatch, self._head_field).to(ids.dtype)], -1)
        scores = self._scores(output, microbatch, ids, self.entropy)
        outputs = {"logprobs": scores.logprobs[..., 0]}
        if self._head_field is not None:
            outputs["candidate_logprobs"] = scores.logprobs[..., 1:]
        truncates = self.sampling is not None and (
            self.sampling.top_k is not None or self.sampling.top_p < 1
        )
        if scores.untruncated_logprobs is not None and (self.untruncated or truncates):
            outputs["untruncated_logprobs"] = scores.untruncated_logprobs[..., 0]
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


class HiddenStatesPostProcessor:
    """Gives "hidden_states" [B, S, H] in the model's dtype, without computing any logits.

    Entry t is what the head reads to predict token t.
    """

    fused_head: ClassVar[bool] = True
    _needs_hidden_states: ClassVar[bool] = True

    def token_outputs(self, output: ModelOutput, microbatch: Microbatch) -> dict[str, Tensor]:
        states, mask = output.hidden_states, microbatch.mask
        if states is None:
            raise ValueError(f"{type(self).__name__} {NEEDS_HIDDEN_STATES}")
        return {"hidden_states": states if mask is None else states.where(mask[..., None] != 0, 0)}


@dataclass
class LossPostProcessor(_Loss, _TokenScorer):
    """Trains on `loss_fn(scores, batch, totals)`.

    `candidates` names a [B, S, k] field of further ids to score.

    `support` names a [B, S, K] field of kept sets, padded with -1, which take the place of top-k
    and top-p. `scores.untruncated_logprobs` is then None unless `untruncated` is set.

    With `teacher_weight`, from `head_weight(teacher)`, and the field "teacher_hidden_states", it
    fills `scores.teacher_kl`. That is over the whole vocabulary, with both models at the
    temperature of `sampling`. `kl_direction` is "reverse" by default: KL(model || teacher).

    `entropy`, `candidates`, `untruncated` and `kl_direction` are also read from attributes of
    `loss_fn`.
    """

    loss_fn: LossFn
    _: KW_ONLY
    entropy: bool = False
    candidates: str | None = None
    # An old pickle lacks these four, and reads the class's defaults.
    teacher_weight: Tensor | None = field(default=None, repr=False, compare=False)
    teacher_bias: Tensor | None = field(default=None, repr=False, compare=False)
    teacher_softcap: float | None = None
    kl_direction: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_loss()
        # A user's subclass may use these names for something else, such as a term's coefficient.
        if type(self) is LossPostProcessor or isinstance(self.teacher_weight, Tensor):
            self._check_teacher()
        self.entropy = self.entropy or bool(getattr(self.loss_fn, "entropy", False))
        self.candidates = self.candidates or getattr(self.loss_fn, "candidates", None)
        check_type("candidates", self.candidates, str, optional=True)

    def _check_teacher(self) -> None:
        check_type("teacher_weight", self.teacher_weight, Tensor, optional=True)
        check_type("teacher_bias", self.teacher_bias, Tensor, optional=True)
        check_positive("teacher_softcap", self.teacher_softcap, optional=True)
        check_choice("kl_direction", self.kl_direction, (None, *KL_DIRECTIONS))
        declared = getattr(self.loss_fn, "kl_direction", None)
        if self.kl_direction and declared in KL_DIRECTIONS and declared != self.kl_direction:
            raise ValueError(
                f"kl_direction is {self.kl_direction!r}, but the loss's is {declared!r}; "
                "leave it to the loss"
            )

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

    @property
    def _wants_rest(self) -> bool:
        return getattr(self.loss_fn, "rest_logprobs", False) is True

    @property
    def _wants_teacher(self) -> bool:
        return getattr(self.loss_fn, "teacher_kl", False) is True

    @property
    def _teacher(self) -> TeacherHead | None:
        """None also before the last stage, where `head_weight` gives None."""
        if not isinstance(self.teacher_weight, Tensor):
            return None
        direction = self.kl_direction or getattr(self.loss_fn, "kl_direction", None) or "reverse"
        check_choice("the loss's kl_direction", direction, KL_DIRECTIONS)
        return TeacherHead(self.teacher_weight, self.teacher_bias, self.teacher_softcap, direction)

    @property
    def _head_field(self) -> str | None:
        return TEACHER_FIELD if isinstance(self.teacher_weight, Tensor) else None

    def loss(
        self, outputs: Mapping[str, Tensor], batch: Mapping[str, Any], totals: Totals
    ) -> tuple[Tensor, Metrics]:
        direction = None if (teacher := self._teacher) is None else teacher.direction
        scores = Scores(**outputs, support=self._support_field, kl_direction=direction)
        return self.loss_fn(scores, batch, totals)

    def token_outputs(self, output: ModelOutput, microbatch: Microbatch) -> dict[str, Tensor]:
        ids, more = microbatch.targets[..., None], {}
        if (teacher := self._teacher) is not None:
            more = teacher.options(_field(microbatch, TEACHER_FIELD))
        if self.candidates is not None:
            candidates = microbatch.fields[self.candidates].to(ids.dtype)
            lacking = self._lacking(candidates, output.shard.vocab_size, microbatch.mask)
            ids = torch.cat([ids, candidates.masked_fill(lacking, 0)], -1)
            if self._wants_rest:  # the token itself is in the rest, unless it is a candidate too
                more["rest_of"] = torch.nn.functional.pad(~lacking, (1, 0))
        scores = self._scores(output, microbatch, ids, self.entropy, **more)
        outputs = {"logprobs": scores.logprobs[..., 0]}
        if scores.untruncated_logprobs is not None:
            outputs["untruncated_logprobs"] = scores.untruncated_logprobs[..., 0]
        if self.candidates is not None:
            outputs["candidate_logprobs"] = scores.logprobs[..., 1:].masked_fill(lacking, -math.inf)
        for name in ("entropy", "rest_logprobs", "teacher_kl"):
            if getattr(scores, name) is not None:
                outputs[name] = getattr(scores, name)
        return outputs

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
