"""Ways to get logprobs from hidden states, and the bare GEMMs that bound them all."""

import functools
import importlib.util
import math
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

import rlcore
from rlcore.ops import _gemm, _head_tiles

from .measure import Contender, device

KEPT = 50


class Problem(NamedTuple):
    hidden: Tensor
    weight: Tensor
    targets: Tensor
    upstream: Tensor  # the gradient of a scorer's result


# From hidden states, weight and targets to logprobs [tokens], or to those and entropies [2, tokens].
Scorer = Callable[[Tensor, Tensor, Tensor], Tensor]


def make_problem(tokens: int, width: int, vocab: int, dtype: torch.dtype | None = None) -> Problem:
    """By default float32 on a CPU, where bf16 products may be emulated and ten times slower."""
    dtype = dtype or (torch.bfloat16 if device().type == "cuda" else torch.float32)
    torch.manual_seed(0)
    with device():
        hidden, weight = torch.randn(tokens, width), torch.randn(vocab, width).mul_(0.05)
        return Problem(hidden.to(dtype), weight.to(dtype), torch.randint(vocab, (tokens,)), torch.randn(tokens))


def cpu_multiplies_bf16() -> bool:
    """False with a GPU, where the other suites are in bf16."""
    return device().type == "cpu" and _gemm._cpu_multiplies(torch.bfloat16)


def both_passes(score: Scorer, problem: Problem) -> Contender:
    """Its run returns the scores and the two gradients."""
    hidden, weight, targets, upstream = problem

    def run() -> tuple[Tensor, ...]:
        leaves = [hidden.detach().requires_grad_(), weight.detach().requires_grad_()]
        scores = score(*leaves, targets).float()
        return scores.detach(), *torch.autograd.grad(scores, leaves, upstream)

    return Contender(run, hidden.nbytes + weight.nbytes)


def bare_gemms(problem: Problem, columns: int | None, *, backward: bool) -> Contender:
    """Into buffers that exist, `columns` of the vocabulary at a time or else all of it."""
    hidden, weight, *_ = problem
    columns = columns or len(weight)
    buffer = hidden.new_zeros(len(hidden) * columns)
    grad_hidden, grad_weight = torch.zeros_like(hidden), torch.zeros_like(weight)

    def run() -> None:
        for block, grad_block in zip(weight.split(columns), grad_weight.split(columns)):
            logits = buffer[: len(hidden) * len(block)].view(len(hidden), -1)
            torch.mm(hidden, block.T, out=logits)
            if backward:
                grad_hidden.addmm_(logits, block)
                torch.mm(logits.T, hidden, out=grad_block)

    return Contender(run, reset=grad_hidden.zero_)


def _device_kind() -> str:
    return "cpu" if device().type == "cpu" else "gpu"


def default_tile() -> tuple[int, int]:
    return _head_tiles._TILES[_device_kind()]


def with_tile(tile: tuple[int, int], contender: Contender) -> Contender:
    """Runs both of rlcore's passes with tiles of these rows and columns."""
    patch = mock.patch.dict(_head_tiles._TILES, {_device_kind(): tuple(tile)})
    return Contender(patch(contender.run), contender.outputs, contender.reset)


def ours(**options: Any) -> Scorer:
    def score(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        scores = rlcore.linear_logprobs(hidden, weight, targets, **options)
        return scores.logprobs if scores.entropy is None else torch.stack([scores.logprobs, scores.entropy])

    return score


def compiled(score: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(score, dynamic=False)


def plain(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return -functional.cross_entropy((hidden @ weight.T).float(), targets, reduction="none")


def plain_with_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    logprobs = (hidden @ weight.T).float().log_softmax(1)
    return torch.stack([logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(1)])


def dense_mask(hidden: Tensor, weight: Tensor, targets: Tensor, dropped: Tensor) -> Tensor:
    logits = (hidden @ weight.T).float().masked_fill(dropped, -math.inf)
    return -functional.cross_entropy(logits, targets, reduction="none")


def _among(ids: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
    return (logits.float().log_softmax(1) * (ids == targets[:, None])).sum(1)


def plain_top_k(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    logits, ids = (hidden @ weight.T).topk(KEPT, sorted=False)
    return _among(ids, logits, targets)


class _GatheredLogits(torch.autograd.Function):
    """The logits at ids [tokens, K], from the weights that `chunk` tokens at a time need."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, ids: Tensor, chunk: int) -> Tensor:
        ctx.save_for_backward(hidden, weight, ids)
        ctx.chunk = chunk
        parts = zip(hidden.split(chunk), ids.split(chunk))
        return torch.cat([torch.bmm(rows[:, None], functional.embedding(own, weight).mT) for rows, own in parts])[:, 0]

    @staticmethod
    def backward(ctx: Any, grad_logits: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, ids = ctx.saved_tensors
        grad_hidden, grad_weight = [], torch.zeros_like(weight)
        for rows, own, grads in zip(*(x.split(ctx.chunk) for x in (hidden, ids, grad_logits))):
            grad_hidden.append(torch.bmm(grads[:, None], functional.embedding(own, weight))[:, 0])
            grad_weight.index_add_(0, own.flatten(), (grads[:, :, None] * rows[:, None]).flatten(0, 1))
        return torch.cat(grad_hidden), grad_weight, None, None


def gather_and_bmm(chunk: int, support: Tensor | None = None) -> Scorer:
    """Without `support`, a forward GEMM first finds the top ids."""

    def score(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        with torch.no_grad():
            ids = (hidden @ weight.T).topk(KEPT, sorted=False).indices if support is None else support
        return _among(ids, _GatheredLogits.apply(hidden, weight, ids, chunk), targets)

    return score


def linear_cross_entropy(chunk: int) -> Scorer:
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=chunk, chunking_method=None)
    return lambda *inputs: -functional.linear_cross_entropy(*inputs, reduction="none", options=options)


@functools.cache
def _verl_head() -> Any:
    # Only this file of verl's wheel: importing the package needs Ray.
    source = Path(importlib.util.find_spec("verl").origin).parent / "utils/experimental/torch_functional.py"
    return runpy.run_path(str(source))["FusedLinearForPPO"]


def verl(chunk: int, *, entropy: bool = False) -> Scorer:
    head = _verl_head()(chunk_size=chunk)
    return lambda *inputs: torch.stack([x.float() for x in head(*inputs)]) if entropy else head(*inputs)[0]


def liger(*, entropy: bool = False) -> Scorer:
    def score(*inputs: Tensor) -> Tensor:
        from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction

        result = LigerFusedLinearScaledCrossEntropyFunction.apply(*inputs, return_entropy=entropy)
        return torch.stack([-result[0], result[1]]) if entropy else -result

    return score
