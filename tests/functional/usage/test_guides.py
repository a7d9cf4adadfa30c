"""Each guide's code on two ranks. Tiny random models stand in for those of the hub, with the real tokenizer."""

import contextlib
import io
import os
import re

import pytest

from tests.launch import ROOT, blocks_of, code_of
from tests.ranks import run_ranks
from tests.tiny import save_tiny

pytestmark = pytest.mark.slow

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# A pattern for what the first rank prints, and how often
PRINTS = {
    "async": (r"step \d: mean age", 3),
    "checkpoints": (r"step 0: .* 2 rows seen|step 3: .* 8 rows seen|LlamaForCausalLM", 3),
    "custom-loss": (r"'loss':", 1),
    "distillation": (r"'loss':", 4),
    "generation": (r"sampler mismatch (0e|\de-0[5-9])", 2),
    "kept-sets": (r"'unreachable_tokens': 0.0", 2),
    "layout": (r"4 microbatches of up to 62 tokens", 1),
    "linear-attention": (r"tokens=1152, distinct_tokens=255", 1),
    "lora": (r"'loss':", 1),
    "multi-turn": (r"step \d: reward", 4),
    "new-family": (r"(smollm3|granite) is the same as transformers", 2),
    "prefixes": (r"computed \d+ of", 2),
    "replay": (r"\[4, 12, 2, 2\]|'loss':", 3),
    "reward-models": (r"'reward_margin':", 3),
    "sft": (r"step \d: loss", 4),
    "weight-sync": (r"sent version \d", 2),
}
# The output that these pages show in this text block does not depend on the weights.
SHOWN = {"layout": 0, "prefixes": 0, "sft": 0}
ELSEWHERE = {
    "bridge": "tests/functional/train/test_bridge.py",
    "own-framework": "tests/functional/usage/test_manual.py",
    "verl": "tests/verl/test_loading.py",
}
# A random model calls no tool, so this plays an episode in which every turn is answered.
CHECKS = {
    "multi-turn": """
call_tool = lambda text, thing, place: place
engine.wake(4)
(episode,) = play([("cat", "garden")])
roles = ["system", "user", "assistant", "tool"]
texts = [SYSTEM, "Where is the cat?", tokenizer.decode(episode[0].token_ids).removesuffix("<|im_end|>"), "garden"]
assert tokenizer.decode(episode[1].prompt_ids) == render([{"role": x, "content": y} for x, y in zip(roles, texts)])
row = rlcore.rollouts_to_batch([episode])
assert row["input_ids"][row["token_mask"].bool()].tolist() == episode[0].token_ids + episode[1].token_ids

import dataclasses
ended = dataclasses.replace(episode[0], token_ids=tokenizer.encode("find(cat)<|im_end|>"))
texts[2] = "find(cat)"
assert tokenizer.decode(next_prompt(ended, "garden")) == render([dict(role=x, content=y) for x, y in zip(roles, texts)])
"""
}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    from transformers import AutoTokenizer

    folder = tmp_path_factory.mktemp("hub")
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M", chat_template=CHAT_TEMPLATE)
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    for name, hidden in {"135M": 32, "135M-Instruct": 32, "360M": 48}.items():
        save_tiny(folder / f"SmolLM2-{name}", "llama", vocab_size=len(tokenizer), hidden_size=hidden, eos_token_id=end)
        tokenizer.save_pretrained(folder / f"SmolLM2-{name}")
    return folder


def printed_by(script, folder):
    os.chdir(folder)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(script, {"__name__": "__main__"})
    return output.getvalue()


@pytest.mark.parametrize("guide", PRINTS)
def test_a_guides_code(guide, hub, tmp_path):
    page = f"docs/guides/{guide}.md"
    blocks = code_of(page)
    if guide == "weight-sync":  # tests/vllm runs the others
        blocks = [block for block in blocks if "update_server" not in block]
    script = "\n".join([*blocks, CHECKS.get(guide, "")]).replace("HuggingFaceTB", str(hub))
    if guide == "multi-turn":  # so that one rank calls the tool for both
        script = script.replace("init_distributed()", "init_distributed(pp=2)")
    output, _ = run_ranks(2, printed_by, script, tmp_path)
    pattern, count = PRINTS[guide]
    assert len(re.findall(pattern, output)) == count and not re.search(r"\bnan\b", output), output
    if guide in SHOWN:
        assert blocks_of(page, "text")[SHOWN[guide]] in output


def test_every_guide_with_code_is_run():
    with_code = {page.stem for page in (ROOT / "docs/guides").glob("*.md") if code_of(page)}
    assert with_code == PRINTS.keys() | ELSEWHERE.keys()
    for guide, test in ELSEWHERE.items():
        assert f"docs/guides/{guide}.md" in (ROOT / test).read_text()
