"""The fused head, and the ops on given logits."""

from functools import partial

import torch
from torch import Tensor

import rlcore

from .. import divergence, scorers
from ..measure import Contender, Row, device
from ..scorers import KEPT, Scorer, bare_gemms, both_passes, make_problem
from .timing import HAS_LIGER, Items, compiled, model_config, race, scaled, tolerance

ROUNDS = 11
# Tokens, hidden size and vocabulary. Liger-Kernel publishes times for the first.
PUBLISHED = scaled(4096), scaled(4096), scaled(131072)
QWEN = scaled(8192), model_config().hidden_size, model_config().vocab_size


def _dense_scorers(entropy: bool) -> dict[str, Scorer]:
    plain = scorers.plain_with_entropy if entropy else scorers.plain
    named = {"rlcore": scorers.ours(entropy=entropy), "eager": plain, "torch.compile": compiled(plain)}
    return named | ({"Liger-Kernel": scorers.liger(entropy=entropy)} if HAS_LIGER else {})


def forward_and_backward(sizes: tuple[int, int, int], entropy: bool) -> list[Row]:
    problem = make_problem(*sizes)
    if entropy:
        problem = problem._replace(upstream=torch.randn(2, sizes[0], device=device()))
    named = _dense_scorers(entropy) | {"rlcore, cache_bytes=0": scorers.ours(entropy=entropy, cache_bytes=0)}
    contenders = {name: both_passes(score, problem) for name, score in named.items()}
    floor = {"floor: three GEMMs": bare_gemms(problem, None, backward=True)}
    return race(contenders | floor, ROUNDS, tolerance(0.05))


@torch.no_grad()
def forward_alone(sizes: tuple[int, int, int]) -> list[Row]:
    problem = make_problem(*sizes)

    def scoring(score: Scorer) -> Contender:
        return Contender(lambda: [score(problem.hidden, problem.weight, problem.targets)])

    contenders = {name: scoring(score) for name, score in _dense_scorers(entropy=True).items()}
    return race(contenders | {"floor: one GEMM": bare_gemms(problem, None, backward=False)}, ROUNDS, tolerance(0.05))


def top_k() -> list[Row]:
    """The targets are the likeliest tokens. Rounding makes ties in bfloat16, which only rlcore keeps."""
    problem = make_problem(*QWEN)
    problem = problem._replace(targets=(problem.hidden @ problem.weight.T).argmax(1))
    named = {"rlcore": scorers.ours(sampling=rlcore.Sampling(top_k=KEPT)), "eager": scorers.plain_top_k}
    contenders = {name: both_passes(score, problem) for name, score in named.items()}
    return race(contenders | {"floor: one GEMM": bare_gemms(problem, None, backward=False)}, ROUNDS, tolerance(0.1))


def full_kl() -> list[Row]:
    heads = divergence.make_heads(*QWEN)
    named = {
        "rlcore": divergence.ours(),
        "torch.compile": compiled(divergence.plain),
        "rlcore, cache_bytes=0": divergence.ours(cache_bytes=0),
    }
    if HAS_LIGER:
        named["Liger-Kernel"] = divergence.liger(1024)
    contenders = {name: divergence.both_passes(loss, heads) for name, loss in named.items()}
    return race(contenders | {"floor: four GEMMs": divergence.four_gemms(heads, None)}, ROUNDS, tolerance(0.05))


def on_logits(score: Scorer, tokens: int, vocab: int) -> Contender:
    """Both passes of `score(logits, targets)`, on the same inputs whenever the sizes are the same."""
    torch.manual_seed(0)
    hidden, weight, targets, upstream = make_problem(tokens, 64, vocab)
    logits = (hidden @ weight.T).mul_(4).requires_grad_()

    def run() -> list[Tensor]:
        logprobs = score(logits, targets)
        return [logprobs.detach(), *torch.autograd.grad(logprobs, logits, upstream)]

    return Contender(run, logits.nbytes)


def given_logits() -> list[Row]:
    def plain(logits: Tensor, targets: Tensor) -> Tensor:
        return -torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")

    named = {
        "rlcore": lambda *inputs: rlcore.token_logprobs(*inputs).logprobs,
        "eager": plain,
        "torch.compile": compiled(plain),
    }
    contenders = {name: on_logits(score, scaled(4096), QWEN[2]) for name, score in named.items()}
    return race(contenders, ROUNDS, tolerance(0.05))


def items() -> Items:
    published, qwen = (" x ".join(map(str, sizes)) for sizes in (PUBLISHED, QWEN))
    return {
        f"Logprob and entropy, both passes, {published}": partial(forward_and_backward, PUBLISHED, entropy=True),
        f"Logprob and entropy, forward, {published}": partial(forward_alone, PUBLISHED),
        f"Logprob, both passes, {qwen}": partial(forward_and_backward, QWEN, entropy=False),
        f"Logprob under top_k={KEPT}, both passes, {qwen}": top_k,
        f"KL over the whole vocabulary, both passes, {qwen}": full_kl,
        f"Logprob from given logits, both passes, {scaled(4096)} x {QWEN[2]}": given_logits,
    }
