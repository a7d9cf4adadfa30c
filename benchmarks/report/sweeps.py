"""The sizes that rlcore's kernels are launched with. Every setting has to give the default's result."""

import itertools
from types import ModuleType
from typing import Any
from unittest import mock

import torch

import rlcore
from rlcore._attention import PAGE, _decode_kernel
from rlcore.ops._kernels._triton import _tiles

from .. import scorers
from ..measure import Contender, Row, device
from ..step import dtype
from .heads import PUBLISHED, QWEN, on_logits
from .timing import ON_GPU, Items, model_config, race, scaled, tolerance

ROUNDS = 11


def _sweep(module: ModuleType, choices: dict[str, list[int]], contender: Contender) -> list[Row]:
    """Over all combinations of these constants of the module. The rehearsal takes one besides the default."""
    default = {name: getattr(module, name) for name in choices}
    settings = [default, *(dict(zip(choices, values)) for values in itertools.product(*choices.values()))]

    def label(setting: dict[str, Any]) -> str:
        return ", ".join(f"{name}={value}" for name, value in setting.items())

    contenders = {
        label(setting): Contender(mock.patch.multiple(module, **setting)(contender.run), contender.outputs)
        for setting in (settings if ON_GPU else settings[:2])
    }
    return race(contenders, ROUNDS, tolerance(0.02))


def head_tiles(sizes: tuple[int, int, int]) -> list[Row]:
    contender = scorers.both_passes(scorers.ours(), scorers.make_problem(*sizes))
    tiles = itertools.product([2048, 8192], [4096, 8192, 16384, 32768, 65536])
    tiles = [scorers.default_tile(), *((scaled(rows), scaled(columns, by=16)) for rows, columns in tiles)]
    contenders = {f"{tile[0]} x {tile[1]}": scorers.with_tile(tile, contender) for tile in tiles}
    return race(contenders, ROUNDS, tolerance(0.02))


def row_kernels() -> list[Row]:
    def score(*inputs: torch.Tensor) -> torch.Tensor:
        return rlcore.token_logprobs(*inputs, backend="triton").logprobs

    choices = {"_BLOCK": [1024, 2048, 4096, 8192, 16384], "_WARPS": [4, 8, 16]}
    return _sweep(_tiles, choices, on_logits(score, scaled(4096, by=1024), QWEN[2]))


def decoding_kernel(sequences: int, length: int) -> list[Row]:
    """As many calls as the model has layers, so that a round is long enough to time."""
    config, pages = model_config(), sequences * length // PAGE
    torch.manual_seed(0)
    with device():
        page_table, lengths = torch.randperm(pages).view(sequences, -1), torch.full((sequences,), length)
        query = torch.randn(sequences, config.num_attention_heads, config.head_dim, dtype=dtype())
        cache = torch.randn(pages * PAGE, config.num_key_value_heads, 2 * config.head_dim, dtype=dtype())

    def run() -> list[torch.Tensor]:
        arguments = page_table, lengths, None, query, cache, config.head_dim**-0.5, None
        return [_decode_kernel.decode_pages(*arguments) for _ in range(config.num_hidden_layers)][-1:]

    choices = {"_BLOCK_BYTES": [8 << 10, 16 << 10, 32 << 10], "_LONGEST_BLOCK": [128], "_WARPS": [2, 4, 8]}
    rows = _sweep(_decode_kernel, choices, Contender(run))
    read = config.num_hidden_layers * cache.nbytes
    return [row if "error" in row else row | {"gb_per_s": read / row["ms"] / 1e6} for row in rows]


def items() -> Items:
    def tiles(sizes: tuple[int, int, int]) -> Items:
        return {f"The fused head's rows and columns, {' x '.join(map(str, sizes))}": lambda: head_tiles(sizes)}

    def decoding(sequences: int, length: int) -> Items:
        name = f"The decoding kernel, {sequences} x {length} tokens"
        return {name: lambda: decoding_kernel(sequences, length)}

    return {
        **tiles(PUBLISHED),
        **tiles(QWEN),
        "The kernels over a row of logits": row_kernels,
        **decoding(scaled(128), scaled(2048)),
        **decoding(1, scaled(8192)),
    }
