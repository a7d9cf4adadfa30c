"""Logprobs from bf16 hidden states, forward and backward, against bare GEMMs.

On a processor without bf16 instructions, the GEMMs and all peers get float32 inputs, converted beforehand: their
bf16 is ten times slower. rlcore still takes bf16, and converts within its own time.
"""

import functools
import importlib.util
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear_cross_entropy

import rlcore
from rlcore.ops._gemm import operand_dtype

from .measure import Contender, Row, compare, device

Scorer = Callable[[Tensor, Tensor, Tensor], Tensor]


def plain(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return -cross_entropy((hidden @ weight.T).float(), targets, reduction="none")


def ours(hidden: Tensor, weight: Tensor, targets: Tensor, **options: Any) -> Tensor:
    return rlcore.linear_logprobs(hidden, weight, targets, mask=targets >= 0, **options).logprobs


def peers() -> dict[str, Scorer]:
    """Each takes -100 for a masked target."""
    # Only this file of verl's wheel: importing the package needs Ray.
    source = Path(importlib.util.find_spec("verl").origin).parent / "utils/experimental/torch_functional.py"
    verl = runpy.run_path(str(source))["FusedLinearForPPO"](chunk_size=1024)
    chunked = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=512, chunking_method=None)
    scorers = {
        "torch.compile": torch.compile(plain, dynamic=False),
        "eager": plain,
        "linear_cross_entropy": lambda h, w, t: -linear_cross_entropy(h, w, t, reduction="none", options=chunked),
        "verl": lambda h, w, t: verl(h, w, t.clamp(min=0))[0] * (t >= 0),
    }
    if device().type == "cuda":
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        # Liger's backward takes one upstream number for all tokens, so it is timed on their sum.
        scorers["Liger-Kernel, summed"] = lambda h, w, t: -LigerFusedLinearCrossEntropyLoss(reduction="sum")(w, h, t)
    return scorers


def make_inputs(tokens: int, width: int, vocab: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    torch.manual_seed(0)
    with device():
        return (
            torch.randn(tokens, width).bfloat16(),
            (0.05 * torch.randn(vocab, width)).bfloat16(),
            torch.randint(vocab, (tokens,)),
            torch.randn(tokens),
        )


def both_passes(score: Scorer, hidden: Tensor, weight: Tensor, targets: Tensor, upstream: Tensor) -> Contender:
    def run() -> object:
        leaves = [hidden.detach().requires_grad_(), weight.detach().requires_grad_()]
        logprobs = score(*leaves, targets)
        return torch.autograd.grad(logprobs, leaves, upstream.to(logprobs.dtype) if logprobs.ndim else None)

    return Contender(run, hidden.nbytes + weight.nbytes)


def bare_gemms(hidden: Tensor, weight: Tensor, count: int) -> Contender:
    logits, grad_hidden, grad_weight = hidden.new_zeros(len(hidden), len(weight)), hidden.clone(), weight.clone()

    def run() -> None:
        for _ in range(count - 2):
            torch.mm(hidden, weight.T, out=logits)
        torch.mm(logits, weight, out=grad_hidden)
        torch.mm(logits.T, hidden, out=grad_weight)

    return Contender(run)


def cases(tokens: int, width: int, vocab: int, rounds: int) -> list[Row]:
    hidden, weight, targets, upstream = make_inputs(tokens, width, vocab)
    fastest = [x.to(operand_dtype(x.dtype, x.device)) for x in (hidden, weight)]
    size, scorers = f"{tokens} x {width} x {vocab} (peers in {fastest[0].dtype})", peers()
    for name, score in scorers.items():  # a check on a few rows, which also warms each up
        few = targets[:16].masked_fill(torch.arange(16, device=device()) == 3, -100)
        got = (plain if name == "torch.compile" else score)(fastest[0][:16], fastest[1], few)
        torch.testing.assert_close(got.sum().float(), ours(hidden[:16], weight, few).sum(), atol=1, rtol=0, msg=name)
    warm = device().type == "cuda"
    both_passes(scorers["torch.compile"], *fastest, targets, upstream).run()

    contenders = {"floor: three GEMMs": bare_gemms(*fastest, 3), "floor: four GEMMs": bare_gemms(*fastest, 4)}
    contenders["rlcore"] = both_passes(ours, hidden, weight, targets, upstream)
    uncached = functools.partial(ours, cache_bytes=0)
    contenders["rlcore, cache_bytes=0"] = both_passes(uncached, hidden, weight, targets, upstream)
    contenders |= {name: both_passes(score, *fastest, targets, upstream) for name, score in scorers.items()}
    rows = compare(f"{size}, all rows live", contenders, rounds, warm=warm)

    index = torch.arange(tokens, device=device())
    targets = targets.masked_fill(index % 2 == 1, -100)
    upstream = upstream * (index % 3 != 0)
    scored = index[::2]
    contenders = {"rlcore": both_passes(ours, hidden, weight, targets, upstream)}
    contenders |= {name: both_passes(score, *fastest, targets, upstream) for name, score in scorers.items()}

    def gathered(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        return scorers["torch.compile"](hidden[scored], weight, targets[scored])

    by_hand = both_passes(gathered, *fastest, targets, upstream[scored])
    by_hand.run()
    contenders["torch.compile, rows gathered by hand"] = by_hand
    title = f"{size}, half masked and a third of the rest with zero gradient"
    return rows + compare(title, contenders, rounds, warm=warm)


def run() -> list[Row]:
    if device().type == "cuda":
        return cases(1024, 896, 151936, 11) + cases(8192, 4096, 131072, 11)
    return cases(1024, 896, 151936, 2)


def ten_times_the_tokens() -> list[Row]:
    def frugal(*sizes: int) -> Contender:
        return both_passes(lambda *x: ours(*x, cache_bytes=0), *make_inputs(*sizes))

    vocab = 151936 if device().type == "cuda" else 151936 // 8  # sets the number of tiles, not their size
    frugal(1024, 896, 2048).run()  # BLAS sets up its buffers once per process
    contenders = {f"rlcore, {tokens} tokens": frugal(tokens, 896, vocab) for tokens in (1024, 10240)}
    return compare(f"cache_bytes=0, 896 x {vocab}", contenders, 1, warm=False)
