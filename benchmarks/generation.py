"""Decoding speed on SmolLM2, and what running ahead of training saves."""

import random
import tempfile

import torch
from examples.collector import Collector

import rlcore
from examples.common import make_trainable, to_batch, train_step

from .measure import Contender, Row, compare, device
from .truncation import MODEL

NEW_TOKENS = 16
STEPS = 6


def against_transformers() -> list[Row]:
    from transformers import AutoModelForCausalLM

    dtype = torch.bfloat16 if device().type == "cuda" else torch.float32
    model = rlcore.load_pretrained(MODEL, dtype=dtype)
    theirs = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(device())

    def case(title: str, lengths: list[int], n: int) -> list[Row]:
        words = range(100, 40000)
        prompts = [random.Random(index).choices(words, k=length) for index, length in enumerate(lengths)]
        left_padded = [[0] * (max(lengths) - len(prompt)) + prompt for prompt in prompts]
        ids = torch.tensor(left_padded, device=device())
        options = {"do_sample": True, "top_k": 0, "num_return_sequences": n} if n > 1 else {"do_sample": False}
        options |= {"max_new_tokens": NEW_TOKENS, "eos_token_id": None, "pad_token_id": 0}
        engine = rlcore.MegatronGeneration(model, max_new_tokens=NEW_TOKENS, greedy=n == 1)
        contenders = {
            "rlcore": Contender(lambda: engine.generate(prompts, n)),
            "transformers": Contender(lambda: theirs.generate(ids, attention_mask=ids > 0, **options)),
        }
        rows = compare(title, contenders, 3, warm=len(lengths) == 1)
        return [row | {"tokens_per_s": 1e3 * len(prompts) * n * NEW_TOKENS / row["ms"]} for row in rows]

    return [
        *case("one prompt of 16, greedy", [16], 1),
        *case("8 prompts of 4 to 32, greedy", list(range(4, 36, 4)), 1),
        *case("2 prompts of 32, 8 samples each", [32, 32], 8),
    ]


def sync_against_async() -> list[Row]:
    """A random model stops after a geometric number of tokens: 16 on average, with a long tail."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 6, "num_attention_heads": 4}
        LlamaForCausalLM(LlamaConfig(vocab_size=1024, **sizes)).save_pretrained(folder)
        model, optimizer = make_trainable(rlcore.load_pretrained(folder), lr=1e-6)
    loss = rlcore.LossPostProcessor(rlcore.ClippedPolicyLoss(on_policy=True, importance_cap=2.0))

    def loop(max_age: int, kv_cache: str) -> tuple[Contender, dict[str, int]]:
        engine = rlcore.MegatronGeneration(model, max_new_tokens=256, stop_token_ids=range(64), kv_cache=kv_cache)
        collector = Collector(engine, lambda count: [64 + count % 900] * 4, groups=4, samples=4, max_age=max_age)
        counts = {"tokens": 0}

        def run() -> None:
            for _ in range(STEPS):
                rollouts = collector.take(engine.version)
                collector.pause(in_flight=True)
                rlcore.prepare_for_training(model, optimizer)
                batch = to_batch(rollouts) | {"advantages": torch.randn(len(rollouts))}
                train_step(model, optimizer, batch, loss, max_tokens=2048)
                rlcore.offload_before_refit(model, optimizer, grads="discard")
                engine.wake(engine.version + 1)
                counts["tokens"] += sum(len(rollout.token_ids) for rollout in rollouts)
                counts["evicted"] = collector.buffer.evicted

        return Contender(run), counts

    loops = {
        "sync": loop(0, "recompute"),
        "async, max_age=2": loop(2, "recompute"),
        "async, max_age=2, cache kept": loop(2, "keep"),
    }
    contenders = {name: contender for name, (contender, _) in loops.items()}
    rows = compare(f"{STEPS} steps of 4 groups of 4", contenders, 3, warm=False)
    return [row | counts for row, (_, counts) in zip(rows, loops.values())]
