"""The README, the tutorial and the recipes for other frameworks, as users start them and on the real model."""

import re
import shutil

import pytest

from tests.launch import code_of, torchrun

pytestmark = pytest.mark.timeout(900)

# Each follows a recipe of docs/guides/own-framework.md, and compares its gradients with those of the model's own loss.
RECIPE_CHECKS = {
    "own-megatron-model": """
assert result["report"].computed_tokens < result["report"].tokens / 2
actual = [x.main_grad.clone() for x in model.parameters()]
model.zero_grad_buffer()
ids, future = batch["input_ids"], torch.ones(1, 1, 32, 32, dtype=torch.bool).triu(1)
nll = model(ids, None, future, labels=ids.roll(-1, 1))[:, 23:-1]
(nll * batch["advantages"][:, None]).mean().backward()
wanted = [x.main_grad for x in model.parameters()]
""",
    "fsdp2": """
actual = [x.grad.full_tensor() for x in policy.parameters()]
whole = AutoModelForCausalLM.from_pretrained(policy.body.name_or_path, dtype=torch.float32)
ids = torch.arange(100, 148).view(4, 12)
whole(ids, labels=ids.where(mask[0], -100)).loss.backward()
wanted = [x.grad for x in whole.parameters()]
""",
}
COMPARE_GRADIENTS = """
largest = max(float(x.abs().max()) for x in wanted)
torch.testing.assert_close(actual, wanted, atol=1e-4 * largest, rtol=0)
print("gradients agree:", largest > 0)
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPE_CHECKS)
def test_the_recipes_for_other_frameworks(tmp_path, name):
    recipes = dict(zip(RECIPE_CHECKS, code_of("docs/guides/own-framework.md"), strict=True))
    (tmp_path / "page.py").write_text(recipes[name] + RECIPE_CHECKS[name] + COMPARE_GRADIENTS)
    assert "gradients agree: True" in torchrun(tmp_path / "page.py")


@pytest.mark.slow
def test_the_readmes_code(tmp_path):
    (tmp_path / "page.py").write_text("\n".join(code_of("README.md")))
    assert "'loss':" in torchrun(tmp_path / "page.py")


@pytest.mark.slow
def test_the_tutorial_learns_and_prints_no_warning_of_megatrons(tmp_path):
    (tmp_path / "page.py").write_text(
        "\n".join([f"import os; os.chdir({str(tmp_path)!r})", *code_of("docs/tutorial.md")])
    )
    output = torchrun(tmp_path / "page.py")
    rewards = {int(step): float(reward) for step, reward in re.findall(r"step (\d): reward (\d\.\d\d)", output)}
    assert sorted(rewards) == list(range(6)) and rewards[4] + rewards[5] > rewards[0] + rewards[1]
    assert "replica 1 of 2" in output and "Transformer Engine" not in output
    checkpoints = tmp_path / "runs/tutorial"
    assert (checkpoints / "step-000006").is_dir()
    shutil.rmtree(checkpoints)  # it is large
