"""The reverse KL between two heads over the whole vocabulary, forward and backward, against bare GEMMs and peers.

The loss is the mean over the live rows, since Liger-Kernel gives nothing finer.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import rlcore

from .head import assert_agree
from .measure import Contender, Row, compare, device
from .scorers import Problem, bare_gemms, compiled, make_problem


class Heads(NamedTuple):
    student: Problem
    teacher_hidden: Tensor
    teacher_weight: Tensor


# From the student's hidden states and weight, the teacher's, and a mask or None, to the loss.
Loss = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None], Tensor]


def make_heads(tokens: int, width: int, vocab: int, dtype: torch.dtype | None = None) -> Heads:
    student = make_problem(tokens, width, vocab, dtype)
    return Heads(student, torch.randn_like(student.hidden), torch.randn_like(student.weight).mul_(0.05))


def both_passes(loss: Loss, heads: Heads, mask: Tensor | None = None) -> Contender:
    """Its run returns the loss and the student's two gradients."""
    inputs = heads.student.hidden, heads.student.weight

    def run() -> tuple[Tensor, ...]:
        hidden, weight = (x.detach().requires_grad_() for x in inputs)
        value = loss(hidden, weight, heads.teacher_hidden, heads.teacher_weight, mask)
        return value.detach().float(), *torch.autograd.grad(value, (hidden, weight))

    return Contender(run, sum(x.nbytes for x in inputs))


def four_gemms(heads: Heads, columns: int | None) -> Contender:
    teacher = heads.student._replace(hidden=heads.teacher_hidden, weight=heads.teacher_weight)
    one, three = bare_gemms(teacher, columns, backward=False), bare_gemms(heads.student, columns, backward=True)

    def run() -> None:
        one.run()
        three.run()

    return Contender(run, reset=three.reset)


def _mean(kl: Tensor, mask: Tensor | None) -> Tensor:
    return kl.mean() if mask is None else (kl * mask).sum() / mask.sum()


def ours(**options: Any) -> Loss:
    def loss(hidden: Tensor, weight: Tensor, states: Tensor, head: Tensor, mask: Tensor | None) -> Tensor:
        return _mean(rlcore.linear_kl(hidden, weight, states, head, mask=mask, **options), mask)

    return loss


def plain(hidden: Tensor, weight: Tensor, states: Tensor, head: Tensor, mask: Tensor | None) -> Tensor:
    student, teacher = (hidden @ weight.T).float().log_softmax(1), (states @ head.T).float().log_softmax(1)
    return _mean((student.exp() * (student - teacher)).sum(1), mask)


def gathered_by_hand(inner: Loss) -> Loss:
    def loss(hidden: Tensor, weight: Tensor, states: Tensor, head: Tensor, mask: Tensor | None) -> Tensor:
        return inner(hidden[mask], weight, states[mask], head, None)

    return loss


def liger(chunk: int) -> Loss:
    """Its chunked Jensen-Shannon loss, which is the reverse KL at `beta=1`. It compiles each chunk."""

    def loss(hidden: Tensor, weight: Tensor, states: Tensor, head: Tensor, mask: Tensor | None) -> Tensor:
        from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

        labels = torch.zeros(len(hidden), dtype=torch.int64, device=hidden.device)
        if mask is not None:
            labels.masked_fill_(~mask, -100)
        module = LigerFusedLinearJSDLoss(weight_hard_loss=0, weight_soft_loss=1, beta=1, chunk_size=chunk)
        return module(hidden, weight, states, head, labels)

    return loss


def _fastest_floor(tokens: int, width: int, vocab: int, dtype: torch.dtype) -> int | None:
    """Less of the vocabulary changes the number of blocks, not their size."""
    heads = make_heads(tokens, width, vocab // 16 if dtype == torch.float32 else vocab, dtype)
    settings = [None, 2048, 8192]
    rows = compare("", {str(columns): four_gemms(heads, columns) for columns in settings}, 7)
    return min(zip(settings, rows), key=lambda pair: pair[1]["ratio"])[0]


def _compare_at(tokens: int, width: int, vocab: int, dtype: torch.dtype, rounds: int) -> list[Row]:
    columns = _fastest_floor(tokens, width, vocab, dtype)
    heads = make_heads(tokens, width, vocab, dtype)
    size = f"{tokens} x {width} x {vocab}, {str(dtype).removeprefix('torch.')}"
    half = torch.arange(tokens, device=device()) % 2 == 0
    all_live = {
        "rlcore": ours(),
        "torch.compile": compiled(plain),
        **{f"Liger-Kernel, chunks of {chunk}": liger(chunk) for chunk in (tokens, tokens // 4)},
        "rlcore, cache_bytes=0": ours(cache_bytes=0),
    }
    half_masked = {
        "rlcore": ours(),
        "torch.compile": compiled(plain),
        "torch.compile, rows gathered by hand": gathered_by_hand(compiled(plain)),
    }
    rows = []
    for title, mask, named in (("all rows live", None, all_live), ("half masked", half, half_masked)):
        contenders = {name: both_passes(loss, heads, mask) for name, loss in named.items()}
        assert_agree(contenders)
        if mask is None:
            contenders = {f"floor: four GEMMs, {columns or 'all'} columns": four_gemms(heads, columns)} | contenders
        rows += compare(f"{size}, {title}", contenders, rounds, warm=device().type == "cuda")
    return rows


def run() -> list[Row]:
    if device().type == "cuda":
        return _compare_at(1024, 896, 151936, torch.bfloat16, 11) + _compare_at(4096, 4096, 131072, torch.bfloat16, 11)
    return _compare_at(1024, 896, 151936, torch.float32, 9)


def ten_times_the_tokens() -> list[Row]:
    frugal = partial(both_passes, ours(cache_bytes=0))
    vocab = 151936 if device().type == "cuda" else 151936 // 8  # sets the number of tiles, not their size
    rows = []
    for dtype in (torch.float32, torch.bfloat16):
        frugal(make_heads(1024, 896, 2048, dtype)).run()  # BLAS sets up its buffers once per process
        contenders = {f"rlcore, {n} tokens": frugal(make_heads(n, 896, vocab, dtype)) for n in (1024, 10240)}
        case = f"cache_bytes=0, 896 x {vocab}, {str(dtype).removeprefix('torch.')}"
        rows += compare(case, contenders, 1, warm=False)
    return rows
