"""Measures the constants that the plan weighs its choices with. docs/reference/packing.md explains them."""

import contextlib
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rlcore._attention import attend
from rlcore._attention._runs import Run, RunList
from rlcore._megatron import ModelView
from rlcore.batching import _costs as plan_costs
from rlcore.train import _costs as model_costs
from rlcore.train._traits import read_processor

from ..measure import Contender, Row, device
from ..step import LOSS, dtype, make_batch
from .passes import ours
from .timing import ON_GPU, Items, max_tokens, model_config, our_model, race, random_tokens, scaled

ROUNDS = 7
SHORT = scaled(32, by=8)  # positions of a row whose attention costs next to nothing
FEW = 8


def _constant(name: str, measured: float, assumed: float) -> Row:
    return {"contender": f"**{name}**", "measured": measured, "assumed": assumed}


def of_a_pass() -> list[Row]:
    """Each constant is a difference between two passes, over what a token costs in a full microbatch."""
    budget = max_tokens()

    def passing(count: int, length: int, microbatches: int = 1) -> Contender:
        """Ready-cut microbatches, each of `count` rows."""
        cut = [make_batch([random_tokens(length + 1) for _ in range(count)], 1) for _ in range(microbatches)]
        return ours(cut, max_tokens=2 * budget, share_prefixes=False)

    torch.manual_seed(0)
    contenders = {
        f"{budget // SHORT} rows of {SHORT}": passing(budget // SHORT, SHORT),
        f"{budget // SHORT // 2} rows of {SHORT}": passing(budget // SHORT // 2, SHORT),
        f"one row of {budget}": passing(1, budget),
        f"{FEW} rows of {SHORT} in one microbatch": passing(FEW, SHORT),
        f"{FEW} rows of {SHORT}, each in its own": passing(1, SHORT, microbatches=FEW),
    }
    rows = race(contenders, ROUNDS)
    if any("error" in row for row in rows):
        return rows
    full, half, long, together, apart = (row["ms"] for row in rows)
    token = (full - half) / (budget / 2)
    microbatch = (apart - together) / (FEW - 1) / token
    pair = (long - full) / (budget * (budget - SHORT) / 2) / token
    view = ModelView(our_model(training=True))
    assumed = model_costs.estimate_costs(view, read_processor(LOSS), budget, training=True)
    inefficiency = model_costs._ATTENTION_INEFFICIENCY
    return [
        *rows,
        _constant("a microbatch, in tokens", microbatch, assumed.microbatch),
        _constant("attention's inefficiency", inefficiency * pair / assumed.pair, inefficiency),
    ]


def of_attention() -> list[Row]:
    """Transformer Engine's attention is cuDNN's on an H100. torch reaches the same kernel, without that package."""
    config, length = model_config(), scaled(8192)
    torch.manual_seed(0)
    heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
    inputs = [torch.randn(length, 1, count, config.head_dim, device=device(), dtype=dtype()) for count in heads]
    upstream = torch.randn_like(inputs[0])
    runs = RunList([Run(length, np.arange(length))], length, device())

    def cudnn(*tensors: Tensor) -> Tensor:
        by_head = (tensor.permute(1, 2, 0, 3) for tensor in tensors)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if ON_GPU else contextlib.nullcontext():
            output = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
        return output.permute(2, 0, 1, 3)

    def both_passes(attention: Callable[..., Tensor]) -> Contender:
        def run() -> list[Tensor]:
            leaves = [tensor.detach().requires_grad_() for tensor in inputs]
            output = attention(*leaves)
            return [output.detach(), *torch.autograd.grad(output, leaves, upstream)]

        return Contender(run)

    contenders = {
        "cuDNN" if ON_GPU else "SDPA": both_passes(cudnn),
        "rlcore": both_passes(lambda *tensors: attend(*tensors, runs)),
    }
    rows = race(contenders, 3 * ROUNDS, 0.02)
    if any("error" in row for row in rows):
        return rows
    return [*rows, _constant("rlcore's attention's slowdown", rows[1]["ratio"], plan_costs._ATTENTION_SLOWDOWN)]


def items() -> Items:
    return {"A microbatch and a pair of tokens": of_a_pass, f"Attention over {scaled(8192)} tokens": of_attention}
