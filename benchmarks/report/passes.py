"""Whole training passes of the random model, all within one budget of tokens for a microbatch."""

import contextlib
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import rlcore

from .. import scorers
from ..measure import Contender, Row
from ..scorers import Scorer
from ..step import LOSS, Batch, make_batch
from .timing import (
    HAS_LIGER,
    Items,
    compiled,
    max_tokens,
    our_model,
    race,
    random_tokens,
    scaled,
    their_model,
    tolerance,
)

ROUNDS = 5


def ours(batch: Batch | list[Batch], **options: Any) -> Contender:
    """Its run returns the gradient of the tied embedding, which both ends of the model reach."""
    model = our_model(training=True)

    def run() -> list[Tensor]:
        rlcore.megatron_forward_backward(model, batch, LOSS, **options)
        return [next(model[0].parameters()).main_grad]

    return Contender(run, reset=model[0].zero_grad_buffer)


def transformers(batch: Batch, own: int, budget: int, head: Scorer, *, compiling: bool = False) -> Contender:
    """The rows have one length, and the head scores only their last `own` tokens."""
    model = their_model().train()
    ids, advantages = batch["input_ids"], batch["advantages"]
    rows = max(1, budget // (ids.shape[1] - 1))
    # Layer by layer, as trainers do: all layers then share one compiled graph.
    forwards = {layer: compiled(layer.forward) for layer in model.model.layers} if compiling else {}

    def run() -> list[Tensor]:
        with contextlib.ExitStack() as stack:
            for layer, forward in forwards.items():
                stack.enter_context(mock.patch.object(layer, "forward", forward))
            for part, weights in zip(ids.split(rows), advantages.split(rows)):
                hidden = model.model(part[:, :-1], use_cache=False).last_hidden_state[:, -own:]
                logprobs = head(hidden.flatten(0, 1), model.lm_head.weight, part[:, -own:].flatten()).view(-1, own)
                (-(logprobs * weights[:, None]).sum() / (len(ids) * own)).backward()
        return [model.lm_head.weight.grad]

    return Contender(run, reset=model.zero_grad)


def samples_of_a_prompt(samples: int, prompt: int, own: int, budget: int, compiling: bool = False) -> list[Row]:
    torch.manual_seed(0)
    shared = random_tokens(prompt)
    batch = make_batch([torch.cat([shared, random_tokens(own)]) for _ in range(samples)], own)
    contenders = {
        "rlcore": ours(batch, max_tokens=budget),
        "rlcore, share_prefixes=False": ours(batch, max_tokens=budget, share_prefixes=False),
        "transformers": transformers(batch, own, budget, scorers.plain),
    }
    if HAS_LIGER:
        contenders["transformers, Liger-Kernel's head"] = transformers(batch, own, budget, scorers.liger())
    if compiling:
        head = compiled(scorers.plain)
        contenders["transformers, torch.compile"] = transformers(batch, own, budget, head, compiling=True)
    rows = race(contenders, ROUNDS, tolerance(0.1))
    model = our_model(training=True)
    model[0].zero_grad_buffer()
    report = rlcore.megatron_forward_backward(model, batch, LOSS, max_tokens=budget, report=True)["report"]
    work = {"tokens": report.tokens, "computed_tokens": report.computed_tokens, "microbatches": report.microbatches}
    return [row | work if row["contender"] == "rlcore" else row for row in rows]


def items() -> Items:
    def case(samples: int, prompt: int, own: int, *, one_row: bool = False, compiling: bool = False) -> Items:
        prompt, own = scaled(prompt), scaled(own)
        budget = prompt + own if one_row else max_tokens()
        name = f"{samples} samples of a prompt of {prompt}, with {own} tokens each, max_tokens={budget}"
        name += ", compiled too" * compiling
        return {name: partial(samples_of_a_prompt, samples, prompt, own, budget, compiling)}

    return {
        **case(16, 1792, 256),
        **case(16, 3584, 512, one_row=True),
        **case(8, 256, 3840),
        **case(16, 1, 2047),  # next to nothing is shared
        **case(16, 1792, 256, compiling=True),  # last, since compiling takes long
    }
