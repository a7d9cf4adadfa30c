"""A teacher's head: taking it from a model, and checking that it fits the student's."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._checks import is_dtensor, warn_once
from .._distributed import RankPair, Settings, group_rank, group_size
from .._entry import entry_point, lasting_tensors
from .._hashing import row_checksums
from .._megatron import ModelView
from .._megatron.step import whole_parameters
from .._memory import is_offloaded
from ..batching import Rows, check_fields, find_non_finite

TEACHER_FIELD = "teacher_hidden_states"

_ORIGIN = "rlcore_origin"  # the attribute of `head_weight`'s result that holds its `_Origin`
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class _Origin(NamedTuple):
    """The head that a weight was taken from.

    Shapes alone cannot tell a whole head from one half of a head that is twice as large.
    """

    vocab_size: int
    tp_size: int
    tp_rank: int
    is_value_head: bool
    has_bias: bool
    softcap: float | None  # as its model's config declares it

    @staticmethod
    def of(view: ModelView) -> _Origin:
        return _Origin(
            vocab_size=int(view.vocab_size),
            tp_size=group_size(view.tp),
            tp_rank=group_rank(view.tp),
            is_value_head=view.has_value_head,
            has_bias=view.cores[-1].output_layer.bias is not None,
            softcap=getattr(view.config, "final_logit_softcapping", None),
        )


class TeacherHead(NamedTuple):
    """What `LossPostProcessor` knows of a teacher, on the last stage."""

    weight: Tensor
    bias: Tensor | None
    softcap: float | None
    direction: str

    def options(self, hidden: Tensor) -> dict[str, Any]:
        """The keywords of `linear_logprobs`, for a microbatch's part of the field."""
        if not hidden.is_floating_point():  # the stand-in of a replica that has no rows
            hidden = self.weight.new_zeros(*hidden.shape[:2], self.weight.shape[1])
        return {
            "teacher_hidden": hidden.detach().to(self.weight.dtype),
            "teacher_weight": self.weight.detach(),
            "teacher_bias": None if self.bias is None else self.bias.detach().to(self.weight.dtype),
            "teacher_softcap": self.softcap,
            "kl_direction": self.direction,
        }


@entry_point
def head_weight(model: Any) -> Tensor | None:
    """A copy of this tensor-parallel rank's rows of the output layer, for `teacher_weight`.

    It is [ids, H], without Megatron's padding or the ids that `set_vocab_size` has ruled out, and
    None before the last pipeline stage. It stays as it is when the model is trained, offloaded or
    deleted.

    There is no collective, except that under `overlap_param_gather` the replicas first gather
    their newest weights.
    """
    view = ModelView(model)
    view.check_resident(training=False)
    if not view.is_last_stage:
        return None
    # The step refuses a head that does not fit. An error here would leave earlier stages waiting.
    with whole_parameters(view.chunks), lasting_tensors():
        weight = view.output_weight.detach()[: _own_ids(view)].clone()
    setattr(weight, _ORIGIN, tuple(_Origin.of(view)))  # `torch.load` accepts only a plain tuple
    return weight


def _own_ids(view: ModelView) -> int:
    """How many of this rank's rows of the head are not padding."""
    width = len(view.output_weight)
    return max(0, min(width, view.vocab_size - group_rank(view.tp) * width))


def check_teacher_head(view: ModelView, teacher: TeacherHead) -> None:
    """On the last stage."""
    for name, value in (("teacher_weight", teacher.weight), ("teacher_bias", teacher.bias)):
        if value is not None:
            _check_usable(name, value, view.device)
    weight, bias = teacher.weight, teacher.bias
    student = _Origin.of(view)
    if hasattr(weight, _ORIGIN):
        _check_origin(_Origin(*getattr(weight, _ORIGIN)), student, teacher)
    if weight.ndim != 2 or len(weight) != _own_ids(view):
        first = student.tp_rank * len(view.output_weight)
        raise ValueError(
            f"teacher_weight must be [{_own_ids(view)}, H], not {list(weight.shape)}: this rank's "
            f"rows, from id {first} on and without padding, of a vocabulary of "
            f"{student.vocab_size} at tp={student.tp_size}. The teacher has another vocabulary, "
            "other padding or another tensor-parallel size"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"teacher_bias must be [{len(weight)}], not {list(bias.shape)}")


def _check_origin(origin: _Origin, student: _Origin, teacher: TeacherHead) -> None:
    if origin.is_value_head:
        raise ValueError("teacher_weight is a value head; the teacher must be a language model")
    if origin.vocab_size != student.vocab_size:
        raise ValueError(
            f"teacher_weight is of a vocabulary of {origin.vocab_size}, but the model has "
            f"{student.vocab_size}; if the two have one tokenizer, call rlcore.set_vocab_size on "
            "both before head_weight"
        )
    if (origin.tp_size, origin.tp_rank) != (student.tp_size, student.tp_rank):
        raise ValueError(
            f"teacher_weight was cut for rank {origin.tp_rank} of tp={origin.tp_size}, but this is "
            f"rank {student.tp_rank} of tp={student.tp_size}; load the teacher with the student's "
            "tensor parallelism"
        )
    if origin.has_bias and teacher.bias is None:
        warn_once("the teacher's output layer has a bias; pass it as teacher_bias")
    if origin.softcap and teacher.softcap is None:
        warn_once(
            f"the teacher's config has final_logit_softcapping={origin.softcap}; "
            f"pass teacher_softcap={origin.softcap}"
        )


def _check_usable(name: str, value: Tensor, device: torch.device) -> None:
    if is_dtensor(value) or value.dtype not in _FLOATS:
        kind = "a DTensor" if is_dtensor(value) else value.dtype
        raise TypeError(f"{name} must be a plain float32, bfloat16 or float16 tensor, not {kind}")
    if is_offloaded(value):
        raise ValueError(
            f"{name} is offloaded; rlcore.head_weight gives a copy that stays on the device"
        )
    if value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the model on {device}; move it there")
    if value.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{name} was made under torch.inference_mode(); pass its clone()")


def check_teacher_states(rows: Rows, teacher: TeacherHead) -> None:
    check_fields(rows, {TEACHER_FIELD: "BSK"})
    states, width = rows.fields.get(TEACHER_FIELD), teacher.weight.shape[1]
    if not isinstance(states, Tensor):  # a replica without rows may lack it
        return
    if states.shape[2:] != (width,) or not states.is_floating_point():
        raise ValueError(
            f"field {TEACHER_FIELD!r} must hold floats [B, S, {width}], since teacher_weight is "
            f"{list(teacher.weight.shape)}, not {states.dtype} {list(states.shape)}"
        )
    if states.element_size() == 1:  # few operations take FP8
        raise TypeError(f"field {TEACHER_FIELD!r} is {states.dtype}; cast it to 16 or 32 bits")
    if found := find_non_finite(rows, TEACHER_FIELD):
        raise ValueError(
            f"{found}, which is scored; mend it, or mask it with 'sample_mask' or 'token_mask'"
        )
    # The field is large, and a few entries tell a real state from the zeros of a masked token.
    if (~states[..., :16].any(2) & rows.mask.to(states.device)).any():
        warn_once(
            f"field {TEACHER_FIELD!r} is 0 at a scored token, so the KL there is not to the "
            "teacher. Give the teacher's call the same masks, and do not shift its result."
        )


def teacher_settings(teacher: TeacherHead | None) -> Settings:
    """What must be the same on the last stage of a replica."""
    if teacher is None:
        return {"teacher_weight": None}
    return {
        "teacher_weight": f"{teacher.weight.dtype} of width {teacher.weight.shape[1]}",
        "teacher_bias": None if teacher.bias is None else "given",
        "teacher_softcap": teacher.softcap,
        "kl_direction": teacher.direction,
    }


def shard_sample(view: ModelView, teacher: TeacherHead | None) -> Settings:
    """For `distinct_shards`, since a tensor that was moved or cut by hand has no `_Origin`.

    One row will do. A row of zeros tells nothing.
    """
    if teacher is None or group_size(view.tp) * group_size(view.cp) == 1:
        return {}
    row = teacher.weight.detach()[:1].cpu()
    return {"row": (group_rank(view.tp), int(row_checksums(row)[0]))} if row.any() else {}


def distinct_shards(pair: RankPair) -> str | None:
    """The rule for comparing samples: they are equal exactly where the TP ranks are."""
    (first_shard, first_row), (shard, row) = pair.first, pair.value
    ranks = f"ranks {pair.first_rank} and {pair.rank}"
    if shard != first_shard and row == first_row:
        return (
            f"teacher_weight is the same on {ranks}, which hold different parts of the vocabulary; "
            "it was cut for another tensor-parallel size"
        )
    if shard == first_shard and row != first_row:
        return f"teacher_weight differs on {ranks}, which hold the same part of one model replica"
    return None
