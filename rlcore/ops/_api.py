"""The ops: their arguments and the shapes of their results."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from .._checks import check_int, check_positive
from ._arguments import (
    check_floats,
    check_head,
    flat_marks,
    flat_mask,
    flat_support,
    flat_targets,
    is_reverse,
    make_head,
    make_teacher,
    whole_tensor,
)
from ._options import Options, make_options
from ._scoring import Head, Logits, score_targets, score_top
from ._tiles import as_three_dimensions
from ._types import Sampling, TokenScores, TopK, VocabShard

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
    rest_of: Tensor | None = None,
) -> TokenScores:
    """`logits.float().log_softmax(-1).gather(-1, targets[..., None])`, over a sharded vocabulary.

    `logits` is [..., V/tp]. `targets` holds global ids, unshifted, as [...] or as [..., K] for K
    ids per position. Where `mask` [...] is false, results and gradient are 0 and the target is
    ignored. Any other target outside the vocabulary raises on a CPU and scores NaN on a GPU.
    `inplace_backward` lets backward write over `logits`.

    `support` [..., N] holds the ids that each token was drawn from, padded with -1. The softmax is
    then over those alone, in place of top-k and top-p, and no other logit is read. So
    `untruncated_logprobs` is None, unless `untruncated` asks for it.

    `rest_of` has a bool for each target. `rest_logprobs` is then the log of the probability outside
    the marked ids, however small. Under top-k, top-p or `support`, it stays None.

    One all-gather of per-token numbers in forward, a few more with top-p alone or a top-k above
    256, and none in backward.
    """
    check_floats("logits", logits)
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
    return _token_scores(source, logits, targets, mask, support, untruncated, rest_of, options)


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
    check_floats("logits", logits)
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
    rest_of: Tensor | None = None,
    teacher_hidden: Tensor | None = None,
    teacher_weight: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    teacher_softcap: float | None = None,
    kl_direction: str = "reverse",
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

    With `teacher_hidden` and `teacher_weight`, `teacher_kl` is what `linear_kl` gives at the
    sampling temperature, from the same GEMMs. Top-k, top-p and `support` do not truncate it.

    Forward has the collectives of `token_logprobs`. Backward has one all-reduce for the hidden
    gradient, which `reduce_hidden_grad=False` leaves to the caller.
    """
    weight, bias = whole_tensor("weight", weight, shard), whole_tensor("bias", bias, shard)
    check_head(hidden, weight, bias)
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
    reverse, teacher = is_reverse("kl_direction", kl_direction), None
    if teacher_hidden is not None and teacher_weight is not None:
        teacher = make_teacher(
            teacher_hidden,
            teacher_weight,
            teacher_bias,
            student=(hidden, weight),
            shard=shard,
            softcap=teacher_softcap,
            reverse=reverse,
            logits_dtype=logits_dtype,
            options=options,
        )
    elif any(
        x is not None for x in (teacher_hidden, teacher_weight, teacher_bias, teacher_softcap)
    ):
        raise ValueError("a teacher needs both teacher_hidden and teacher_weight")
    head = make_head(
        hidden,
        weight,
        bias,
        cache_bytes,
        logits_dtype,
        reduce_hidden_grad,
        untruncated=untruncated,
        sparse=support is not None and not untruncated and teacher is None,
        teacher=teacher,
    )
    return _token_scores(head, hidden, targets, mask, support, untruncated, rest_of, options)


@_outside_compile
def linear_kl(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    direction: str = "reverse",
    temperature: float = 1.0,
    mask: Tensor | None = None,
    shard: VocabShard | None = None,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    chunk_size: int | None = None,
    cache_bytes: int = 2 << 30,
    logits_dtype: torch.dtype | None = None,
    reduce_hidden_grad: bool = True,
    backend: str | None = None,
) -> Tensor:
    """The KL divergence between two heads over the whole vocabulary, as float32 [...].

    "reverse" is KL(student || teacher), and "forward" the other way. `temperature` divides both
    models' logits, after their soft caps; the result is not multiplied by its square.

    The teacher may have another hidden size and dtype, and gets no gradient. Its weight holds the
    same ids as the student's, with or without the padding rows. The two heads share `cache_bytes`.
    Logits in 16 bits are rounded as `F.linear` rounds them, which blurs a KL below about 1e-3;
    `logits_dtype=torch.float32` avoids that. Otherwise as `linear_logprobs`, with one all-gather.
    """
    check_positive("temperature", temperature)
    weight, bias = whole_tensor("weight", weight, shard), whole_tensor("bias", bias, shard)
    check_head(hidden, weight, bias)
    options = make_options(
        len(weight),
        hidden.device,
        shard=shard,
        sampling=Sampling(temperature),
        softcap=softcap,
        chunk_size=chunk_size,
        backend=backend,
    )
    teacher = make_teacher(
        teacher_hidden,
        teacher_weight,
        teacher_bias,
        student=(hidden, weight),
        shard=shard,
        softcap=teacher_softcap,
        reverse=is_reverse("direction", direction),
        logits_dtype=logits_dtype,
        options=options,
    )
    head = make_head(
        hidden, weight, bias, cache_bytes, logits_dtype, reduce_hidden_grad, teacher=teacher
    )
    options = dataclasses.replace(options, only_divergence=True)
    kl = head.score(None, 0, flat_mask(mask, hidden), options).teacher_kl
    assert kl is not None
    return kl.view(hidden.shape[:-1])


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
    weight, bias = whole_tensor("weight", weight, shard), whole_tensor("bias", bias, shard)
    check_head(hidden, weight, bias)
    options = make_options(
        len(weight),
        hidden.device,
        shard=shard,
        sampling=sampling,
        softcap=softcap,
        chunk_size=chunk_size,
        backend=backend,
    )
    head = make_head(hidden, weight, bias, cache_bytes, logits_dtype, reduce_hidden_grad)
    return _top_k(head, hidden, k, mask, options)


def _token_scores(
    source: Logits | Head,
    inputs: Tensor,
    targets: Tensor,
    mask: Tensor | None,
    support: Tensor | None,
    untruncated: bool,
    rest_of: Tensor | None,
    options: Options,
) -> TokenScores:
    ids = flat_targets(targets, inputs)
    flat = ids, flat_mask(mask, inputs), flat_support(support, inputs)
    scores = score_targets(source, *flat, untruncated, flat_marks(rest_of, targets, ids), options)

    def per_position(values: Tensor | None) -> Tensor | None:
        return None if values is None else values.view(inputs.shape[:-1])

    whole = scores.untruncated_logprobs
    return TokenScores(
        logprobs=scores.logprobs.view(targets.shape),
        untruncated_logprobs=None if whole is None else whole.reshape(targets.shape),
        entropy=per_position(scores.entropy),
        rest_logprobs=per_position(scores.rest_logprobs),
        teacher_kl=per_position(scores.teacher_kl),
    )


def _top_k(
    source: Logits | Head, inputs: Tensor, k: int, mask: Tensor | None, options: Options
) -> TopK:
    check_int("k", k)
    if options.vocab_size is not None and k > options.vocab_size:
        raise ValueError(f"k = {k} is more than the vocabulary of {options.vocab_size}")
    top = score_top(source, k, flat_mask(mask, inputs), options)
    shape = (*inputs.shape[:-1], k)
    return TopK(
        logits=top.logits.view(shape),
        logprobs=top.logprobs.view(shape),
        indices=top.indices.view(shape),
    )
