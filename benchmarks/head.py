"""Logprobs from hidden states, forward and backward, against bare GEMMs and peers.

All contenders get the same inputs. rlcore has its default tile, and the others the setting that `head-sweep` found
fastest for them.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import rlcore

from . import scorers
from .head_sweep import fastest
from .measure import Contender, Row, compare, device
from .scorers import KEPT, Problem, Scorer, bare_gemms, both_passes, compiled, make_problem, ours


def assert_agree(contenders: dict[str, Contender], tolerance: float = 1e-4) -> None:
    """Compares scores and both gradients with the first contender's. This also compiles and warms up."""
    (first, reference), *others = contenders.items()
    expected = reference.run()
    if expected[1].dtype == torch.bfloat16:
        tolerance = 0.05
    for name, contender in others:
        for what, got, wanted in zip(("scores", "hidden gradient", "weight gradient"), contender.run(), expected):
            error = float((got - wanted).norm(dtype=torch.float32) / wanted.norm(dtype=torch.float32))
            assert error < tolerance, f"{name} differs from {first} by {error:.1e} of the {what}"


class Cases:
    """The comparisons at one size. A floor comes first, so that `ratio` is a multiple of it."""

    def __init__(self, tokens: int, width: int, vocab: int, settings: dict[str, Any], rounds: int) -> None:
        self.sizes = (tokens, width, vocab)
        self.problem = make_problem(*self.sizes)
        self.settings, self.rounds = settings, rounds
        self.on_cuda = device().type == "cuda"

    def _contenders(self, problem: Problem, named: dict[str, Scorer]) -> dict[str, Contender]:
        return {name: both_passes(score, problem) for name, score in named.items()}

    def _floor(self, name: str) -> dict[str, Contender]:
        return {f"floor: {name}": bare_gemms(self.problem, self.settings[name], backward=name == "three GEMMs")}

    def _compare(self, title: str, contenders: dict[str, Contender]) -> list[Row]:
        size = " x ".join(map(str, self.sizes))
        dtype = str(self.problem.hidden.dtype).removeprefix("torch.")
        rows = compare(f"{size}, {dtype}, {title}", contenders, self.rounds, warm=self.on_cuda)
        for row in rows:
            for name, setting in self.settings.items():
                if name in row["contender"]:
                    row["setting"] = setting
        return rows

    def kept_sets(self) -> list[Row]:
        hidden, weight, *_ = self.problem
        support = (hidden @ weight.T).topk(KEPT).indices
        # From the upper half of the set, so that no rounding moves a target out of it.
        places = torch.randint(KEPT // 2, (len(hidden), 1), device=device())
        problem = self.problem._replace(targets=support.gather(1, places)[:, 0])
        dropped = hidden.new_ones(len(hidden), len(weight), dtype=torch.bool).scatter_(1, support, False)
        chunk = self.settings["gather and bmm"]
        cases = {
            f"support of {KEPT} ids": {
                "rlcore": ours(support=support),
                "gather and bmm": scorers.gather_and_bmm(chunk, support),
                "torch.compile, dense mask": partial(compiled(scorers.dense_mask), dropped=dropped),
            },
            f"top_k={KEPT}": {
                "rlcore": ours(sampling=rlcore.Sampling(top_k=KEPT)),
                "topk, then gather and bmm": scorers.gather_and_bmm(chunk),
                "torch.compile, topk": compiled(scorers.plain_top_k),
            },
        }
        rows = []
        # Under top-k, rounding may swap a row's last kept id for the next.
        for (title, named), tolerance in zip(cases.items(), (1e-4, 5e-3)):
            contenders = self._contenders(problem, named)
            assert_agree(contenders, tolerance)
            rows += self._compare(title, self._floor("one GEMM") | contenders)
        return rows

    def all_rows_live(self) -> list[Row]:
        leaders = {"rlcore": ours(), "torch.compile": compiled(scorers.plain)}
        others = {
            "rlcore, cache_bytes=0": ours(cache_bytes=0),
            "eager": scorers.plain,
            "linear_cross_entropy": scorers.linear_cross_entropy(self.settings["linear_cross_entropy"]),
            "verl": scorers.verl(self.settings["verl"]),
        }
        if self.on_cuda:
            others["Liger-Kernel"] = scorers.liger()
        assert_agree(self._contenders(self.problem, leaders))
        # The others have nothing to compile, so a part of the vocabulary checks them sooner.
        tokens, width, vocab = self.sizes
        assert_agree(self._contenders(make_problem(tokens, width, vocab // 16), {"rlcore": ours()} | others))
        contenders = self._contenders(self.problem, leaders | others)
        return self._compare("all rows live", self._floor("three GEMMs") | contenders)

    def half_masked(self) -> list[Row]:
        """A peer that is given all rows takes as long as when they are live, so none is timed again."""
        index = torch.arange(self.sizes[0], device=device())
        mask, scored = index % 2 == 0, index[::2]
        problem = self.problem._replace(upstream=self.problem.upstream * (index % 3 != 0))
        plain = compiled(scorers.plain)

        def by_hand(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
            logprobs = plain(hidden[scored], weight, targets[scored])
            return logprobs.new_zeros(len(hidden)).index_copy(0, scored, logprobs)

        named = {"torch.compile, rows gathered by hand": by_hand, "rlcore": ours(mask=mask)}
        contenders = self._contenders(problem, named)
        assert_agree(contenders)
        return self._compare("half masked and a third of the rest with zero gradient", contenders)

    def with_entropy(self) -> list[Row]:
        named = {
            "rlcore": ours(entropy=True),
            "Liger-Kernel": scorers.liger(entropy=True),
            "torch.compile": compiled(scorers.plain_with_entropy),
            "verl": scorers.verl(self.settings["verl"], entropy=True),
        }
        problem = self.problem._replace(upstream=torch.randn(2, self.sizes[0], device=device()))
        contenders = self._contenders(problem, named)
        assert_agree(contenders)
        return self._compare("logprob and entropy", self._floor("three GEMMs") | contenders)


def run(sweep: list[Row]) -> list[Row]:
    on_cuda = device().type == "cuda"
    settings, rounds = fastest(sweep), 11 if on_cuda else 7
    cases = Cases(1024, 896, 151936, settings, rounds)
    rows = cases.kept_sets() + cases.all_rows_live() + cases.half_masked()
    if on_cuda:
        cases = Cases(4096, 4096, 131072, settings, rounds)
        rows += cases.kept_sets() + cases.all_rows_live() + cases.half_masked() + cases.with_entropy()
    return rows


def in_bf16() -> list[Row]:
    """A shared CPU's bf16 units vary much more than the rest of it, so this takes many rounds."""
    if not scorers.cpu_multiplies_bf16():
        return []
    problem = make_problem(1024, 896, 151936, torch.bfloat16)
    named = {"rlcore": ours(), "torch.compile": compiled(scorers.plain)}
    contenders = {name: both_passes(score, problem) for name, score in named.items()}
    assert_agree(contenders)
    floors = {
        f"floor: three GEMMs, {columns or 'all'} columns": bare_gemms(problem, columns, backward=True)
        for columns in (None, 8192)
    }
    return compare("1024 x 896 x 151936, bfloat16, all rows live", floors | contenders, 31)


def ten_times_the_tokens() -> list[Row]:
    def frugal(*sizes: int) -> Contender:
        return both_passes(ours(cache_bytes=0), make_problem(*sizes, torch.bfloat16))

    vocab = 151936 if device().type == "cuda" else 151936 // 8  # sets the number of tiles, not their size
    frugal(1024, 896, 2048).run()  # BLAS sets up its buffers once per process
    contenders = {f"rlcore, {tokens} tokens": frugal(tokens, 896, vocab) for tokens in (1024, 10240)}
    return compare(f"cache_bytes=0, 896 x {vocab}, bfloat16", contenders, 1, warm=False)
