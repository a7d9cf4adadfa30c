"""The example that trains in one job and generates in another."""

import re
import shutil

import pytest

from tests.launch import ROOT, torchrun
from tests.tiny import save_tiny

SOURCE = ROOT / "tests/released/0.1.0/model"  # for its tokenizer of eight words, and its prompts


@pytest.mark.slow
@pytest.mark.parametrize(("family", "layout"), [("llama", "--tp"), ("qwen3_moe", "--ep")])
def test_the_samplers_logprobs_equal_the_trainers_after_every_update(tmp_path, family, layout):
    save_tiny(tmp_path, family, vocab_size=8)
    for file in SOURCE.glob("tokenizer*"):
        shutil.copy(file, tmp_path)
    flags = ["--model", tmp_path, "--prompts", SOURCE / "prompts.jsonl", "--lr", "1e-2", "--steps", 3, "--samples", 16]
    output = torchrun("examples/disaggregated.py", *flags, layout, 2)
    rounds = re.findall(r"version (\d+): reward \S+, mean logprob gap ([\d.e+-]+)", output)
    assert [int(version) for version, _ in rounds] == [0, 1, 2, 3], output
    assert max(float(gap) for _, gap in rounds) < 1e-5, output
    assert float(re.search(r"gradient norm (\S+)", output)[1]) > 0, output  # so the weights did change
