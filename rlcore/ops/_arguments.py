"""Checks the ops' arguments, and flattens their tokens."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._checks import check_choice, check_int, check_positive, check_type, is_dtensor
from ._head_tiles import HeadOptions
from ._kernels._types import Transform
from ._options import Options
from ._scoring import Head
from ._teacher import Teacher, TeacherOptions
from ._types import VocabShard

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def make_head(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cache_bytes: int,
    logits_dtype: torch.dtype | None,
    reduce_hidden_grad: bool,
    *,
    untruncated: bool = False,
    sparse: bool = False,
    teacher: Teacher | None = None,
) -> Head:
    check_int("cache_bytes", cache_bytes, 0)
    hidden, weight, bias, logits_dtype = _operands(hidden, weight, bias, logits_dtype, sparse)
    requires_grad = any(x is not None and x.requires_grad for x in (hidden, weight, bias))
    head_options = HeadOptions(
        logits_dtype=logits_dtype,
        cache_bytes=cache_bytes,
        reduce_hidden_grad=reduce_hidden_grad,
        differentiable=requires_grad and torch.is_grad_enabled(),  # grad mode is off inside `apply`
        untruncated=bool(untruncated),
    )
    return Head(hidden, weight, bias, head_options, teacher)


def make_teacher(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    student: tuple[Tensor, Tensor],
    shard: VocabShard | None,
    softcap: float | None,
    reverse: bool,
    logits_dtype: torch.dtype | None,
    options: Options,
) -> Teacher:
    """`student` is that model's hidden states and weight."""
    check_positive("teacher_softcap", softcap, optional=True)
    with torch.no_grad():
        weight = whole_tensor("teacher_weight", weight, shard)
        bias = whole_tensor("teacher_bias", bias, shard)
    check_head(hidden, weight, bias, "teacher_")
    _check_device("teacher_hidden", hidden, student[0])
    if hidden.shape[:-1] != (positions := student[0].shape[:-1]):
        raise ValueError(
            f"teacher_hidden must be {list(positions)} and then its hidden size, "
            f"not {list(hidden.shape)}"
        )
    if len(weight) not in (len(student[1]), options.local_vocab_size):
        raise ValueError(
            f"teacher_weight has {len(weight)} rows and weight {len(student[1])}; "
            "the two models need one vocabulary, cut for the same number of ranks"
        )
    hidden, weight = _constant(hidden), _constant(weight)
    bias = None if bias is None else _constant(bias)
    # Only float32 is a choice for both. Else each model's logits have its own dtype.
    wanted = logits_dtype if logits_dtype == torch.float32 else None
    hidden, weight, bias, dtype = _operands(hidden, weight, bias, wanted, prefix="teacher_")
    transform = Transform(options.transform.scale, None if softcap is None else float(softcap))
    return Teacher(hidden, weight, bias, TeacherOptions(transform, dtype, reverse))


def is_reverse(name: str, direction: str) -> bool:
    check_choice(name, direction, ("reverse", "forward"))
    return direction == "reverse"


def _constant(tensor: Tensor) -> Tensor:
    """Autograd refuses to save a tensor from `torch.inference_mode`, as a teacher's often is."""
    return tensor.clone() if tensor.is_inference() and torch.is_grad_enabled() else tensor.detach()


def _operands(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    logits_dtype: torch.dtype | None,
    sparse: bool = False,
    prefix: str = "",
) -> tuple[Tensor, Tensor, Tensor | None, torch.dtype]:
    """A head's inputs, with `hidden` as [tokens, H], and the dtype of its logits."""
    device_type = hidden.device.type
    float32_head = logits_dtype == torch.float32
    autocast = torch.is_autocast_enabled(device_type)
    dtype = torch.get_autocast_dtype(device_type) if autocast else hidden.dtype
    if not autocast and hidden.dtype != weight.dtype and not float32_head:
        dtypes = f"{prefix}hidden is {hidden.dtype} and {prefix}weight {weight.dtype}"
        raise TypeError(f"{dtypes}; pass logits_dtype=torch.float32 to mix")
    if logits_dtype not in (None, dtype, torch.float32):
        raise ValueError(
            f"logits_dtype must be None, the inputs' dtype or torch.float32, not {logits_dtype}"
        )
    # Autocast does not reach GEMMs with `out=`, so cast as it would for `F.linear`. The sparse
    # products read any dtype, and are spared a copy of the whole weight.
    if autocast and not float32_head and not sparse:
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
    hidden = hidden.reshape(hidden.shape[:-1].numel(), hidden.shape[-1])
    return hidden, weight, bias, logits_dtype or dtype


def check_floats(name: str, tensor: Tensor) -> None:
    check_type(name, tensor, Tensor)
    if is_dtensor(tensor):
        raise TypeError(
            f"{name} is a DTensor; pass its to_local(), with shard= if the vocabulary is split"
        )
    if tensor.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float32, bfloat16 or float16, not {tensor.dtype}")
    if tensor.ndim == 0:
        raise ValueError(f"{name} must have at least one dimension")


def _check_device(name: str, tensor: Tensor, inputs: Tensor) -> None:
    check_type(name, tensor, Tensor)
    if tensor.device != inputs.device:
        raise ValueError(f"{name} is on {tensor.device}, but the input is on {inputs.device}")


def check_head(hidden: Tensor, weight: Tensor, bias: Tensor | None, prefix: str = "") -> None:
    check_floats(f"{prefix}hidden", hidden)
    check_floats(f"{prefix}weight", weight)
    _check_device(f"{prefix}weight", weight, hidden)
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"{prefix}weight must be [V/tp, {hidden.shape[-1]}], not {list(weight.shape)}"
        )
    if bias is not None:
        check_floats(f"{prefix}bias", bias)
        _check_device(f"{prefix}bias", bias, hidden)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"{prefix}bias must be [{len(weight)}], not {list(bias.shape)}")


def _check_ids(name: str, ids: Tensor, inputs: Tensor) -> None:
    _check_device(name, ids, inputs)
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"{name} must be integers, not {ids.dtype}")


def flat_targets(targets: Tensor, inputs: Tensor) -> Tensor:
    _check_ids("targets", targets, inputs)
    positions = inputs.shape[:-1]
    if positions not in (targets.shape, targets.shape[:-1]):
        raise ValueError(
            f"targets must be {list(positions)}, or that and K, not {list(targets.shape)}"
        )
    per_position = 1 if targets.shape == positions else targets.shape[-1]
    return targets.long().reshape(positions.numel(), per_position).contiguous()


def flat_marks(rest_of: Tensor | None, targets: Tensor, flat: Tensor) -> Tensor | None:
    """In the shape of the `flat` targets."""
    if rest_of is None:
        return None
    _check_device("rest_of", rest_of, targets)
    if rest_of.dtype != torch.bool or rest_of.shape != targets.shape:
        raise ValueError(
            f"rest_of must be a bool for each target, {list(targets.shape)}, "
            f"not {rest_of.dtype} {list(rest_of.shape)}"
        )
    return rest_of.reshape(flat.shape)


def flat_support(support: Tensor | None, inputs: Tensor) -> Tensor | None:
    if support is None:
        return None
    _check_ids("support", support, inputs)
    positions = inputs.shape[:-1]
    if support.ndim == 0 or support.shape[:-1] != positions:
        raise ValueError(
            f"support must be {list(positions)} and then a token's ids, not {list(support.shape)}"
        )
    return support.long().reshape(positions.numel(), support.shape[-1]).contiguous()


def flat_mask(mask: Tensor | None, inputs: Tensor) -> Tensor | None:
    if mask is None:
        return None
    _check_device("mask", mask, inputs)
    if mask.shape != inputs.shape[:-1]:
        raise ValueError(f"mask must be {list(inputs.shape[:-1])}, not {list(mask.shape)}")
    return mask.bool().flatten().contiguous()


def whole_tensor(name: str, value: Any, shard: VocabShard | None) -> Any:
    """Gathers a DTensor.

    Its gradient is the mean over its mesh, as FSDP's is. Anything else comes back as it is.

    The module of a head that FSDP2 has sharded is never called, so nothing else gathers its
    parameters.
    """
    if not is_dtensor(value):
        return value
    if getattr(shard, "group", None) is not None:
        raise TypeError(
            f"{name} is a DTensor, and shard= says that it is this rank's part; pass its to_local()"
        )
    from torch.distributed.tensor import Partial

    mesh = value.device_mesh
    whole = value.full_tensor(grad_placements=[Partial()] * mesh.ndim)
    if whole.requires_grad:
        whole.register_hook(lambda gradient: gradient / mesh.size())
    return whole
