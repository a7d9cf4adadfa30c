"""The examples and the README's code, as users start them."""

import json
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from examples.task import read_problems
from tests.functional.stall_in_save import STALLED
from tests.launch import ROOT, launched, torchrun
from tests.tiny import save_tiny

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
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
    return folder


@pytest.fixture(scope="module")
def flags(model):
    return ["--model", model, "--lr", "3e-3", "--prompts", model / "prompts.jsonl"]


def read_metrics(folder):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) | {"seconds": 0} for line in lines]


@pytest.fixture(scope="module")
def score_output(model):
    return torchrun("examples/score.py", "--model", model, "--lr", "3e-3", "--tp", 2)


@pytest.mark.slow
def test_score_names_its_back_end_and_gives_no_warning(score_output):
    assert "back end: " in score_output
    assert "Warning" not in score_output


@pytest.mark.slow
def test_score_lowers_its_loss(score_output):
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", score_output)]
    assert losses[-1] < losses[0]


@pytest.mark.slow
def test_score_transformers_agrees_with_transformers(model):
    output = subprocess.check_output([sys.executable, ROOT / "examples/score_transformers.py", model], text=True)
    ours, theirs = (float(line.split()[1]) for line in output.splitlines())
    assert ours == pytest.approx(theirs, abs=2e-4)


@pytest.fixture(scope="module")
def whole_run(flags, tmp_path_factory):
    """A GRPO run that nothing interrupted, and its flags other than --output."""
    run = SimpleNamespace(flags=[*flags, "--steps", 12, "--save-every", 3], output=tmp_path_factory.mktemp("whole"))
    torchrun("examples/grpo.py", *run.flags, "--output", run.output)
    return run


@pytest.mark.slow
def test_grpo_learns(whole_run):
    first, *_, last = read_metrics(whole_run.output)
    assert last["held_out_reward"] > first["held_out_reward"] + 0.5


@pytest.mark.slow
def test_grpo_plots_its_rewards(whole_run):
    assert (whole_run.output / "reward.png").exists()


@pytest.mark.slow
def test_grpo_refuses_to_resume_with_another_seed(whole_run):
    output = torchrun("examples/grpo.py", *whole_run.flags, "--output", whole_run.output, "--seed", 1, succeeds=False)
    assert "was written with seed=0" in output


def kill_in_second_save(flags, folder):
    with launched("-m", "tests.functional.stall_in_save", *flags, "--output", folder) as job:
        output = ""
        while STALLED not in output:
            line = job.stdout.readline()
            assert line, f"the job ended before its second save:\n{output}"
            output += line
    assert job.returncode == -signal.SIGKILL

    # What shows that the kill landed in mid-save: tensors without their index, beside the whole first checkpoint.
    assert [path.name for path in folder.glob("step-*")] == ["step-000003"]
    assert any(path.stat().st_size for path in folder.glob("partial/megatron/*.distcp"))
    assert not (folder / "partial/megatron/.metadata").exists()


@pytest.mark.slow
def test_a_grpo_run_killed_in_mid_save_repeats_itself(whole_run, tmp_path):
    kill_in_second_save(whole_run.flags, tmp_path)
    output = torchrun("examples/grpo.py", *whole_run.flags, "--output", tmp_path)
    assert f"resumed from {tmp_path} after step 3" in output
    assert read_metrics(tmp_path) == read_metrics(whole_run.output)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("max_age", "more"),
    [(0, ["--pp", 2]), (1, ["--no-in-flight", "--dtype", "bfloat16"]), (2, ["--tp", 2, "--kv-cache", "offload"])],
)
def test_async_grpo_resumes_and_lags_up_to_its_max_age(flags, tmp_path, max_age, more):
    command = ["examples/grpo.py", *flags, "--async", "--max-age", max_age, *more]
    command += ["--max-new-tokens", 12, "--output", tmp_path]
    torchrun(*command, "--steps", 4)
    assert "resumed" in torchrun(*command, "--steps", 8)
    ages = [row["age"] for row in read_metrics(tmp_path) if "age" in row]
    assert len(ages) == 8
    assert max(ages) <= max_age
    assert (max(ages) > 0) == (max_age > 0)


@pytest.mark.slow
def test_ppo_learns(flags):
    output = torchrun("examples/ppo.py", *flags, "--steps", 12)
    rewards = [float(reward) for reward in re.findall(r"reward ([\d.]+)", output)]
    assert rewards[-1] > rewards[0] + 0.3


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/losses.md"])
def test_the_manuals_code(tmp_path, page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (tmp_path / "page.py").write_text("\n".join(blocks))
    assert "'loss':" in torchrun(tmp_path / "page.py")


LINES = ["", '{"prompt": "é\u2028", "answer": 1.50}', "  ", '{"prompt": "b", "answer": "x", "note": 1}', ""]
BAD_LINES = {
    "cut_short": '{"prompt": "c"',
    "no_answer": '{"prompt": "c"}',
    "no_object": "[]",
    "second_answer": '{"prompt": "b", "answer": "y"}',
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
class TestPromptFilesAsPeopleSaveThem:
    def test_a_good_file_is_read(self, tmp_path, encoding, newline):
        path = tmp_path / "prompts.jsonl"
        path.write_bytes(newline.join(LINES).encode(encoding))
        assert read_problems(path) == {"é\u2028": "1.50", "b": "x"}

    @pytest.mark.parametrize("bad", BAD_LINES)
    def test_a_bad_line_is_named_by_its_number(self, tmp_path, encoding, newline, bad):
        path = tmp_path / "prompts.jsonl"
        path.write_bytes(newline.join([*LINES, BAD_LINES[bad]]).encode(encoding))
        with pytest.raises(ValueError, match="line 6: "):
            read_problems(path)
