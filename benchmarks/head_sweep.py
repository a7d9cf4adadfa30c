"""Finds each contender's fastest tile or chunk, for the `head` suite to use."""

from functools import partial
from typing import Any

import torch

from . import scorers
from .measure import Row, compare, device
from .scorers import bare_gemms, both_passes


def sweep(tokens: int, width: int, vocab: int, tiles: list[tuple[int, int]], rounds: int) -> list[Row]:
    """A case for each contender, and a row for each of its settings."""
    problem = scorers.make_problem(tokens, width, vocab)
    support = torch.randint(vocab, (tokens, scorers.KEPT), device=device())
    columns = [None, *sorted({columns for _, columns in tiles})]
    chunks = [tokens, tokens // 2, tokens // 4]
    sweeps = {
        "one GEMM": (columns, partial(bare_gemms, problem, backward=False)),
        "three GEMMs": (columns, partial(bare_gemms, problem, backward=True)),
        "rlcore": (
            list(dict.fromkeys([scorers.default_tile(), *tiles])),
            partial(scorers.with_tile, contender=both_passes(scorers.ours(), problem)),
        ),
        "verl": (chunks, lambda chunk: both_passes(scorers.verl(chunk), problem)),
        "linear_cross_entropy": (chunks, lambda chunk: both_passes(scorers.linear_cross_entropy(chunk), problem)),
        "gather and bmm": (
            [tokens, tokens // 8, tokens // 32, tokens // 128],
            lambda chunk: both_passes(scorers.gather_and_bmm(chunk, support), problem),
        ),
    }
    rows = []
    for name, (settings, make) in sweeps.items():
        contenders = {str(setting or "whole"): make(setting) for setting in settings}
        # On a CPU, the median leaves a cold first round out.
        timed = compare(f"{tokens} x {width} x {vocab}, {name}", contenders, rounds, warm=device().type == "cuda")
        rows += [row | {"setting": setting} for row, setting in zip(timed, settings)]
    return rows


def fastest(rows: list[Row]) -> dict[str, Any]:
    """Each contender's best setting. rlcore gets its default, since that is what users get."""
    slowest_first = sorted(rows, key=lambda row: -row["ratio"])
    return {row["case"].split(", ")[-1]: row["setting"] for row in slowest_first} | {"rlcore": scorers.default_tile()}


def run() -> list[Row]:
    if device().type == "cuda":
        tiles = [(2048, 8192), (4096, 4096), (4096, 8192), (4096, 16384), (4096, 32768)]
        return sweep(4096, 4096, 131072, tiles, 11)
    # Less of the vocabulary changes the number of tiles, not their size. Many short rounds cancel more noise.
    tiles = [(512, 2048), (1024, 512), (1024, 1024), (1024, 2048), (1024, 4096), (1024, 8192)]
    return sweep(1024, 896, 151936 // 16, tiles, 13)
