"""Generation with the random model, against transformers' `generate`."""

from functools import partial

import torch

import rlcore

from ..measure import Contender, Row, device
from .timing import ON_GPU, Items, our_model, race, random_tokens, scaled, their_model

ROUNDS = 3
NEW_TOKENS = scaled(64, by=16)


def generating(prompts: int, length: int, samples: int, compiling: bool = False) -> list[Row]:
    torch.manual_seed(0)
    ids = torch.stack([random_tokens(length) for _ in range(prompts)])
    engine = rlcore.MegatronGeneration(
        our_model(training=False), max_new_tokens=NEW_TOKENS, stop_token_ids=[], reuse_prefixes=False
    )

    def ours() -> None:
        rollouts = engine.generate(ids.tolist(), samples)
        assert [len(rollout.token_ids) for rollout in rollouts] == [NEW_TOKENS] * prompts * samples

    def theirs(**options: str) -> None:
        inputs = ids.to(device())
        drawn = their_model().generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            **{"do_sample": True, "top_k": 0, "num_return_sequences": samples},
            **{"max_new_tokens": NEW_TOKENS, "eos_token_id": None, "pad_token_id": 0},
            **options,
        )
        assert drawn.shape == (prompts * samples, length + NEW_TOKENS)

    contenders = {"rlcore": Contender(ours), "transformers": Contender(theirs)}
    if compiling:
        # On a GPU, transformers compiles the step of a static cache, with CUDA graphs.
        name = "transformers, static cache" + " and torch.compile" * ON_GPU
        contenders[name] = Contender(partial(theirs, cache_implementation="static"))
    rows = race(contenders, ROUNDS)
    tokens = prompts * samples * NEW_TOKENS
    return [row if "error" in row else row | {"tokens_per_s": 1e3 * tokens / row["ms"]} for row in rows]


def items() -> Items:
    def case(prompts: int, length: int, samples: int, compiling: bool = False) -> Items:
        prompts, length, samples = scaled(prompts, by=4), scaled(length, by=32), scaled(samples, by=4)
        name = f"{prompts} x {samples} samples of {NEW_TOKENS} tokens, after prompts of {length}"
        return {name + ", compiled too" * compiling: partial(generating, prompts, length, samples, compiling)}

    return case(1, 128, 1) | case(32, 128, 8) | case(4, 2048, 8) | case(8, 128, 8, compiling=True)
