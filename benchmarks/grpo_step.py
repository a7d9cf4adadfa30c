"""A whole GRPO step on SmolLM2 (generate, train, update), beside TRL's `GRPOTrainer`.

Both sample at temperature 1 with no early stop, take one on-policy step on the mean over tokens with no KL, clip the
gradient to norm 1, and update with Adam.
"""

import random
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import rlcore

from .measure import Row, device
from .step import LOSS, MAX_TOKENS, OWN, PROMPT, SAMPLES, dtype
from .training import LEARNING_RATE, make_trainable, train_step
from .truncation import MODEL

ROUNDS = 3
WARM_UP = 1
WORDS = (" the", " of", " and", " cat", " river", " green", " runs", " under", " seven", " house")  # a token each
# No reward equals the mean, so every sample has a gradient.
REWARDS = [float(sample) for sample in range(SAMPLES)]


class Step(NamedTuple):
    """The clock's readings."""

    began: float
    generated: float
    ended: float


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def rlcore_steps(prompts: list[list[int]]) -> Callable[[], Step]:
    """Each call takes a step on the next prompt."""
    model, optimizer = make_trainable(rlcore.load_pretrained(MODEL, dtype=dtype()))
    engine = rlcore.MegatronGeneration(model, max_new_tokens=OWN)

    def step() -> Step:
        began = clock()
        rollouts = engine.generate([prompts[engine.version]], SAMPLES)
        generated = clock()
        assert all(len(rollout.prompt_ids) == PROMPT and len(rollout.token_ids) == OWN for rollout in rollouts)
        engine.sleep()
        batch = rlcore.rollouts_to_batch(rollouts)
        batch["advantages"] = rlcore.group_advantages(torch.tensor(REWARDS))
        train_step(model, optimizer, batch, LOSS, max_tokens=MAX_TOKENS, share_prefixes=True)
        engine.wake(engine.version + 1)
        return Step(began, generated, clock())

    return step


def trl_settings() -> dict[str, Any]:
    """The fastest that we found, on a CPU and with a few layers. Those for CUDA have not run.

    TRL's defaults recompute activations, pad the 48 tokens to 128, and emulate bf16 on a CPU: all three are off.
    Smaller microbatches, the static cache and continuous batching were no faster. vLLM is left out, as a second engine
    with its own copy of the weights. No setting stops TRL's head from scoring the prompts too, which it does on a CPU.
    """
    on_cuda = device().type == "cuda"
    return {
        "per_device_train_batch_size": SAMPLES,
        "activation_checkpointing": False,
        "pad_to_multiple_of": None,
        "use_cpu": not on_cuda,
        "bf16": on_cuda,
        "use_liger_kernel": on_cuda,
        "optim": "adamw_torch_fused",
    }


def trl_steps(prompts: list[str], tokenizer: Any, after_each: Callable[[], object]) -> list[Step]:
    """The trainer owns its loop, so the other contender takes its turn in a callback, off this clock."""
    import pyarrow
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, TrainerCallback
    from transformers.trainer_callback import PrinterCallback
    from trl import GRPOConfig, GRPOTrainer

    # Named, since computing a fingerprint fails here: dill cannot pickle pyarrow's types.
    dataset = Dataset(pyarrow.table({"prompt": prompts}), fingerprint="prompts")
    steps: list[Step] = []
    began = generated = clock()

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        nonlocal generated
        generated = clock()
        assert list(map(len, completion_ids)) == [OWN] * SAMPLES
        return REWARDS

    class TakeTurns(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            nonlocal began
            steps.append(Step(began, generated, clock()))
            after_each()
            began = clock()

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            max_steps=len(prompts),
            shuffle_dataset=False,
            num_generations=SAMPLES,
            max_completion_length=OWN,
            generation_kwargs={"min_new_tokens": OWN},
            temperature=1.0,
            loss_type="dapo",
            beta=0.0,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            weight_decay=0.0,
            max_grad_norm=1.0,
            report_to="none",
            logging_strategy="no",
            save_strategy="no",
            disable_tqdm=True,
            **trl_settings(),
        )
        trainer = GRPOTrainer(
            model=AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype()),
            reward_funcs=reward,
            args=config,
            train_dataset=dataset,
            processing_class=tokenizer,
            callbacks=[TakeTurns()],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return steps


def summarize(name: str, steps: list[Step], baseline: list[Step]) -> Row:
    """As `compare` does, and with the two phases."""
    times = [1e3 * (step.ended - step.began) for step in steps]
    baseline_times = [1e3 * (step.ended - step.began) for step in baseline]
    return {
        "case": f"{SAMPLES} samples of a {PROMPT}-token prompt, {OWN} new tokens each",
        "contender": name,
        "ms": statistics.median(times),
        "min_ms": min(times),
        "max_ms": max(times),
        "ratio": statistics.median(own / first for own, first in zip(times, baseline_times)),
        "generation_ms": statistics.median(1e3 * (step.generated - step.began) for step in steps),
        "training_ms": statistics.median(1e3 * (step.ended - step.generated) for step in steps),
        "rounds": len(steps),
    }


def against_trl() -> list[Row]:
    import trl
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompts = ["".join(random.Random(step).choices(WORDS, k=PROMPT)) for step in range(WARM_UP + ROUNDS)]
    rlcore_step = rlcore_steps(tokenizer(prompts).input_ids)
    ours: list[Step] = []
    theirs = trl_steps(prompts, tokenizer, after_each=lambda: ours.append(rlcore_step()))
    contenders = {"rlcore": ours[WARM_UP:], f"TRL {trl.__version__}": theirs[WARM_UP:]}
    return [summarize(name, steps, contenders["rlcore"]) for name, steps in contenders.items()]
