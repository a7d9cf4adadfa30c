"""Writes the fixtures of the release whose library this is: python -m tests.released.write

They stand for what users have on disk, so a test that fails on them is never mended by writing them again. Only
0.1.0's GRPO run is stored once per Megatron version.
"""

import hashlib
import json
import os
import pickle
import random
import shutil
import tempfile
import types
import warnings
from importlib.metadata import version
from pathlib import Path

import numpy
import torch
import torch.distributed as dist

import rlcore
from tests.launch import ROOT
from tests.ranks import run_ranks
from tests.released import interface, samples, training, wire
from tests.released.samples import FOLDERS, MODELS, STORED
from tests.tiny import save_tiny

# Both call themselves 0.1.0, so a release is known by the digest of its sources.
RELEASES = {
    "c6cadcf93917d435": "0.1.0",  # commit 747fac1
    "3a87235e1e09dbe1": "0.2.0",  # commit 69d4b66
}
SIZES = {"vocab_size": samples.VOCAB, "hidden_size": samples.HIDDEN, "intermediate_size": 8, "num_attention_heads": 2}


def sources_digest():
    """Of the library that is imported, and the examples that would run."""
    digest = hashlib.sha256()
    for folder in (Path(rlcore.__file__).parent, ROOT / "examples"):
        for path in sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".cpp", ".h")):
            digest.update(path.relative_to(folder).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()[:16]


def write_json(release, name, entries):
    """One entry per line."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    (FOLDERS[release] / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_interface(release):
    write_json(release, "exports", {module: interface.exports(module) for module in interface.MODULES})
    write_json(release, "signatures", interface.signatures())
    write_json(release, "flags", run_ranks(1, interface.flags, release)[0])


def write_model(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["end", "?", *"abcdef"]
    save_tiny(folder, "llama", **SIZES, num_hidden_layers=1, num_key_value_heads=1)
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="end").save_pretrained(folder)
    lines = [json.dumps({"prompt": f"{a} {b}", "answer": b}) + "\n" for a in words[2:] for b in words[2:]]
    (folder / "prompts.jsonl").write_text("".join(lines))


def write_models():
    """The first has a dense layer for adapters, a layer of experts, and YaRN."""
    yarn = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
    sizes = SIZES | {"num_hidden_layers": 2, "num_key_value_heads": 2}
    experts = {"moe_intermediate_size": 4}
    save_tiny(
        MODELS / "qwen3_moe", "qwen3_moe", **sizes, **experts, head_dim=4, mlp_only_layers=[0], rope_parameters=yarn
    )
    sizes["num_hidden_layers"] = 1
    latents = {"q_lora_rank": 4, "kv_lora_rank": 4, "qk_nope_head_dim": 2, "qk_rope_head_dim": 4, "v_head_dim": 4}
    experts |= {"n_routed_experts": 4, "first_k_dense_replace": 0}
    save_tiny(MODELS / "deepseek_v3", "deepseek_v3", **sizes, **latents, **experts)
    partial = yarn | {"partial_rotary_factor": 0.5}
    save_tiny(MODELS / "glm4_moe", "glm4_moe", **sizes, **experts, head_dim=8, rope_parameters=partial)
    save_tiny(MODELS / "gpt_oss", "gpt_oss", **sizes | {"intermediate_size": 4}, head_dim=4)


def write_engine(release):
    """The state holds finished, half-done and unstarted requests. Beside it goes what the same engine did next."""
    engine = samples.make_engine(release)
    engine.submit([[2, 3], [5, 6, 7], [3], [2, 2]])
    engine.step()
    engine.sleep()
    engine.wake(1)
    engine.generate([[4]])  # what finishes meanwhile stays in the engine
    if release != "0.1.0":
        metadata = [{"task": "sum", "weights": numpy.arange(3), "bonus": torch.ones(1)}]
        sampling = rlcore.Sampling(1.3, top_k=3, top_p=0.9)
        engine.submit([[4, 4]], n=2, sampling=sampling, max_new_tokens=14, stop_token_ids=[], metadata=metadata)
        engine.submit([[6, 2]], stop=samples.stop_at_five_tokens, stop_token_ids=[])
        while not any(group[0]["metadata"] and group[0]["token_ids"] for group in waiting_groups(engine)):
            engine.step()
        engine.abort(engine.submit([[5]], metadata=["aborted"]))
    engine.submit([[7, 3], [4, 5, 2]], n=2)
    state = engine.state_dict()
    assert state["queue"]["finished"]
    assert {bool(request["token_ids"]) for group in waiting_groups(engine) for request in group} == {False, True}
    torch.save(state, FOLDERS[release] / "engine.pt")
    write_json(release, "engine-continued", samples.continue_engine(engine))
    return engine


def waiting_groups(engine):
    return engine.state_dict()["queue"]["waiting"]


def write_collector(release):
    """The state has a whole group, a half-finished one, an aborted one and a rollout of someone else's."""
    engine = samples.make_engine(release)
    collector = samples.make_collector(engine)
    collector.take(0)
    with warnings.catch_warnings(action="ignore"):
        engine.abort([request["request_id"] for request in waiting_groups(engine)[-1]])
        collector.add([samples.RatedRollout(99, [3, 4], [1, 2, 3], samples.grid(3), [0] * 3, "stop", 0.5)])
        while not (len(collector.buffer) and any(collector.state_dict()["open"].values())):
            assert engine.unfinished
            collector.add(engine.step())
    collector.pause()
    state = collector.state_dict()
    assert state["aborted"] and state["unclaimed"]
    torch.save({"collector": state, "engine": engine.state_dict()}, FOLDERS[release] / "collector.pt")
    write_json(release, "collector-continued", samples.continue_collector(collector, engine))


def write_pickles(release, objects, folder="pickles"):
    (FOLDERS[release] / folder).mkdir(exist_ok=True)
    for name, value in objects.items():
        (FOLDERS[release] / folder / f"{name}.pkl").write_bytes(pickle.dumps(value))


def write_objects(release):
    torch.save(samples.make_buffer().state_dict(), FOLDERS[release] / "replay.pt")
    objects = samples.make_objects(release)
    write_pickles(release, objects)
    if release == "0.1.0":
        return
    from rlcore.models.families import FAMILIES  # no public name gives them, but a user's family may extend one

    config = types.SimpleNamespace(head_dim=4, attention_bias=True)
    write_pickles(release, {"families": {name: family(config) for name, family in FAMILIES.items()}}, "other-pickles")
    write_json(release, "members", {name: interface.instance_members(value) for name, value in objects.items()})
    for name in ("Rollout", "Checkpoint"):
        torch.save(objects[name], FOLDERS[release] / "other-pickles" / f"{name}.pt")


def write_on_one_rank(release):
    rlcore.init_distributed()
    engine = write_engine(release)
    if release == "0.1.0":
        return
    write_collector(release)
    write_pickles(release, {"usage": [engine.usage, engine.usage._asdict()]}, "other-pickles")
    updates = wire.record_updates()
    write_json(release, "weight-updates", updates)

    def describe(group):
        update = rlcore.receive_weights(group)
        described = {"weight_group": interface.instance_members(group)}
        described["receive_weights"] = interface.instance_members(update)
        dict(update)
        return described

    described, _ = wire.meet(1, describe, lambda member: member.send_update(updates["version 3"]))
    write_json(release, "results", described | {"usage": interface.instance_members(engine.usage)})
    rlcore.save_pretrained(rlcore.load_pretrained(STORED / "model"), FOLDERS[release] / "saved", max_shard_bytes=1024)


def write_checkpoints(layout, scratch):
    """Returns what each run did next."""
    rlcore.init_distributed(**training.LAYOUTS[layout])
    continued = {}
    for name, recipe in training.RECIPES.items():
        if recipe.layout != layout:
            continue
        run = training.Run(recipe)
        for _ in range(training.SAVED_STEP if run.optimizer else 0):
            run.step()
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(17 + dist.get_rank())
        run.save(scratch / name)
        if name == "lora":
            rlcore.save_adapter(run.model, FOLDERS["0.2.0"] / "adapter")
            continued["adapter"] = samples.logprobs(run.model)
        if name in training.CONTINUED:
            continued[name] = {"random": training.random_draws(), "numbers": run.go_on()}
    return continued


def write_training(release):
    with tempfile.TemporaryDirectory() as scratch:
        continued = {}
        for layout in training.LAYOUTS:
            continued |= run_ranks(2, write_checkpoints, layout, Path(scratch))[0]
        check_no_own_paths(Path(scratch))
        # Most bytes are random states, which repeat from run to run. zip would compress each file alone.
        shutil.make_archive(FOLDERS[release] / "checkpoints", "xztar", scratch)
    write_json(release, "training-continued", continued)
    config = FOLDERS[release] / "adapter/adapter_config.json"  # it names the base model by its whole path
    config.write_text(config.read_text().replace(f"{MODELS.parent}/", ""))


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
        check_no_own_paths(folder)
        shutil.make_archive(archive.with_suffix(""), "zip", folder)


def check_no_own_paths(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        for own in (ROOT, Path.home(), tempfile.gettempdir()):
            assert f"{own}/".encode() not in path.read_bytes(), f"{path} names {own}"


def main():
    release = RELEASES.get(sources_digest())
    if release is None:
        raise SystemExit(f"the library in {Path(rlcore.__file__).parent} and the examples are not those of a release")
    folder, archive = FOLDERS[release], samples.grpo_archive(release, version("megatron-core"))
    if archive.exists():
        raise SystemExit(f"the fixtures of {release} are written already")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if not folder.exists():
        folder.mkdir()
        write_interface(release)
        write_objects(release)
        if release == "0.1.0":
            write_model(STORED / "model")
        else:
            write_models()
            write_training(release)
        run_ranks(1, write_on_one_rank, release)
    write_grpo(archive)
    check_no_own_paths(folder)


if __name__ == "__main__":
    main()
