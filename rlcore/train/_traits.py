"""The optional members of a post-processor and of its loss, read once in a call.

docs/guides/custom-loss.md and docs/reference/losses.md describe them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..ops import Sampling
from ._teacher import TeacherHead


@dataclass(frozen=True)
class ProcessorTraits:
    name: str
    required_fields: Collection[str]  # names, or a mapping from each to its shapes
    optional_fields: Mapping[str, str]
    rows_per_group: int
    entropy: bool
    untruncated: bool
    candidates: str | None
    candidate_vocab_size: int | None
    loss: Callable[..., Any] | None
    loss_name: str | None
    reads_any_field: bool  # its loss is the user's own code
    fused_head: bool
    cache_bytes: int  # of logits that the head may keep for its backward
    share_prefixes: bool  # each output depends only on its own position
    target_fields: Collection[str]
    support: str | None  # the field of kept sets, which is one of `target_fields`
    needs_value_head: bool | None  # None: either head will do
    per_sequence: bool  # its outputs are read at each row's last token
    logits_dtype: torch.dtype | None
    sampling: Sampling | None
    softcap: float | None
    k: int | None
    rest_logprobs: bool
    teacher: TeacherHead | None  # earlier stages may lack it; its field is one of `target_fields`
    wants_teacher: bool  # its loss cannot do without one
    needs_hidden_states: bool  # so logits will not do


def read_processor(processor: Any) -> ProcessorTraits:
    if isinstance(processor, type) or not hasattr(processor, "token_outputs"):
        wanted = "an object with token_outputs, such as LossPostProcessor(...)"
        raise TypeError(f"post_processor must be {wanted}, not {processor!r}")
    support = getattr(processor, "_support_field", None)
    own_fields = filter(None, [support, getattr(processor, "_head_field", None)])
    teacher = if_instance(getattr(processor, "_teacher", None), TeacherHead)
    return ProcessorTraits(
        required_fields=getattr(processor, "required_fields", ()),
        optional_fields=getattr(processor, "optional_fields", {}),
        rows_per_group=getattr(processor, "rows_per_group", 1),
        candidates=getattr(processor, "candidates", None),
        candidate_vocab_size=getattr(processor, "candidate_vocab_size", None),
        entropy=bool(if_instance(getattr(processor, "entropy", False), int)),
        untruncated=bool(getattr(processor, "_wants_untruncated", False)),
        name=type(processor).__name__,
        loss=getattr(processor, "loss", None),
        loss_name=_name_loss(processor.loss_fn) if hasattr(processor, "loss_fn") else None,
        share_prefixes=bool(
            getattr(processor, "share_prefixes", _is_built_in(processor.token_outputs))
        ),
        reads_any_field=_has_users_loss(processor),
        fused_head=bool(getattr(processor, "fused_head", False)),
        cache_bytes=if_instance(getattr(processor, "cache_bytes", None), int) or 0,
        target_fields=tuple(dict.fromkeys([*getattr(processor, "target_fields", ()), *own_fields])),
        support=support,
        needs_value_head=getattr(processor, "_needs_value_head", None),
        per_sequence=getattr(processor, "_per_sequence", False),
        logits_dtype=getattr(processor, "logits_dtype", None),
        sampling=if_instance(getattr(processor, "sampling", None), Sampling),
        softcap=getattr(processor, "_softcap", None),
        k=if_instance(getattr(processor, "k", None), int),
        rest_logprobs=getattr(processor, "_wants_rest", False),
        teacher=teacher,
        wants_teacher=getattr(processor, "_wants_teacher", False),
        needs_hidden_states=teacher is not None or hasattr(processor, "_needs_hidden_states"),
    )


def _is_built_in(code: Any) -> bool:
    """Of a function or a method. A subclass's replacement is not."""
    return str(getattr(code, "__module__", "")).startswith("rlcore.")


def _has_users_loss(processor: Any) -> bool:
    loss = getattr(processor, "loss", None)
    return loss is not None and not (
        _is_built_in(loss) and _is_built_in(type(processor.loss_fn).__call__)
    )


def _name_loss(loss: Any) -> str:
    """Tells losses apart as far as is safe.

    What a user's own loss holds may differ between ranks and do no harm.
    """
    while isinstance(loss, functools.partial):
        loss = loss.func
    if type(loss).__module__.startswith("rlcore.losses."):
        return repr(loss)
    return getattr(loss, "__qualname__", type(loss).__qualname__)


def if_instance(value: Any, kind: Any) -> Any:
    """A user's own class may use these names for something else."""
    return value if isinstance(value, kind) else None
