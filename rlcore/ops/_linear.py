"""Autograd for scores straight from hidden states [tokens, H]."""

from __future__ import annotations

import math
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._exchange import gather_target_logits
from ._forward import read_logits, top_ids
from ._head_backward import HeadGrads, Nuclei, dense_backward, nucleus_width
from ._head_tiles import HeadOptions
from ._kernels._types import OutputGrads, Softmax
from ._options import Options
from ._rest import Rest
from ._teacher import Teacher, tiles_of_both
from ._tiles import Tokens
from ._truncation import needs_search


class _Saved(NamedTuple):
    """What `ScoreHidden` keeps for backward, before the fields of `Softmax` and of `Rest`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    positions: Tensor | None
    cache: Tensor | None
    # With nuclei:
    top_keys: Tensor | None = None
    listed: Tensor | None = None
    cached_rows: Tensor | None = None
    # With a teacher:
    teacher_hidden: Tensor | None = None
    teacher_weight: Tensor | None = None
    teacher_bias: Tensor | None = None
    teacher_cache: Tensor | None = None
    divergence_stats: Tensor | None = None


class ScoreHidden(torch.autograd.Function):
    """The fields of `Outputs` at `targets` or else the top `k`, the ids of those `k`, the logprob
    of the rest outside the `marked` targets, and the divergence from the `teacher`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor | None,
        k: int,
        mask: Tensor | None,
        marked: Tensor | None,
        teacher: Teacher | None,
        options: Options,
        head_options: HeadOptions,
    ) -> tuple[Tensor | None, ...]:
        # 1. Leave the masked tokens out. This is a host sync, but it spares them the GEMMs.
        tokens = Tokens(len(hidden))
        if mask is not None:
            tokens = tokens.only(mask.nonzero()[:, 0])
        hidden = tokens.gather(hidden)
        targets, marked = (None if x is None else tokens.gather(x) for x in (targets, marked))
        if teacher is not None:
            teacher = teacher._replace(hidden=tokens.gather(teacher.hidden))

        # 2. Score the rest, caching logits that will be read again: by a dense backward, or by a
        #    search.
        differentiable = head_options.differentiable
        may_be_sparse = differentiable and not head_options.untruncated and teacher is None
        candidates = nucleus_width(options) if may_be_sparse else 0
        head, teaching = tiles_of_both(
            (hidden, weight, bias), teacher, tokens, options, head_options
        )
        if (differentiable and not candidates) or needs_search(options):
            head.start_caching()
        if differentiable and teaching is not None:
            teaching.head.start_caching()
        reading = read_logits(
            head, options, targets, k, candidates=candidates, marked=marked, follower=teaching
        )
        softmax, outputs = reading.finish(None, options)
        saved = _Saved(hidden, weight, bias, tokens.positions, head.cache)
        divergence = None
        if teacher is not None and teaching is not None:
            stats, divergence = teaching.finish(reading.followed[teaching])
            saved = saved._replace(
                teacher_hidden=teacher.hidden,
                teacher_weight=teacher.weight,
                teacher_bias=teacher.bias,
                teacher_cache=teaching.head.cache,
                divergence_stats=stats,
            )
            ctx.teacher_options = teacher.options

        # 3. Rows that can list their nucleus need no tiles in backward.
        if candidates:
            top_keys, listed = Nuclei.of(reading.scan, softmax.threshold)
            saved = saved._replace(top_keys=top_keys, listed=listed)
            if head.cache is not None:
                unlisted = (~listed).nonzero()[:, 0]
                # Shrinking the cache copies it, which pays only if that frees much.
                if 2 * len(unlisted) <= len(hidden):
                    head.shrink_cache(unlisted)
                    saved = saved._replace(cache=head.cache, cached_rows=unlisted)

        ids = top_ids(softmax, k, tokens)
        ctx.save_for_backward(*saved, *softmax, *(reading.rest or ()))
        ctx.num_tokens, ctx.options, ctx.head_options = tokens.total, options, head_options
        ctx.set_materialize_grads(False)  # so that unused outputs cost nothing in backward
        ctx.mark_non_differentiable(ids)
        extras = reading.rest_logprobs(softmax, None, options), divergence
        return (
            *map(tokens.scatter, outputs),
            ids,
            *(None if extra is None else tokens.scatter(extra) for extra in extras),
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = iter(ctx.saved_tensors)
        saved = _Saved(*islice(tensors, len(_Saved._fields)))
        softmax = Softmax(*islice(tensors, len(Softmax._fields)))
        hidden, weight, cache = saved.hidden, saved.weight, saved.cache
        tokens = Tokens(ctx.num_tokens, positions=saved.positions)
        options, head_options = ctx.options, ctx.head_options
        *grads_of_outputs, _, rest_grad, kl_grad = (
            None if grad is None else tokens.gather(grad) for grad in output_grads
        )
        teacher = None
        if saved.teacher_hidden is not None and saved.teacher_weight is not None:
            teacher = Teacher(
                saved.teacher_hidden, saved.teacher_weight, saved.teacher_bias, ctx.teacher_options
            )
        head, teaching = tiles_of_both(
            (hidden, weight, saved.bias), teacher, tokens, options, head_options
        )

        # 1. Describe the gradient of the logits, and find the rows that need all its columns: a
        #    host sync.
        upstream = OutputGrads(*grads_of_outputs)
        gradient = options.kernels.logits_gradient(
            softmax, upstream, None, options.transform, options.truncated
        )
        if rest_grad is not None:
            gradient = Rest(*tensors).add_gradient(
                gradient, softmax, rest_grad, None, options.transform
            )
        is_dense, nuclei, divergence = gradient.active, None, None
        if saved.top_keys is not None and saved.listed is not None:
            nuclei = Nuclei(saved.top_keys, saved.listed)
            is_sparse = nuclei.sparse_rows(gradient, upstream)
            is_dense = is_dense & ~is_sparse
        if kl_grad is not None:
            assert teaching and saved.teacher_cache is not None
            assert saved.divergence_stats is not None
            teaching.head.resume_from(saved.teacher_cache)
            divergence = teaching.head, teaching.gradient(saved.divergence_stats, kl_grad)
            is_dense = is_dense | (kl_grad != 0)
        rows = cache_index = is_dense.nonzero()[:, 0]

        # 2. Multiply those out. Each rank then holds the gradient of its own weight and bias, and
        #    its columns' part of the hidden gradient.
        if nuclei is not None and saved.cached_rows is not None and len(rows):
            cache_index = torch.searchsorted(saved.cached_rows, rows)
            # An unannounced gradient through their untruncated logprobs.
            if nuclei.listed[rows].any():
                cache = None
        if cache is not None:
            head.resume_from(cache)
        only_kl = all(grad is None for grad in (*upstream, rest_grad))
        with torch.autocast(hidden.device.type, enabled=False):
            terms = None if only_kl else gradient, divergence
            grads = dense_backward(head, *terms, rows, cache_index, ctx.needs_input_grad)
        del head, teaching, divergence, terms  # frees their scratch space for the copies below

        # 3. Add the other rows' kept columns.
        if nuclei is None:
            tokens = tokens.only(rows)
        else:
            if grads.hidden is not None:
                grads.hidden = Tokens(len(hidden)).only(rows).scatter(grads.hidden)
            grads.add_sparse(
                *nuclei.gradient(gradient, is_sparse, options), hidden, weight, options
            )

        of_inputs = grads.finish(tokens, hidden.dtype, options, head_options.reduce_hidden_grad)
        return *of_inputs, *[None] * 7


class PickFromHidden(torch.autograd.Function):
    """The raw logits at `targets` [tokens, K], in float32. No other row of the weight is read."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        options: Options,
        head_options: HeadOptions,
    ) -> Tensor:
        if width := options.local_vocab_size:
            columns = targets - options.vocab_start
            logits = options.kernels.sampled_product(hidden, weight[:width], columns)
            if bias is not None:
                logits += bias[columns.clamp(0, width - 1)]
            # Rounded as the whole product would be.
            logits = logits.to(head_options.logits_dtype).float()
        else:
            logits = torch.full_like(targets, math.nan, dtype=torch.float32)
        ctx.save_for_backward(hidden, weight, targets)
        ctx.options, ctx.head_options = options, head_options
        return gather_target_logits(logits, targets, Tokens(len(hidden)), options)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets = ctx.saved_tensors
        grads = HeadGrads.allocate(ctx.needs_input_grad, len(hidden), weight)
        grads.add_sparse(targets, grad, hidden, weight, ctx.options)
        reduce = ctx.head_options.reduce_hidden_grad
        return (
            *grads.finish(Tokens(len(hidden)), hidden.dtype, ctx.options, reduce),
            None,
            None,
            None,
        )
