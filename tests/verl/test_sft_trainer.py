"""verl's own trainer under torchrun, with and without the variable."""

import json
import shutil

import pytest

from tests.launch import torchrun

pytestmark = pytest.mark.timeout(900)

TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} end {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


@pytest.fixture
def train(tiny, tmp_path, monkeypatch):
    import pandas
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["end", "user", "assistant", "system", *map(str, range(97))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "end"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    folder = shutil.copytree(tiny("qwen2"), tmp_path / "model")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="end", chat_template=TEMPLATE).save_pretrained(folder)

    def turn(role, numbers):
        return {"role": role, "content": " ".join(map(str, numbers))}

    chats = [
        [turn("user", range(20)), turn("assistant", range(i, i + 4)), turn("user", [i]), turn("assistant", [i + 1])]
        for i in range(32)
    ]
    pandas.DataFrame({"messages": chats}).to_parquet(tmp_path / "chats.parquet")

    def train(name, vendor, *more):
        """Returns the output, and each step's metrics."""
        monkeypatch.setenv("VERL_ENGINE_VENDOR", vendor)
        monkeypatch.setenv("VERL_FILE_LOGGER_PATH", str(tmp_path / "metrics.jsonl"))
        monkeypatch.setenv("VERL_ENGINE_DEVICE", "cpu" if vendor else "cuda")  # verl registers its own only there
        output = torchrun(
            *["-m", "tests.verl.sft_trainer", "engine=megatron", "optim=megatron", "optim.lr=1e-3"],
            *["engine.dtype=float32", "engine.use_dist_checkpointing=True", f"model.path={folder}"],
            *[f"data.train_files={tmp_path}/chats.parquet", "data.train_batch_size=8", "data.num_workers=0"],
            *["data.max_token_len_per_gpu=64", "trainer.device=cpu", "trainer.logger=[file]"],
            *["trainer.total_training_steps=4", "trainer.save_freq=2", f"trainer.default_local_dir={tmp_path / name}"],
            *[f"hydra.run.dir={tmp_path}/hydra", *more],
        )
        lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
        return output, {line["step"]: [line["data"][f"train/{x}"] for x in ("loss", "grad_norm")] for line in lines}

    return train


def test_the_steps_are_the_same_and_a_run_can_switch_at_a_checkpoint(train, tmp_path):
    output, wanted = train("verl", "")
    assert "is on" not in output
    assert list(wanted) == [1, 2, 3, 4]

    output, actual = train("rlcore", "rlcore")
    assert output.count("is on, and runs the passes") == 1
    assert "verl's own method" not in output
    assert actual == {step: pytest.approx(values, abs=1e-4) for step, values in wanted.items()}

    # Megatron loads its distributed optimizer only into Transformer Engine's Adam, so only one step can be compared.
    for vendor, source in (("rlcore", "verl"), ("", "rlcore")):
        resume = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={tmp_path / source}/global_step_2"]
        _, resumed = train("resumed", vendor, *resume, "checkpoint.load_contents=[model]")
        assert resumed[3] == pytest.approx(wanted[3], abs=1e-4)
