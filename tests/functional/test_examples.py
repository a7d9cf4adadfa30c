"""The examples and the README's code, as users start them."""

import glob
import json
import re
import subprocess
import sys
import time

import pytest

from examples.task import read_problems
from tests.launch import ROOT, launched, torchrun
from tests.tiny import save_tiny

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """A tiny model with a vocabulary of eight words, and a task that it can learn."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    folder, words = tmp_path_factory.mktemp("example"), ["end", "?", *"abcdef"]
    save_tiny(folder, "llama", vocab_size=len(words))
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="end").save_pretrained(folder)
    lines = [json.dumps({"prompt": f"{a} {b}", "answer": "c"}) for a in words[2:] for b in words[2:]]
    (folder / "prompts.jsonl").write_text("\n".join(lines))
    return ["--model", folder, "--lr", "3e-3", "--prompts", folder / "prompts.jsonl"]


def read_metrics(folder):
    return [json.loads(line) | {"seconds": 0} for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_scoring_examples(flags):
    output = torchrun("examples/score.py", *flags[:4], "--tp", 2)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert "back end: " in output and "Warning" not in output and losses[-1] < losses[0]
    output = subprocess.check_output([sys.executable, ROOT / "examples/score_transformers.py", flags[1]], text=True)
    ours, theirs = (float(line.split()[1]) for line in output.splitlines())
    assert ours == pytest.approx(theirs, abs=2e-4)


@pytest.mark.slow
def test_grpo_learns_and_a_run_killed_in_mid_save_repeats_itself(flags, tmp_path):
    command = ["examples/grpo.py", *flags, "--steps", 12, "--save-every", 3, "--output"]
    torchrun(*command, tmp_path / "whole")
    whole = read_metrics(tmp_path / "whole")
    assert whole[-1]["held_out_reward"] > whole[0]["held_out_reward"] + 0.5 and (tmp_path / "whole/reward.png").exists()

    killed = tmp_path / "killed"
    with launched(*command, killed) as job:
        while not (glob.glob(f"{killed}/step-*") and glob.glob(f"{killed}/partial/megatron/*")):
            assert job.poll() is None, job.stdout.read()
            time.sleep(0.001)
    assert "resumed" in torchrun(*command, killed)
    assert read_metrics(killed) == whole
    assert "was written with seed=0" in torchrun(*command, killed, "--seed", 1, succeeds=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("max_age", "more"),
    [(0, ["--pp", 2]), (1, ["--no-in-flight", "--dtype", "bfloat16"]), (2, ["--tp", 2, "--kv-cache", "offload"])],
)
def test_async_grpo(flags, tmp_path, max_age, more):
    command = [
        "examples/grpo.py",
        *flags,
        "--async",
        "--max-age",
        max_age,
        "--max-new-tokens",
        12,
        "--output",
        tmp_path,
        *more,
    ]
    torchrun(*command, "--steps", 4)
    assert "resumed" in torchrun(*command, "--steps", 8)
    ages = [row["age"] for row in read_metrics(tmp_path) if "age" in row]
    assert len(ages) == 8 and max(ages) <= max_age and (max(ages) > 0) == (max_age > 0)


@pytest.mark.slow
def test_ppo_learns(flags):
    rewards = [float(x) for x in re.findall(r"reward ([\d.]+)", torchrun("examples/ppo.py", *flags, "--steps", 12))]
    assert rewards[-1] > rewards[0] + 0.3


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/losses.md"])
def test_the_manuals_code(tmp_path, page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (tmp_path / "page.py").write_text("\n".join(blocks))
    assert "'loss':" in torchrun(tmp_path / "page.py")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prompt_files_as_people_save_them(tmp_path, encoding, newline):
    path = tmp_path / "prompts.jsonl"
    lines = ["", '{"prompt": "é\u2028", "answer": 1.50}', "  ", '{"prompt": "b", "answer": "x", "note": 1}', ""]
    path.write_bytes(newline.join(lines).encode(encoding))
    assert read_problems(path) == {"é\u2028": "1.50", "b": "x"}
    for bad in ('{"prompt": "c"', '{"prompt": "c"}', "[]", '{"prompt": "b", "answer": "y"}'):
        path.write_bytes(newline.join([*lines, bad]).encode(encoding))
        with pytest.raises(ValueError, match="line 6: "):
            read_problems(path)
