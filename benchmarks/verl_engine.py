"""Forward and backward in verl's Megatron engine: its own method, and the plug-in, on one model and one budget."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import rlcore

from .measure import Contender, Row, compare, device
from .step import MAX_TOKENS, OWN, PROMPT, SAMPLES, dtype
from .truncation import MODEL
from .verl_setup import models_from_rlcore, policy_loss, rollout_batch, training_worker, verls_own

VOCAB = 49152
ROUNDS = 3


class Rollouts:
    def __init__(self, prompts: Sequence[Tensor], responses: Sequence[Tensor], advantages: Tensor) -> None:
        self.prompts, self.responses, self.advantages = prompts, responses, advantages
        self.longest = max(len(prompt) + len(response) for prompt, response in zip(prompts, responses))

    def for_verl(self, budget: int) -> Any:
        ones = [torch.ones(len(response)) for response in self.responses]
        fields = {
            "responses": self.responses,
            "response_mask": [row.long() for row in ones],
            "advantages": [row * advantage for row, advantage in zip(ones, self.advantages)],
        }
        return rollout_batch(self.prompts, fields, use_dynamic_bsz=True, max_token_len_per_gpu=budget)


def samples(groups: int, count: int, prompt: int, own: int, *, without_advantage: int = 0) -> Rollouts:
    prompts = torch.randint(VOCAB, (groups, prompt)).repeat_interleave(count, 0)
    advantages = torch.randn(groups * count)
    advantages[: without_advantage * count] = 0
    return Rollouts(list(prompts), list(torch.randint(VOCAB, (groups * count, own))), advantages)


def turns() -> Rollouts:
    episodes = samples(1, 8, 512, 4 * 64)
    rows = [(prompt, own, 64 * turn) for prompt, own in zip(episodes.prompts, episodes.responses) for turn in range(4)]
    prompts = [torch.cat([prompt, own[:start]]) for prompt, own, start in rows]
    return Rollouts(prompts, [own[start : start + 64] for _, own, start in rows], torch.randn(len(rows)))


class Passes:
    """Contenders on one batch. The old logprobs are the model's own, so that no token is clipped and skipped."""

    def __init__(self, engine: Any, rollouts: Rollouts) -> None:
        from verl.workers.utils.padding import response_from_nested

        self._engine, self._rollouts = engine, rollouts
        data = rollouts.for_verl(MAX_TOKENS)
        logprobs = engine.infer_batch(data)["model_output"]["log_probs"].cpu()
        self._old_logprobs = response_from_nested(logprobs, data["response_mask"])

    def plug_in(self, budget: int, engine: Any = None, context: Any = contextlib.nullcontext) -> Contender:
        engine, data, loss = engine or self._engine, self._rollouts.for_verl(budget), policy_loss()
        data["old_log_probs"] = self._old_logprobs

        def run() -> object:
            with context(engine):
                return engine.forward_backward_batch(data, loss)

        return Contender(run, reset=engine.optimizer_zero_grad)

    def verl(self, budget: int) -> dict[str, Contender]:
        """A smaller microbatch also keeps the budget, and may be faster."""
        sizes = {budget, min(budget, 4 * self._rollouts.longest), self._rollouts.longest}
        return {f"verl, {size:,} tokens": self.plug_in(size, context=verls_own) for size in sorted(sizes)}

    def direct(self, budget: int) -> Contender:
        """For rows of one length."""
        rollouts, model = self._rollouts, self._engine.module
        prompts, responses = torch.stack(rollouts.prompts), torch.stack(rollouts.responses)
        before = (prompts.shape[1], 0)
        batch = {
            "input_ids": torch.cat([prompts, responses], 1),
            "token_mask": torch.nn.functional.pad(torch.ones_like(responses), before),
            "old_logprobs": torch.nn.functional.pad(torch.stack(self._old_logprobs.unbind()), before),
            "advantages": rollouts.advantages,
        }
        batch = {name: value.to(device()) for name, value in batch.items()}
        loss = rlcore.LossPostProcessor(rlcore.ClippedPolicyLoss())
        return Contender(
            lambda: rlcore.megatron_forward_backward(model, batch, loss, max_tokens=budget),
            reset=self._engine.optimizer_zero_grad,
        )


def make_engine(**switches: str) -> Any:
    from huggingface_hub import snapshot_download

    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    with mock.patch.dict(os.environ, switches):
        worker = training_worker(folder, dtype=str(dtype()).removeprefix("torch."))
    with models_from_rlcore():
        worker.reset()
    return worker.engine


def samples_of_a_prompt() -> list[Row]:
    torch.manual_seed(0)
    case, passes = f"{SAMPLES} x ({PROMPT} + {OWN})", Passes(make_engine(), samples(1, SAMPLES, PROMPT, OWN))
    rows = []
    for name, budget in (("a budget of one row", PROMPT + OWN), ("a roomy budget", MAX_TOKENS)):
        rows += compare(f"{case}, {name}", {"the plug-in": passes.plug_in(budget), **passes.verl(budget)}, ROUNDS)
    contenders = {"rlcore directly": passes.direct(MAX_TOKENS), "the plug-in": passes.plug_in(MAX_TOKENS)}
    return rows + compare(f"{case}, the plug-in's own cost", contenders, 15)


def turns_of_episodes() -> list[Row]:
    torch.manual_seed(0)
    passes = Passes(make_engine(), turns())
    contenders = {"the plug-in": passes.plug_in(MAX_TOKENS), **passes.verl(MAX_TOKENS)}
    return compare("8 episodes on a 512-token prompt, a row for each of 4 turns of 64", contenders, 1, warm=False)


def long_answers() -> list[Row]:
    torch.manual_seed(0)
    passes = Passes(make_engine(), samples(4, 4, 32, 272, without_advantage=2))
    contenders = {
        "the plug-in": passes.plug_in(MAX_TOKENS),
        "with the second switch": passes.plug_in(MAX_TOKENS, make_engine(RLCORE_SKIP_ZERO_ADVANTAGES="1")),
        **passes.verl(MAX_TOKENS),
    }
    return compare("4 prompts x 4 samples of (32 + 272), two without an advantage", contenders, ROUNDS)
