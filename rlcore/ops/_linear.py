"""Autograd for scores straight from hidden states [tokens, H]."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._exchange import gather_target_logits
from ._forward import read_logits, top_ids
from ._head_backward import HeadGrads, Nuclei, dense_backward, nucleus_width
from ._head_tiles import HeadOptions, HeadTiles
from ._kernels._types import OutputGrads, Softmax
from ._options import Options
from ._tiles import Tokens
from ._truncation import needs_search


class ScoreHidden(torch.autograd.Function):
    """The fields of `Outputs` at `targets` or else the top `k`, then the ids of those `k`."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor | None,
        k: int,
        mask: Tensor | None,
        options: Options,
        head_options: HeadOptions,
    ) -> tuple[Tensor, ...]:
        # 1. Leave the masked tokens out. This is a host sync, but it spares them the GEMMs.
        tokens = Tokens(len(hidden))
        if mask is not None:
            tokens = tokens.only(mask.nonzero()[:, 0])
        hidden, targets = tokens.gather(hidden), None if targets is None else tokens.gather(targets)

        # 2. Score the rest, caching logits that will be read again: by a dense backward, or by a
        #    search.
        differentiable = head_options.differentiable
        candidates = (
            nucleus_width(options) if differentiable and not head_options.untruncated else 0
        )
        head = HeadTiles(hidden, weight, bias, tokens, options, head_options)
        if (differentiable and not candidates) or needs_search(options):
            head.start_caching()
        reading = read_logits(head, options, targets=targets, k=k, candidates=candidates)
        softmax, outputs = reading.finish(None, options)

        # 3. Rows that can list their nucleus need no tiles in backward.
        top_keys = listed = cached_rows = None
        if candidates:
            top_keys, listed = Nuclei.of(reading.scan, softmax.threshold)
            # Shrinking the cache copies it, which pays only if that frees much.
            if head.cache is not None and 2 * len(unlisted := (~listed).nonzero()[:, 0]) <= len(
                hidden
            ):
                head.shrink_cache(unlisted)
                cached_rows = unlisted

        ids = top_ids(softmax, k, tokens)
        inputs = (hidden, weight, bias, tokens.positions)
        ctx.save_for_backward(*inputs, head.cache, cached_rows, top_keys, listed, *softmax)
        ctx.num_tokens, ctx.options, ctx.head_options = tokens.total, options, head_options
        ctx.set_materialize_grads(False)  # so that unused outputs cost nothing in backward
        ctx.mark_non_differentiable(ids)
        return *map(tokens.scatter, outputs), ids

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, positions, cache, cached_rows, top_keys, listed, *softmax = (
            ctx.saved_tensors
        )
        tokens = Tokens(ctx.num_tokens, positions=positions)
        options, head_options = ctx.options, ctx.head_options

        # 1. Describe the gradient of the logits, and find the rows that need all its columns: a
        #    host sync.
        upstream = OutputGrads(
            *(None if grad is None else tokens.gather(grad) for grad in output_grads[:-1])
        )
        gradient = options.kernels.logits_gradient(
            Softmax(*softmax), upstream, None, options.transform, options.truncated
        )
        nuclei = None if listed is None else Nuclei(top_keys, listed)
        is_dense = gradient.active
        if nuclei is not None:
            is_sparse = nuclei.sparse_rows(gradient, upstream)
            is_dense = is_dense & ~is_sparse
        rows = cache_index = is_dense.nonzero()[:, 0]

        # 2. Multiply those out. Each rank then holds the gradient of its own weight and bias, and
        #    its columns' part of the hidden gradient.
        head = HeadTiles(hidden, weight, bias, tokens, options, head_options)
        if cached_rows is not None and len(rows):
            cache_index = torch.searchsorted(cached_rows, rows)
            if listed[rows].any():  # an unannounced gradient through their untruncated logprobs
                cache = None
        if cache is not None:
            head.resume_from(cache)
        with torch.autocast(hidden.device.type, enabled=False):
            grads = dense_backward(head, gradient, rows, cache_index, ctx.needs_input_grad)
        del head  # frees its scratch space for the copies below

        # 3. Add the other rows' kept columns.
        if nuclei is None:
            tokens = tokens.only(rows)
        else:
            if grads.hidden is not None:
                grads.hidden = Tokens(len(hidden)).only(rows).scatter(grads.hidden)
            grads.add_sparse(
                *nuclei.gradient(gradient, is_sparse, options), hidden, weight, options
            )

        return *grads.finish(tokens, hidden.dtype, options, head_options.reduce_hidden_grad), *[
            None
        ] * 5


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
