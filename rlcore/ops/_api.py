"""The four ops: their arguments and the shapes of their results."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from .._checks import check_int, check_type, is_dtensor
from ._head_tiles import HeadOptions
from ._options import Options, make_options
from ._scoring import Head, Logits, score_targets, score_top
from ._tiles import as_three_dimensions
from ._types import Sampling, TokenScores, TopK, VocabShard

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_P = ParamSpec("_P")
_R = TypeVar("_R")


def _outside_compile(op: Callable[_P, _R]) -> Callable[_P, _R]:
    """`torch.compiler.disable`, without importing the compiler for callers who never use it."""

    @functools.wraps(op)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        function = torch._disable_dynamo(op) if torch.compiler.is_compiling() else op
        return function(*args, **kwargs)

    return call


@_outside_compile
def token_logprobs(
    logits: Tensor,
    targets: Tensor,
    *,
    shard: VocabShard | None = None,
    mask: Tensor | None = None,
    sampling: Sampling | None = None,
    softcap: float | None = None,
    entropy: bool = False,
    chunk_size: int | None = None,
    inplace_backward: bool = False,
    backend: str | None = None,
    support: Tensor | None = None,
    untruncated: bool = False,
) -> TokenScores:
    """`logits.float().log_softmax(-1).gather(-1, targets[..., None])`, over a sharded vocabulary.

    `logits` is [..., V/tp]. `targets` holds global ids, unshifted, as [...] or as [..., K] for K
    ids per position. Where `mask` [...] is false, results and gradient are 0 and the target is
    ignored. Any other target outside the vocabulary raises on a CPU and scores NaN on a GPU.
    `inplace_backward` lets backward write over `logits`.

    `support` [..., N] holds the ids that each token was drawn from, padded with -1. The softmax is
    then over those alone, in place of top-k and top-p, and no other logit is read. So
    `untruncated_logprobs` is None, unless `untruncated` asks for it.

    One all-gather of per-token numbers in forward, a few more with top-p alone or a top-k above
    256, and none in backward.
    """
    _check_floats("logits", logits)
    options = make_options(
        logits.shape[-1],
        logits.device,
        shard=shard,
        sampling=sampling,
        softcap=softcap,
        entropy=entropy,
        chunk_size=chunk_size,
        backend=backend,
    )
    source = Logits(as_three_dimensions(logits), inplace_backward)
    return _token_scores(source, logits, targets, mask, support, untruncated, options)


@_outside_compile
def token_topk(
    logits: Tensor,
    k: int,
    *,
    shard: VocabShard | None = None,
    mask: Tensor | None = None,
    sampling: Sampling | None = None,
    softcap: float | None = None,
    chunk_size: int | None = None,
    backend: str | None = None,
) -> TopK:
    """`logits.float().topk(k)` and those ids' logprobs, both differentiable.

    Otherwise as `token_logprobs`.
    """
    _check_floats("logits", logits)
    options = make_options(
        logits.shape[-1],
        logits.device,
        shard=shard,
        sampling=sampling,
        softcap=softcap,
        chunk_size=chunk_size,
        backend=backend,
    )
    return _top_k(Logits(as_three_dimensions(logits), inplace=False), logits, k, mask, options)


@_outside_compile
def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    shard: VocabShard | None = None,
    mask: Tensor | None = None,
    sampling: Sampling | None = None,
    softcap: float | None = None,
    entropy: bool = False,
    chunk_size: int | None = None,
    cache_bytes: int = 2 << 30,
    logits_dtype: torch.dtype | None = None,
    reduce_hidden_grad: bool = True,
    backend: str | None = None,
    support: Tensor | None = None,
    untruncated: bool = False,
) -> TokenScores:
    """`token_logprobs(F.linear(hidden, weight, bias), targets)`, with no work on rows that do not
    matter.

    `hidden` is [..., H], the same on every rank, and `weight` is [V/tp, H]. Masked rows enter no
    GEMM, and rows whose upstream gradient is zero no backward GEMM. Up to `cache_bytes` of logits
    are kept for backward, and the rest recomputed. `logits_dtype=torch.float32` computes a float32
    head over 16-bit inputs. A weight or bias that FSDP2 has sharded is gathered, and its gradient
    averaged over its mesh.

    With `support` there is no GEMM. Under top-k or top-p, backward has none either for rows that
    keep few ids, unless a gradient flows through `untruncated_logprobs`. If one will, say so with
    `untruncated`, or their logits have to be recomputed.

    Forward has the collectives of `token_logprobs`. Backward has one all-reduce for the hidden
    gradient, which `reduce_hidden_grad=False` leaves to the caller.
    """
    weight, bias = _whole_tensor("weight", weight, shard), _whole_tensor("bias", bias, shard)
    _check_head(hidden, weight, bias)
    options = make_options(
        len(weight),
        hidden.device,
        shard=shard,
        sampling=sampling,
        softcap=softcap,
        entropy=entropy,
        chunk_size=chunk_size,
        backend=backend,
    )
    head = _head(
        hidden,
        weight,
        bias,
        cache_bytes,
        logits_dtype,
        reduce_hidden_grad,
        untruncated=untruncated,
        sparse=support is not None and not untruncated,
    )
    return _token_scores(head, hidden, targets, mask, support, untruncated, options)


@_outside_compile
def linear_topk(
    hidden: Tensor,
    weight: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    shard: VocabShard | None = None,
    mask: Tensor | None = None,
    sampling: Sampling | None = None,
    softcap: float | None = None,
    chunk_size: int | None = None,
    cache_bytes: int = 2 << 30,
    logits_dtype: torch.dtype | None = None,
    reduce_hidden_grad: bool = True,
    backend: str | None = None,
) -> TopK:
    """`token_topk(F.linear(hidden, weight, bias), k)`. Otherwise as `linear_logprobs`."""
    weight, bias = _whole_tensor("weight", weight, shard), _whole_tensor("bias", bias, shard)
    _check_head(hidden, weight, bias)
    options = make_options(
        len(weight),
        hidden.device,
        shard=shard,
        sampling=sampling,
        softcap=softcap,
        chunk_size=chunk_size,
        backend=backend,
    )
    head = _head(hidden, weight, bias, cache_bytes, logits_dtype, reduce_hidden_grad)
    return _top_k(head, hidden, k, mask, options)


def _head(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cache_bytes: int,
    logits_dtype: torch.dtype | None,
    reduce_hidden_grad: bool,
    *,
    untruncated: bool = False,
    sparse: bool = False,
) -> Head:
    check_int("cache_bytes", cache_bytes, 0)
    device_type = hidden.device.type
    float32_head = logits_dtype == torch.float32
    autocast = torch.is_autocast_enabled(device_type)
    dtype = torch.get_autocast_dtype(device_type) if autocast else hidden.dtype
    if not autocast and hidden.dtype != weight.dtype and not float32_head:
        dtypes = f"hidden is {hidden.dtype} and weight {weight.dtype}"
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

    requires_grad = any(x is not None and x.requires_grad for x in (hidden, weight, bias))
    head_options = HeadOptions(
        logits_dtype=logits_dtype or dtype,
        cache_bytes=cache_bytes,
        reduce_hidden_grad=reduce_hidden_grad,
        differentiable=requires_grad and torch.is_grad_enabled(),  # grad mode is off inside `apply`
        untruncated=bool(untruncated),
    )
    return Head(
        hidden.reshape(hidden.shape[:-1].numel(), hidden.shape[-1]), weight, bias, head_options
    )


def _token_scores(
    source: Logits | Head,
    inputs: Tensor,
    targets: Tensor,
    mask: Tensor | None,
    support: Tensor | None,
    untruncated: bool,
    options: Options,
) -> TokenScores:
    flat = (
        _flat_targets(targets, inputs),
        _flat_mask(mask, inputs),
        _flat_support(support, inputs),
    )
    scores = score_targets(source, *flat, untruncated, options)
    whole = scores.untruncated_logprobs
    return TokenScores(
        logprobs=scores.logprobs.view(targets.shape),
        untruncated_logprobs=None if whole is None else whole.reshape(targets.shape),
        entropy=None if scores.entropy is None else scores.entropy.view(inputs.shape[:-1]),
    )


def _top_k(
    source: Logits | Head, inputs: Tensor, k: int, mask: Tensor | None, options: Options
) -> TopK:
    check_int("k", k)
    if options.vocab_size is not None and k > options.vocab_size:
        raise ValueError(f"k = {k} is more than the vocabulary of {options.vocab_size}")
    top = score_top(source, k, _flat_mask(mask, inputs), options)
    shape = (*inputs.shape[:-1], k)
    return TopK(
        logits=top.logits.view(shape),
        logprobs=top.logprobs.view(shape),
        indices=top.indices.view(shape),
    )


def _check_floats(name: str, tensor: Tensor) -> None:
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


def _check_head(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    _check_floats("hidden", hidden)
    _check_floats("weight", weight)
    _check_device("weight", weight, hidden)
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(f"weight must be [V/tp, {hidden.shape[-1]}], not {list(weight.shape)}")
    if bias is not None:
        _check_floats("bias", bias)
        _check_device("bias", bias, hidden)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"bias must be [{len(weight)}], not {list(bias.shape)}")


def _check_ids(name: str, ids: Tensor, inputs: Tensor) -> None:
    _check_device(name, ids, inputs)
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"{name} must be integers, not {ids.dtype}")


def _flat_targets(targets: Tensor, inputs: Tensor) -> Tensor:
    _check_ids("targets", targets, inputs)
    positions = inputs.shape[:-1]
    if positions not in (targets.shape, targets.shape[:-1]):
        raise ValueError(
            f"targets must be {list(positions)}, or that and K, not {list(targets.shape)}"
        )
    per_position = 1 if targets.shape == positions else targets.shape[-1]
    return targets.long().reshape(positions.numel(), per_position).contiguous()


def _flat_support(support: Tensor | None, inputs: Tensor) -> Tensor | None:
    if support is None:
        return None
    _check_ids("support", support, inputs)
    positions = inputs.shape[:-1]
    if support.ndim == 0 or support.shape[:-1] != positions:
        raise ValueError(
            f"support must be {list(positions)} and then a token's ids, not {list(support.shape)}"
        )
    return support.long().reshape(positions.numel(), support.shape[-1]).contiguous()


def _flat_mask(mask: Tensor | None, inputs: Tensor) -> Tensor | None:
    if mask is None:
        return None
    _check_device("mask", mask, inputs)
    if mask.shape != inputs.shape[:-1]:
        raise ValueError(f"mask must be {list(inputs.shape[:-1])}, not {list(mask.shape)}")
    return mask.bool().flatten().contiguous()


def _whole_tensor(name: str, value: Any, shard: VocabShard | None) -> Any:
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
