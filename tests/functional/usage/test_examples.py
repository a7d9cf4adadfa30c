"""The examples, as users start them."""

import json
import random
import re
import signal
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import rlcore
from examples.task import read_problems
from tests.folders import edited_copy
from tests.functional.usage.stall_in_save import STALLED
from tests.launch import ROOT, launched, run_example, torchrun
from tests.ranks import run_ranks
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


@pytest.mark.slow
def test_grpo_with_lora_learns_resumes_and_leaves_its_reference(flags, tmp_path):
    command = ["examples/grpo.py", *flags, "--lora", "--output", tmp_path]
    torchrun(*command, "--steps", 6)
    assert "resumed" in torchrun(*command, "--steps", 12)
    first, *steps, last = read_metrics(tmp_path)
    assert last["held_out_reward"] > first["held_out_reward"] + 0.5
    divergences = [row["kl"] for row in steps if "kl" in row]
    assert divergences[0] == pytest.approx(0, abs=1e-6) and divergences[-1] > 0.1
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()


def kill_in_second_save(flags, folder):
    with launched("-m", "tests.functional.usage.stall_in_save", *flags, "--output", folder) as job:
        output = ""
        while STALLED not in output:
            line = job.stdout.readline()
            assert line, f"the job ended before its second save:\n{output}"
            output += line
    assert job.returncode == -signal.SIGKILL

    # What shows that the kill landed in mid-save: tensors without their manifest, beside the whole first checkpoint.
    assert [path.name for path in folder.glob("step-*")] == ["step-000003"]
    assert any(path.stat().st_size for path in folder.glob(".step-000006.*.partial/tensors-*.bin"))
    assert not list(folder.glob(".step-000006.*.partial/checkpoint.json"))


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
    options = [*flags, "--async", "--max-age", max_age, *more, "--max-new-tokens", 12, "--output", tmp_path]
    run_ranks(2, run_example, "grpo.py", *options, "--steps", 4)
    assert "resumed" in torchrun("examples/grpo.py", *options, "--steps", 8)
    ages = [row["age"] for row in read_metrics(tmp_path) if "age" in row]
    assert len(ages) == 8
    assert max(ages) <= max_age
    assert (max(ages) > 0) == (max_age > 0)


@pytest.mark.slow
def test_grpo_resumes_on_other_layouts_and_logs_its_gradient_norm(flags, tmp_path):
    for steps, layout in enumerate([[], ["--tp", 2], ["--pp", 2, "--save-every", 0]], 1):
        run_ranks(2, run_example, "grpo.py", *flags, "--async", "--output", tmp_path, "--steps", steps, *layout)
    assert [row["step"] for row in read_metrics(tmp_path) if "grad_norm" in row] == [0, 1, 2]
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-000002"]


@pytest.mark.slow
def test_ppo_learns(flags):
    output = torchrun("examples/ppo.py", *flags, "--steps", 12)
    rewards = [float(reward) for reward in re.findall(r"reward ([\d.]+)", output)]
    assert rewards[-1] > rewards[0] + 0.3


def sampled_and_trained(script, flags):
    """Every rollout that the example trains on, and each training step's metrics."""
    rollouts, metrics = [], []
    to_batch, forward_backward = rlcore.rollouts_to_batch, rlcore.megatron_forward_backward

    def note_rollouts(episodes):
        rollouts.extend(episodes)
        return to_batch(episodes)

    def note_metrics(*arguments, **options):
        metrics.append(forward_backward(*arguments, **options))
        return metrics[-1]

    with mock.patch.multiple(rlcore, rollouts_to_batch=note_rollouts, megatron_forward_backward=note_metrics):
        run_example(script, *flags)
    return rollouts, metrics


@pytest.mark.slow
@pytest.mark.parametrize("script", ["grpo.py", "ppo.py"])
def test_sampling_stops_on_every_end_token_and_keeps_to_the_tokenizers_ids(model, tmp_path, script):
    def twice_the_embeddings(tensors):
        return tensors | {"model.embed_tokens.weight": tensors["model.embed_tokens.weight"].repeat(2, 1)}

    folder = edited_copy(model, tmp_path / "model", {"vocab_size": 16}, twice_the_embeddings)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 3]}))  # the tokenizer's is 0
    flags = ["--model", folder, "--prompts", model / "prompts.jsonl", "--steps", 3, "--max-new-tokens", 12]
    flags += ["--output", tmp_path / "run"] if script == "grpo.py" else ["--epochs", 1]
    ((rollouts, metrics),) = run_ranks(1, sampled_and_trained, script, flags)

    assert {rollout.token_ids[-1] for rollout in rollouts if rollout.finish_reason == "stop"} == {0, 2, 3}
    assert {token for rollout in rollouts for token in rollout.token_ids[:-1]} <= {1, 4, 5, 6, 7}
    assert max(rollout.token_ids[-1] for rollout in rollouts) < 8
    # Over all 16 ids, the trainer's probabilities would be half the sampler's.
    gaps = [step["sampler_mismatch" if script == "grpo.py" else "approx_kl"] for step in metrics if "approx_kl" in step]
    assert gaps == pytest.approx([0, 0, 0], abs=1e-5)


CHAT_TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }}\n{{ message.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


@pytest.fixture
def tool_use(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import tool_use

    return tool_use


@pytest.fixture
def chat_tokenizer(tool_use):
    """Knows the words of the tool's task."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    texts = [tool_use.SYSTEM_PROMPT, "system unknown", *tool_use.THINGS, *tool_use.PLACES]
    words = ["<start>", "<end>", *sorted(set(re.findall(r"\w+|[^\w\s]+", " ".join(texts))))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "unknown"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"bos_token": "<start>", "eos_token": "<end>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE, **special)


def chat(episode, *texts):
    roles = ["assistant", "tool", "assistant"]
    return episode.messages + [{"role": role, "content": text} for role, text in zip(roles, texts)]


@pytest.mark.parametrize("ending", ["<end>", ""], ids=["stopped", "cut_off"])
def test_a_later_turns_prompt_is_what_the_chat_template_makes(tool_use, chat_tokenizer, ending):
    episode = tool_use.Episode("cat", {"cat": "barn"})
    prompt, call = tool_use.encode_chat(chat_tokenizer, episode.messages), chat_tokenizer.encode("find(cat)" + ending)
    episode.turns.append(SimpleNamespace(prompt_ids=prompt, token_ids=call))
    wanted = chat_tokenizer.apply_chat_template(chat(episode, "find(cat)", "barn"), add_generation_prompt=True)
    assert tool_use.next_prompt(chat_tokenizer, episode, "barn") == wanted["input_ids"]


def test_the_tool_answers_well_formed_calls_only(tool_use):
    texts = ["find(cat)", "find ( dog )", "find(cat", "I find(cat)", "find(1+1)", ""]
    replies = [tool_use.call_tool(text, {"cat": "barn"}) for text in texts]
    assert replies == ["barn", "unknown", None, None, None, None]


def save_chat_model(folder, family, tokenizer, tool_use):
    """A tiny model that has seen a few chats, a third of them with a call. Some of its ids are not the tokenizer's."""
    from transformers import AutoModelForCausalLM

    save_tiny(folder, family, vocab_size=len(tokenizer) + 5)
    model, rng = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager"), random.Random(0)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(40):
        (episode,) = tool_use.draw_group(rng, 1)
        guesses = [f"{place} is the place" for place in rng.sample(tool_use.PLACES, 2)]
        place = episode.places[episode.thing]
        chats = [chat(episode, text, place, place) for text in [f"find({episode.thing})", *guesses]]
        ids = tokenizer.apply_chat_template(chats, return_tensors="pt")["input_ids"]
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "layout"), [("llama", []), ("qwen3_moe", ["--ep", 2])], ids=["dense", "ep2"])
def test_tool_use_learns(tool_use, chat_tokenizer, tmp_path, family, layout):
    save_chat_model(tmp_path, family, chat_tokenizer, tool_use)
    output = torchrun("examples/tool_use.py", "--model", tmp_path, "--lr", "1e-3", "--steps", 16, *layout)
    rewards = [float(reward) for reward in re.findall(r"reward ([\d.]+)", output)]
    assert len(rewards) == 16
    assert sum(rewards[-4:]) / 4 > sum(rewards[:2]) / 2 + 0.1
    divergences = [float(kl) for kl in re.findall(r"KL ([\d.]+)", output)]
    assert divergences[0] == 0 < divergences[-1]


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
