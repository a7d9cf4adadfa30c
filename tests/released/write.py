"""Writes the fixtures: python -m tests.released.write, with rlcore 0.1.0, once per Megatron version.

They stand for what users have on disk, so a test that fails on them is never mended by writing them again.
"""

import json
import os
import pickle
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch

import rlcore
from tests.ranks import run_ranks
from tests.released import interface, samples
from tests.released.samples import STORED
from tests.tiny import save_tiny


def write_json(name, entries):
    """One entry per line."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    (STORED / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_interface():
    write_json("exports.json", {module: interface.exports(module) for module in interface.MODULES})
    write_json("signatures.json", interface.signatures())
    write_json("flags.json", run_ranks(1, interface.flags)[0])


def write_model(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["end", "?", *"abcdef"]
    sizes = {"hidden_size": samples.HIDDEN, "intermediate_size": 8, "num_hidden_layers": 1}
    save_tiny(folder, "llama", vocab_size=samples.VOCAB, num_attention_heads=2, num_key_value_heads=1, **sizes)
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="end").save_pretrained(folder)
    lines = [json.dumps({"prompt": f"{a} {b}", "answer": b}) + "\n" for a in words[2:] for b in words[2:]]
    (folder / "prompts.jsonl").write_text("".join(lines))


def write_engine():
    """The state holds finished, half-done and unstarted requests. Beside it goes what the same engine did next."""
    rlcore.init_distributed()
    engine = samples.make_engine(rlcore.load_pretrained(STORED / "model"))
    engine.submit([[2, 3], [5, 6, 7], [3], [2, 2]])
    engine.step()
    engine.sleep()
    engine.wake(1)
    engine.generate([[4]])  # what finishes meanwhile stays in the engine
    engine.submit([[7, 3], [4, 5, 2]], n=2)
    state = engine.state_dict()
    waiting = [request for group in state["queue"]["waiting"] for request in group]
    assert state["queue"]["finished"]
    assert {bool(request["token_ids"]) for request in waiting} == {False, True}
    torch.save(state, STORED / "engine.pt")

    continued = {"version": engine.version, "unfinished": engine.unfinished}
    continued["drained"] = list(map(samples.rollout_fields, engine.drain()))
    continued["next"] = list(map(samples.rollout_fields, engine.generate([[6]], n=2)))
    write_json("engine-continued.json", continued)


def write_objects():
    torch.save(samples.make_buffer().state_dict(), STORED / "replay.pt")
    (STORED / "pickles").mkdir()
    for name, value in samples.make_objects().items():
        (STORED / "pickles" / f"{name}.pkl").write_bytes(pickle.dumps(value))


def write_grpo(archive):
    """Zips a run that has stopped early, and the metrics of one that went all the way."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shutil.copytree(STORED / "model", folder / "model")
        run_ranks(2, samples.run_grpo, folder, samples.ALL_STEPS)
        (folder / "run/metrics.jsonl").rename(folder / "uninterrupted.jsonl")
        shutil.rmtree(folder / "run")
        run_ranks(2, samples.run_grpo, folder, samples.SAVED_STEPS)
        (folder / "run/reward.png").unlink()
        shutil.rmtree(folder / "model")
        shutil.make_archive(archive, "zip", folder)


def main():
    if rlcore.__version__ != STORED.name:
        raise SystemExit(f"these are the fixtures of rlcore {STORED.name}, not {rlcore.__version__}")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if not STORED.exists():
        STORED.mkdir()
        write_interface()
        write_model(STORED / "model")
        write_objects()
        run_ranks(1, write_engine)
    write_grpo(STORED / f"grpo-megatron-{version('megatron-core')}")


if __name__ == "__main__":
    main()
