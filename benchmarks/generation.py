"""Decoding on SmolLM2: its speed, the tokens that it computes and the cache that it takes; and running ahead."""

import random
import tempfile
from typing import Any

import torch

import rlcore

from .measure import MIB, Contender, Row, compare, device
from .step import dtype
from .training import make_trainable, train_step
from .truncation import MODEL

ROUNDS = 5
NEW_TOKENS = 16
COUNTED_LAYERS = 2  # for the cases that count, whose ratios do not depend on the depth
PAGE = 16  # tokens
ASYNC_STEPS = 6


def random_tokens(count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(100, 40000), k=count)


def run() -> list[Row]:
    from transformers import AutoModelForCausalLM

    model = rlcore.load_pretrained(MODEL, dtype=dtype())
    theirs = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype()).to(device())
    shallow = first_layers()
    return [
        *against_transformers("one prompt of 16, greedy", model, theirs, [16], 1),
        *against_transformers("8 prompts of 4 to 32, greedy", model, theirs, list(range(4, 36, 4)), 1),
        *against_transformers("2 prompts of 32, 8 samples each", model, theirs, [32, 32], 8),
        *after_a_long_prompt(model),
        *tokens_over_turns(shallow),
        *cache_for_unequal_prompts(shallow),
    ]


def first_layers() -> list[Any]:
    from transformers import AutoConfig, AutoModelForCausalLM

    whole = AutoModelForCausalLM.from_pretrained(MODEL)
    cut = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL, num_hidden_layers=COUNTED_LAYERS))
    cut.load_state_dict(whole.state_dict(), strict=False)
    with tempfile.TemporaryDirectory() as folder:
        cut.save_pretrained(folder)
        return rlcore.load_pretrained(folder, dtype=dtype())


def read_weights(model: list[Any]) -> Contender:
    """Once per token, as one sum over a flat copy."""
    weights = [weight.detach() for weight in model[0].parameters() if weight.ndim == 2]
    flat = torch.cat([weight.flatten() for weight in weights])

    def run() -> None:
        for _ in range(NEW_TOKENS):
            flat.sum()

    return Contender(run)


def against_transformers(title: str, model: list[Any], theirs: Any, lengths: list[int], n: int) -> list[Row]:
    """Prefill included. One sample of each prompt is greedy."""
    prompts = [random_tokens(length, seed) for seed, length in enumerate(lengths)]
    left_padded = [[0] * (max(lengths) - len(prompt)) + prompt for prompt in prompts]
    ids = torch.tensor(left_padded, device=device())
    options = {"do_sample": True, "top_k": 0, "num_return_sequences": n} if n > 1 else {"do_sample": False}
    options |= {"max_new_tokens": NEW_TOKENS, "eos_token_id": None, "pad_token_id": 0}
    engine = rlcore.MegatronGeneration(model, max_new_tokens=NEW_TOKENS, greedy=n == 1)
    contenders = {
        "rlcore": Contender(lambda: [rollout.token_ids for rollout in engine.generate(prompts, n)]),
        "transformers": Contender(
            lambda: theirs.generate(ids, attention_mask=ids > 0, **options)[:, max(lengths) :].tolist()
        ),
    }
    own, expected = (contender.run() for contender in contenders.values())  # also the warm-up
    assert all(len(tokens) == NEW_TOKENS for tokens in own + expected)
    if n == 1 and dtype() == torch.float32:  # in bf16, rounding decides between close tokens
        assert list(map(list, own)) == expected, "the greedy tokens differ"
    if len(own) == 1:
        contenders["floor: reading the weights"] = read_weights(model)
    rows = compare(title, contenders, ROUNDS, warm=False)
    return [row | {"tokens_per_s": 1e3 * len(own) * NEW_TOKENS / row["ms"]} for row in rows]


def after_a_long_prompt(model: list[Any]) -> list[Row]:
    samples = 16

    def decoding(length: int) -> Contender:
        # With room for every round, so that each goes on from the last and the prompt is computed once.
        engine = rlcore.MegatronGeneration(model, max_new_tokens=(ROUNDS + 2) * NEW_TOKENS)
        engine.submit([random_tokens(length, 0)], samples)
        while engine.usage.computed_tokens < length + samples:  # until the samples decode
            engine.step()

        def run() -> None:
            before = engine.usage.computed_tokens
            for _ in range(NEW_TOKENS):
                engine.step()
            assert engine.usage.computed_tokens - before == samples * NEW_TOKENS

        return Contender(run)

    contenders = {f"after {length} tokens": decoding(length) for length in (8, 512)}
    rows = compare(f"decoding {samples} samples of a prompt, without its prefill", contenders, ROUNDS, warm=False)
    return [row | {"tokens_per_s": 1e3 * samples * NEW_TOKENS / row["ms"]} for row in rows]


def count_distinct(sequences: list[list[int]]) -> int:
    """The nodes of their prefix tree."""
    nodes: dict[tuple[int, int], int] = {}
    for sequence in sequences:
        node = -1
        for token in sequence:
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


def tokens_over_turns(model: list[Any]) -> list[Row]:
    """Each episode has a question of 24 tokens after the system prompt, and a tool's 20 tokens after each reply."""
    episodes, turns, system_prompt = 8, 4, random_tokens(200, 0)
    title = f"{turns} turns of {episodes} episodes on a system prompt of {len(system_prompt)}, {COUNTED_LAYERS} layers"

    def count(reuse_prefixes: bool) -> Row:
        engine = rlcore.MegatronGeneration(model, max_new_tokens=NEW_TOKENS, reuse_prefixes=reuse_prefixes)
        prompts = [system_prompt + random_tokens(24, 1 + episode) for episode in range(episodes)]
        embedded: list[int] = []
        embedding = model[0].embedding.word_embeddings
        with embedding.register_forward_pre_hook(lambda _, inputs: embedded.append(inputs[0].numel())):
            for turn in range(1, turns + 1):
                histories = [[*rollout.prompt_ids, *rollout.token_ids] for rollout in engine.generate(prompts)]
                prompts = [ids + random_tokens(20, 100 * turn + index) for index, ids in enumerate(histories)]
        computed = sum(embedded)
        assert computed == engine.usage.computed_tokens
        distinct = count_distinct([ids[:-1] for ids in histories])  # an episode's last token is never an input
        counts = {"computed_tokens": computed, "distinct_tokens": distinct, "times_distinct": computed / distinct}
        return {"case": title, "contender": f"reuse_prefixes={reuse_prefixes}", **counts}

    return [count(True), count(False)]


def cache_for_unequal_prompts(model: list[Any]) -> list[Row]:
    """The most that is allocated after any step, against the tokens that the sequences hold at their longest."""
    lengths = [4000, *random.Random(0).choices(range(8, 33), k=255)]
    new_tokens = 4
    engine = rlcore.MegatronGeneration(model, max_new_tokens=new_tokens)
    engine.submit([random_tokens(length, seed) for seed, length in enumerate(lengths)])
    allocated = 0
    while engine.busy():
        engine.step()
        allocated = max(allocated, engine.usage.cache_bytes)
    assert engine.usage.set_backs == 0

    config = model[0].config
    token_bytes = 2 * config.num_layers * config.num_query_groups * config.kv_channels * dtype().itemsize
    held = [token_bytes * (length + new_tokens - 1) for length in lengths]
    sizes = {
        "rlcore": allocated,
        "floor: the tokens held": sum(held),
        "bound: 1.5x those, plus a page per sequence": 1.5 * sum(held) + len(held) * PAGE * token_bytes,
        "a dense cache, calculated": len(held) * max(held),
    }
    title = f"one prompt of {lengths[0]} among {len(lengths) - 1} of 8 to 32, {COUNTED_LAYERS} layers"
    return [
        {"case": title, "contender": name, "cache_mib": size / MIB, "times_held": size / sum(held)}
        for name, size in sizes.items()
    ]


def sync_against_async() -> list[Row]:
    """A random model stops after a geometric number of tokens: 16 on average, with a long tail."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 3, "num_attention_heads": 4}
        LlamaForCausalLM(LlamaConfig(vocab_size=1024, **sizes)).save_pretrained(folder)
        model, optimizer = make_trainable(rlcore.load_pretrained(folder))
    loss = rlcore.LossPostProcessor(rlcore.ClippedPolicyLoss(on_policy=True, importance_cap=2.0))

    def draw(count: int) -> list[int]:
        return [64 + count % 900] * 4

    def loop(max_age: int, kv_cache: str) -> tuple[Contender, dict[str, int]]:
        engine = rlcore.MegatronGeneration(model, max_new_tokens=256, stop_token_ids=range(64), kv_cache=kv_cache)
        collector = rlcore.RolloutCollector(engine, draw, groups=4, samples=4, max_age=max_age)
        counts = {"tokens": 0}

        def run() -> None:
            for _ in range(ASYNC_STEPS):
                rollouts = collector.take(engine.version)
                collector.pause(in_flight=True)
                rlcore.prepare_for_training(model, optimizer)
                batch = rlcore.rollouts_to_batch(rollouts) | {"advantages": torch.randn(len(rollouts))}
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
    rows = compare(f"{ASYNC_STEPS} steps of 4 groups of 4", contenders, 3, warm=False)
    return [row | counts for row, (_, counts) in zip(rows, loops.values())]
