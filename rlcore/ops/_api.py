"""The four ops: their arguments and the shapes of their results."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from .._checks import check_int, check_type
from ._linear import HeadOptions, ScoreHidden
from ._problem import Problem, make_problem
from ._source import as_three_dimensions
from ._token import ScoreLogits
from ._types import Sampling, TokenScores, TopK, VocabShard

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_P = ParamSpec("_P")
_R = TypeVar("_R")


def _outside_compile(op: Callable[_P, _R]) -> Callable[_P, _R]:
    """`torch.compiler.disable`, without importing the compiler for callers who never use it."""

    @functools.wraps(op)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return (torch._disable_dynamo(op) if torch.compiler.is_compiling() else op)(*args, **kwargs)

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
) -> TokenScores:
    """`logits.float().log_softmax(-1).gather(-1, targets[..., None])`, over a sharded vocabulary.

    `logits` is [..., V/tp]. `targets` holds global ids, unshifted, as [...] or as [..., K] for K ids per position.
    Where `mask` [...] is false, results and gradient are 0 and the target is ignored. Any other target outside the
    vocabulary raises on a CPU and scores NaN on a GPU. `inplace_backward` lets backward write over `logits`.

    One all-gather of per-token numbers in forward, a few more with top-k or top-p, and none in backward.
    """
    _check_floats("logits", logits)
    options: dict[str, Any] = {"softcap": softcap, "entropy": entropy, "chunk_size": chunk_size, "backend": backend}
    problem = make_problem(logits.shape[-1], logits.device, shard=shard, sampling=sampling, **options)
    ids, live = _flat_targets(targets, logits), _flat_mask(mask, logits)
    results = ScoreLogits.apply(as_three_dimensions(logits), ids, live, problem, inplace_backward)
    return _token_scores(results, problem, logits, targets)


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
    """`logits.float().topk(k)` and those ids' logprobs, both differentiable. Otherwise as `token_logprobs`."""
    _check_floats("logits", logits)
    options: dict[str, Any] = {"softcap": softcap, "chunk_size": chunk_size, "backend": backend}
    problem = make_problem(logits.shape[-1], logits.device, shard=shard, sampling=sampling, **options)
    _check_k(k, problem)
    return _top_k(ScoreLogits.apply(as_three_dimensions(logits), k, _flat_mask(mask, logits), problem, False), logits)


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
) -> TokenScores:
    """`token_logprobs(F.linear(hidden, weight, bias), targets)`, with no work on rows that do not matter.

    `hidden` is [..., H], the same on every rank, and `weight` is [V/tp, H]. Masked rows enter no GEMM, and rows whose
    upstream gradient is zero no backward GEMM. Up to `cache_bytes` of logits are kept for backward, and the rest
    recomputed. `logits_dtype=torch.float32` computes a float32 head over 16-bit inputs.

    Forward has the collectives of `token_logprobs`. Backward has one all-reduce for the hidden gradient, which
    `reduce_hidden_grad=False` leaves to the caller.
    """
    _check_head(hidden, weight, bias)
    options: dict[str, Any] = {"softcap": softcap, "entropy": entropy, "chunk_size": chunk_size, "backend": backend}
    problem = make_problem(len(weight), hidden.device, shard=shard, sampling=sampling, **options)
    ids = _flat_targets(targets, hidden)
    results = _score_hidden(hidden, weight, bias, ids, mask, problem, cache_bytes, logits_dtype, reduce_hidden_grad)
    return _token_scores(results, problem, hidden, targets)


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
    _check_head(hidden, weight, bias)
    options: dict[str, Any] = {"softcap": softcap, "chunk_size": chunk_size, "backend": backend}
    problem = make_problem(len(weight), hidden.device, shard=shard, sampling=sampling, **options)
    _check_k(k, problem)
    results = _score_hidden(hidden, weight, bias, k, mask, problem, cache_bytes, logits_dtype, reduce_hidden_grad)
    return _top_k(results, hidden)


def _score_hidden(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor | int,
    mask: Tensor | None,
    problem: Problem,
    cache_bytes: int,
    logits_dtype: torch.dtype | None,
    reduce_hidden_grad: bool,
) -> tuple[Tensor, ...]:
    check_int("cache_bytes", cache_bytes, 0)
    device_type = hidden.device.type
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        if logits_dtype != torch.float32:
            hidden, weight = hidden.to(dtype), weight.to(dtype)
            bias = None if bias is None else bias.to(dtype)
    elif hidden.dtype != weight.dtype and logits_dtype != torch.float32:
        raise TypeError(f"hidden is {hidden.dtype} and weight {weight.dtype}; pass logits_dtype=torch.float32 to mix")
    if logits_dtype not in (None, hidden.dtype, torch.float32):
        raise ValueError(f"logits_dtype must be None, the inputs' dtype or torch.float32, not {logits_dtype}")
    differentiable = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (hidden, weight, bias))
    options = HeadOptions(logits_dtype or hidden.dtype, cache_bytes, reduce_hidden_grad, differentiable)
    rows = hidden.reshape(hidden.shape[:-1].numel(), hidden.shape[-1])
    with torch.autocast(device_type, enabled=False):
        return ScoreHidden.apply(rows, weight, bias, targets, _flat_mask(mask, hidden), problem, options)


def _token_scores(results: tuple[Tensor, ...], problem: Problem, inputs: Tensor, targets: Tensor) -> TokenScores:
    entropy = results[2].view(inputs.shape[:-1]) if problem.entropy else None
    return TokenScores(results[0].view(targets.shape), results[1].view(targets.shape), entropy)


def _top_k(results: tuple[Tensor, ...], inputs: Tensor) -> TopK:
    logprobs, _, _, logits, ids = results
    return TopK(*(value.view(*inputs.shape[:-1], ids.shape[1]) for value in (logits, logprobs, ids)))


def _check_floats(name: str, tensor: Tensor) -> None:
    check_type(name, tensor, Tensor)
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


def _check_k(k: int, problem: Problem) -> None:
    check_int("k", k)
    if problem.vocab_size is not None and k > problem.vocab_size:
        raise ValueError(f"k = {k} is more than the vocabulary of {problem.vocab_size}")


def _flat_targets(targets: Tensor, inputs: Tensor) -> Tensor:
    _check_device("targets", targets, inputs)
    if targets.is_floating_point() or targets.is_complex() or targets.dtype == torch.bool:
        raise TypeError(f"targets must be integers, not {targets.dtype}")
    positions = inputs.shape[:-1]
    if positions not in (targets.shape, targets.shape[:-1]):
        raise ValueError(f"targets must be {list(positions)}, or that and K, not {list(targets.shape)}")
    return (
        targets.long().reshape(positions.numel(), 1 if targets.shape == positions else targets.shape[-1]).contiguous()
    )


def _flat_mask(mask: Tensor | None, inputs: Tensor) -> Tensor | None:
    if mask is None:
        return None
    _check_device("mask", mask, inputs)
    if mask.shape != inputs.shape[:-1]:
        raise ValueError(f"mask must be {list(inputs.shape[:-1])}, not {list(mask.shape)}")
    return (mask != 0).flatten().contiguous()
