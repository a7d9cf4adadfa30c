"""Logprobs from bf16 logits, against the memory floor."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import cross_entropy

import rlcore

from .measure import Contender, Row, compare, device


def plain(logits: Tensor, targets: Tensor) -> Tensor:
    return cross_entropy(logits.float(), targets, reduction="none")


def cases(tokens: int, vocab: int, rounds: int) -> list[Row]:
    from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

    torch.manual_seed(0)
    torch.compiler.reset()
    ranks, shard = dist.get_world_size(), rlcore.VocabShard(dist.group.WORLD)
    targets, upstream = torch.randint(vocab, (tokens,), device=device()), torch.randn(tokens, device=device())
    pattern = (3 * torch.randn(256, vocab // ranks, device=device())).bfloat16()
    logits = pattern.repeat(tokens // 256, 1)
    copy = logits.clone()

    def reset() -> None:  # some contenders write over the logits
        logits.view(-1, *pattern.shape).copy_(pattern)

    def read() -> Tensor:
        return logits.view(torch.float32).sum()

    def forward(score: Callable[[Tensor], Tensor]) -> Contender:
        return Contender(torch.no_grad()(lambda: score(logits)), reset=reset)

    def both(score: Callable[[Tensor], Tensor], outputs: int = logits.nbytes) -> Contender:
        def run() -> object:
            leaf = logits.detach().requires_grad_()
            return torch.autograd.grad(score(leaf), leaf, upstream)

        return Contender(run, outputs, reset)

    def ours(x: Tensor, inplace: bool = False) -> Tensor:
        return rlcore.token_logprobs(x, targets, shard=shard, inplace_backward=inplace).logprobs

    compiled = torch.compile(plain, dynamic=False)
    scorers = {"rlcore": ours}
    if ranks == 1:
        scorers["torch.compile"] = lambda x: compiled(x, targets)
        scorers["eager"] = lambda x: plain(x, targets)
    scorers["Megatron"] = lambda x: vocab_parallel_cross_entropy(x, targets)
    if ranks == 1 and logits.is_cuda:
        from liger_kernel.transformers import LigerCrossEntropyLoss

        scorers["Liger-Kernel"] = lambda x: LigerCrossEntropyLoss(reduction="none")(x, targets)
    for name, score in scorers.items():
        reset()
        losses = score(logits).abs().float()
        reset()
        torch.testing.assert_close(losses, -ours(logits), atol=0.2, rtol=0, msg=name)

    size = f"{tokens} x {vocab}, TP{ranks}"
    contenders = {"floor: one read": Contender(read, reset=reset)}
    contenders |= {name: forward(score) for name, score in scorers.items()}
    rows = compare(f"{size}, forward", contenders, rounds)
    contenders = {"floor: a read and a copy": Contender(lambda: (read(), copy.copy_(logits)), reset=reset)}
    contenders["rlcore, inplace_backward"] = both(lambda x: ours(x, True), 0)
    contenders |= {name: both(score) for name, score in scorers.items()}
    return rows + compare(f"{size}, forward + backward", contenders, rounds)


def headline() -> list[Row]:
    return cases(1024, 151936, 7)


def one_rank() -> list[Row]:
    rows = headline() + cases(1024, 32000, 7)
    return rows + cases(8192, 131072, 21) if device().type == "cuda" else rows


def two_ranks() -> list[Row]:
    return cases(1024, 151936, 5)
