"""Forward and backward of a random Qwen3.5 of about SmolLM2-135M's size, against transformers."""

import tempfile
from typing import Any

import torch

import rlcore

from . import step
from .measure import Row, compare, device

# SmolLM2's widths and vocabulary, with Qwen3.5's proportions within a layer.
SIZES = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}


def both_models() -> tuple[list[Any], Any]:
    from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

    reference = AutoModelForCausalLM.from_config(Qwen3_5TextConfig(**SIZES), dtype=step.dtype())
    with tempfile.TemporaryDirectory() as folder:
        reference.save_pretrained(folder)
        model = rlcore.wrap_ddp(rlcore.load_pretrained(folder, dtype=step.dtype()))
    return model, reference.to(device()).train()


def run() -> list[Row]:
    torch.manual_seed(0)
    model, reference = both_models()

    def case(title: str, shared: int) -> list[Row]:
        prefix = torch.randint(SIZES["vocab_size"], (shared,))
        rests = torch.randint(SIZES["vocab_size"], (step.SAMPLES, step.PROMPT + step.OWN - shared))
        batch = step.make_batch([torch.cat([prefix, rest]) for rest in rests], step.OWN)
        contenders = {"rlcore": step.ours(model, batch), "transformers": step.transformers(reference, batch)}
        step.assert_same_gradient(contenders, model, reference)
        return compare(f"{step.SAMPLES} x ({step.PROMPT} + {step.OWN}), {title}", contenders, 3, warm=False)

    return case("one prompt", step.PROMPT) + case("nothing shared", 0)
