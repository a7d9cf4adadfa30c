"""Launches, host syncs and bytes moved on the path that a GPU takes. Nothing is timed, and no GPU is needed."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import rlcore
from rlcore import Sampling
from rlcore.ops import sample_tokens

from .counting import Counts, counting
from .measure import Row

TOKENS, WIDTH, VOCAB = 8192, 4096, 151936
SAMPLED_ROWS = 256


class Passes(NamedTuple):
    forward: Counts
    backward: Counts | None
    logits_bytes: int  # in bf16, whether or not they ever exist whole


def meta(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def score(op: Callable[..., Any], inputs: list[Tensor], *, backward: bool = True, **options: Any) -> Passes:
    leaves = [x.requires_grad_() for x in inputs]
    with counting() as forward:
        scores = op(*leaves, meta(TOKENS, dtype=torch.int64), **options)
    counts = None
    if backward:
        outputs = [x for x in (scores.logprobs, scores.entropy) if x is not None]
        with counting() as counts:
            torch.autograd.grad(outputs, leaves, [torch.empty_like(x) for x in outputs])
    return Passes(forward, counts, meta(TOKENS, VOCAB).nbytes)


def from_logits(**options: Any) -> Passes:
    return score(rlcore.token_logprobs, [meta(TOKENS, VOCAB)], **options)


def from_hidden(**options: Any) -> Passes:
    return score(rlcore.linear_logprobs, [meta(TOKENS, WIDTH), meta(VOCAB, WIDTH)], **options)


def divergence(**options: Any) -> Passes:
    student = [meta(rows, WIDTH).requires_grad_() for rows in (TOKENS, VOCAB)]
    with counting() as forward:
        kl = rlcore.linear_kl(*student, meta(TOKENS, WIDTH), meta(VOCAB, WIDTH), **options)
    with counting() as backward:
        torch.autograd.grad(kl, student, torch.empty_like(kl))
    return Passes(forward, backward, meta(TOKENS, VOCAB).nbytes)


def sample(sampling: Sampling | None = None, *, greedy: bool = False) -> Passes:
    logits = meta(SAMPLED_ROWS, VOCAB)
    uniforms = None if greedy else meta(SAMPLED_ROWS, dtype=torch.float64)
    with torch.no_grad(), counting() as counts:
        sample_tokens(logits, uniforms, rlcore.VocabShard(), sampling)
    return Passes(counts, None, logits.nbytes)


_MASK, _SUPPORT = meta(TOKENS, dtype=torch.bool), meta(TOKENS, 50, dtype=torch.int64)
_TRUNCATIONS = {
    "top_k=50": Sampling(top_k=50),
    "top_k=50, top_p=0.95": Sampling(top_k=50, top_p=0.95),
    "top_p=0.95": Sampling(top_p=0.95),
}
CALLS: dict[str, dict[str, Callable[[], Passes]]] = {
    "token_logprobs": {
        "default": from_logits,
        "mask and entropy": partial(from_logits, mask=_MASK, entropy=True),
        **{name: partial(from_logits, sampling=sampling) for name, sampling in _TRUNCATIONS.items()},
        "support of 50": partial(from_logits, support=_SUPPORT),
    },
    "sampling": {
        "default": sample,
        "greedy": partial(sample, greedy=True),
        **{name: partial(sample, sampling) for name, sampling in _TRUNCATIONS.items()},
    },
    "linear_logprobs": {
        "default": from_hidden,
        "mask": partial(from_hidden, mask=_MASK),
        "chunk_size=256": partial(from_hidden, chunk_size=256),
        "cache_bytes=0": partial(from_hidden, cache_bytes=0),
        "logits_dtype=float32": partial(from_hidden, logits_dtype=torch.float32),
        "support of 50": partial(from_hidden, support=_SUPPORT),
        # Its backward depends on the data.
        "top_k=50": partial(from_hidden, sampling=Sampling(top_k=50), backward=False),
    },
    "linear_kl": {
        "default": divergence,
        "mask": partial(divergence, mask=_MASK),
        "cache_bytes=0": partial(divergence, cache_bytes=0),
    },
}


def run() -> list[Row]:
    """`traffic` is the bytes moved, as a multiple of the logits' bytes."""
    sizes = {
        "token_logprobs": f"{TOKENS} x {VOCAB}",
        "sampling": f"{SAMPLED_ROWS} x {VOCAB}",
        "linear_logprobs": f"{TOKENS} x {WIDTH} x {VOCAB}",
        "linear_kl": f"{TOKENS} x {WIDTH} x {VOCAB}",
    }
    rows = []
    for op, calls in CALLS.items():
        for name, call in calls.items():
            passes = call()
            row: Row = {"case": f"{op}, {sizes[op]}", "contender": name}
            for direction, counts in (("forward", passes.forward), ("backward", passes.backward)):
                if counts is not None:
                    row[f"{direction}_launches"] = counts.launches
                    row[f"{direction}_syncs"] = counts.syncs
                    row[f"{direction}_traffic"] = counts.bytes_moved / passes.logits_bytes
            rows.append(row)
    return rows
