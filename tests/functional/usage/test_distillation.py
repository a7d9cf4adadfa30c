"""The example of distillation, on tiny models."""

import contextlib
import io
import json
import re

import pytest

from tests.launch import run_example
from tests.ranks import run_ranks
from tests.tiny import save_tiny

pytestmark = pytest.mark.slow


def printed_by_the_example(*flags):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        run_example("distill.py", *flags)
    return output.getvalue()


def test_the_example_lowers_the_kl(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["end", "?", *"abcdef"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    # The teacher is wider, and has embeddings that the tokenizer lacks.
    save_tiny(tmp_path / "model", "llama", vocab_size=8)
    save_tiny(tmp_path / "teacher", "qwen2", vocab_size=10, hidden_size=48)
    for name in ("model", "teacher"):
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="end").save_pretrained(tmp_path / name)
    lines = [json.dumps({"prompt": f"{word} a", "answer": "c"}) for word in "bcd"]
    (tmp_path / "prompts").write_text("\n".join(lines))

    flags = [f"--{name}={tmp_path / name}" for name in ("model", "teacher", "prompts")]
    output, _ = run_ranks(2, printed_by_the_example, *flags, "--lr=3e-3", "--steps=16", "--pp=2")
    first, *_, last = map(float, re.findall(r"KL (\S+)", output))
    assert last < first / 2, output
