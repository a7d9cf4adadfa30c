"""Forward and backward at a budget of one row, where prefixes have to be carried across microbatches."""

import tempfile
from typing import Any
from unittest import mock

import torch

import rlcore
from rlcore._megatron import ModelView

from .measure import Contender, Row, compare
from .step import LOSS, MAX_TOKENS, OWN, PROMPT, SAMPLES, Batch, dtype, make_batch, shallow_model
from .truncation import MODEL

RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def call(model: list[Any], batch: Batch, max_tokens: int | None = None, **options: Any) -> Contender:
    """By default, the budget is the longest row."""
    options |= {"max_tokens": max_tokens or batch["input_ids"].shape[1], "report": True}
    return Contender(
        lambda: rlcore.megatron_forward_backward(model, batch, LOSS, **options), reset=model[0].zero_grad_buffer
    )


def without_carrying(contender: Contender) -> Contender:
    """Trees are shared within a microbatch, and each microbatch repeats the prefix above its part."""

    def run() -> object:
        with mock.patch("rlcore.train._sharing._why_not_carried", return_value="the benchmark has turned it off"):
            return contender.run()

    return Contender(run, reset=contender.reset)


def compare_with_counts(case: str, contenders: dict[str, Contender], rounds: int) -> list[Row]:
    """The run that gives the counts also warms the contenders up."""
    counts = []
    for contender in contenders.values():
        contender.reset()
        report = contender.run()["report"]
        counts.append({"computed_tokens": report.computed_tokens, "microbatches": report.microbatches})
    return [row | count for row, count in zip(compare(case, contenders, rounds, warm=False), counts)]


def samples(model: list[Any], count: int, prompt: int, own: int) -> Batch:
    vocab = ModelView(model).vocab_size
    rows = torch.randint(vocab, (count, prompt + own))
    rows[:, :prompt] = rows[0, :prompt].clone()
    rows[:, prompt] = torch.arange(count)
    return make_batch(list(rows), own)


def turns(model: list[Any]) -> Batch:
    episodes = samples(model, 8, 512, 4 * 64)["input_ids"].cpu()
    return make_batch([episode[: 512 + 64 * turn] for episode in episodes for turn in range(1, 5)], 64)


def smollm(**settings: Any) -> list[Any]:
    return rlcore.wrap_ddp(rlcore.load_pretrained(MODEL, dtype=dtype(), **settings))


def times() -> list[Row]:
    torch.manual_seed(0)
    model = smollm()
    batch = samples(model, SAMPLES, PROMPT, OWN)
    case, one_row = f"SmolLM2, {SAMPLES} x ({PROMPT} + {OWN})", call(model, batch)
    rows = compare_with_counts(
        f"{case}, by budget", {"a roomy budget": call(model, batch, MAX_TOKENS), "one row": one_row}, 9
    )
    rows += compare_with_counts(
        case, {"one row": one_row, "share_prefixes=False": call(model, batch, share_prefixes=False)}, 3
    )

    model = shallow_model()
    batches = {
        "16 x (1,024 + 128)": samples(model, 16, 1024, 128),
        "8 episodes on a 512-token prompt, a row for each of 4 turns of 64": turns(model),
        "8 x (128 + 1,024)": samples(model, 8, 128, 1024),
    }
    for case, batch in batches.items():
        contenders = {"one row": call(model, batch), "share_prefixes=False": call(model, batch, share_prefixes=False)}
        rows += compare_with_counts(case, contenders, 3)
    return rows


def memory() -> list[Row]:
    torch.manual_seed(0)
    rows = []
    for name, settings in (("no recompute", {}), ("full recompute", RECOMPUTE)):
        whole, shallow = smollm(**settings), shallow_model(**settings)
        cases = {
            f"SmolLM2, {SAMPLES} x ({PROMPT} + {OWN})": (whole, samples(whole, SAMPLES, PROMPT, OWN)),
            "16 x (1,024 + 128)": (shallow, samples(shallow, 16, 1024, 128)),
            "8 episodes of 4 turns": (shallow, turns(shallow)),
        }
        for case, (model, batch) in cases.items():
            # Without carrying, all microbatches are alike, so a few rows reach the same peak.
            few = {name: field[:4] for name, field in batch.items()}
            contenders = {"without carrying": without_carrying(call(model, few)), "rlcore": call(model, batch)}
            contenders["without carrying"].run()
            rows += compare(f"{case}, {name}", contenders, 1, warm=False)
    return [{key: row[key] for key in ("case", "contender", "extra_mib")} for row in rows]


def branches() -> list[Row]:
    """On a model so small that what each branch holds of the prompt would outweigh its activations."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model("llama", num_hidden_layers=2, vocab_size=2048, **sizes)
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        model = rlcore.wrap_ddp(rlcore.load_pretrained(folder, dtype=dtype()))
    contenders = {
        "rlcore": call(model, samples(model, 2000, 1000, 2), 8192),
        "as many tokens that share nothing": call(model, samples(model, 5, 0, 1000), 8192),
    }
    return compare_with_counts("2,000 branches of two tokens on a 1,000-token prompt", contenders, 3)
