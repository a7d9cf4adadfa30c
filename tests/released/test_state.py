"""The state and folders that a release stored still load, and the work goes on as it would have."""

import json
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

import rlcore
from tests.checks import Checks
from tests.ranks import run_ranks
from tests.released import interface, samples
from tests.released.compare import assert_holds, assert_same_rollouts
from tests.released.samples import FOLDERS, MODELS, STORED, read_json, rollout_fields

SAVED = FOLDERS["0.2.0"] / "saved"
INDEX = "model.safetensors.index.json"
checks = Checks()


def restored_engine(release):
    engine = samples.make_engine(release)
    engine.load_state_dict(torch.load(FOLDERS[release] / "engine.pt"), stop=samples.stop_at_five_tokens)
    return engine


@checks.each(FOLDERS)
def an_engine_goes_on_with_the_same_requests_and_tokens(_, release):
    continued, wanted = samples.continue_engine(restored_engine(release)), read_json(release, "engine-continued")
    assert (continued["version"], continued["unfinished"]) == (wanted["version"], wanted["unfinished"])
    assert_same_rollouts(continued["drained"], wanted["drained"])
    assert_same_rollouts(continued["next"], wanted["next"])


@checks.add
def an_engine_keeps_all_of_its_state(_):
    assert_holds(restored_engine("0.2.0").state_dict()["queue"], torch.load(FOLDERS["0.2.0"] / "engine.pt")["queue"])


@checks.add
def an_engines_usage_has_the_released_fields(_):
    usage = samples.make_engine("0.2.0").usage
    interface.assert_has_members(usage, read_json("0.2.0", "results")["usage"])
    assert usage._fields == ("computed_tokens", "cache_bytes", "set_backs")  # users unpack it


@checks.add
def a_collector_goes_on_with_the_same_batches(_):
    state, wanted = torch.load(FOLDERS["0.2.0"] / "collector.pt"), read_json("0.2.0", "collector-continued")
    engine = samples.make_engine("0.2.0")
    collector = samples.make_collector(engine)
    engine.load_state_dict(state["engine"])
    collector.load_state_dict(state["collector"])
    assert type(collector.unclaimed[0]) is samples.RatedRollout

    continued = samples.continue_collector(collector, engine)
    assert (continued["aborted"], continued["evicted"]) == (wanted["aborted"], wanted["evicted"])
    for name in ("unclaimed", "batch 1", "batch 3"):
        assert_same_rollouts(continued[name], wanted[name])


@checks.add
def a_saved_model_has_the_weights_of_its_source(_):
    saved, source = (dict(rlcore.export_weights(rlcore.load_pretrained(path))) for path in (SAVED, STORED / "model"))
    torch.testing.assert_close(saved, source, rtol=0, atol=0)


@checks.add
def a_later_save_replaces_a_saved_model_and_its_tokenizer_but_not_the_users_files(_):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(SAVED, f"{scratch}/saved"))
        (folder / "vocab.txt").write_text("the user's own")
        rlcore.save_pretrained(rlcore.load_pretrained(MODELS / "qwen3_moe"), folder)  # it has no tokenizer

        index = json.loads((folder / INDEX).read_text())
        wanted = {INDEX, *index["weight_map"].values(), "config.json", "generation_config.json", "vocab.txt"}
        assert {path.name for path in folder.iterdir()} == wanted
        assert index["metadata"].keys() >= json.loads((SAVED / INDEX).read_text())["metadata"].keys()


@pytest.fixture(scope="module")
def outcomes():
    return checks.run(1, rlcore.init_distributed)


@pytest.mark.parametrize("check", checks)
def test_on_one_rank(outcomes, check):
    outcomes.assert_passed(check)


@pytest.mark.parametrize("release", FOLDERS)
def test_a_replay_buffer_loads_whole(release):
    buffer = rlcore.ReplayBuffer(max_age=2)
    buffer.load_state_dict(torch.load(FOLDERS[release] / "replay.pt"))
    assert (len(buffer), buffer.evicted) == (3, 1)

    groups, wanted = buffer.take(3, version=3), samples.make_buffer().take(3, version=3)
    assert [[rollout.request_id for rollout in group] for group in groups] == [[3, 4], [5], [1, 2]]
    for group, wanted_group in zip(groups, wanted, strict=True):
        assert list(map(rollout_fields, group)) == list(map(rollout_fields, wanted_group))


def read_metrics(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("release", FOLDERS)
def test_a_grpo_run_resumes_and_goes_on_as_the_uninterrupted_one(tmp_path, release):
    megatron = version("megatron-core")
    archive = samples.grpo_archive(release, megatron)
    if release == "0.1.0" and not archive.exists():
        pytest.skip(f"no run was stored with megatron-core {megatron}")
    shutil.unpack_archive(archive, tmp_path)
    shutil.copytree(STORED / "model", tmp_path / "model")
    metrics = tmp_path / "run/metrics.jsonl"
    earlier = [row for row in read_metrics(metrics) if row["step"] < samples.SAVED_STEPS]

    run_ranks(2, samples.run_grpo, tmp_path, samples.ALL_STEPS)

    rows = read_metrics(metrics)
    for row, wanted in zip(rows, earlier):  # a run that started over would have its own timings
        assert {name: row[name] for name in wanted} == wanted
    for row, wanted in zip(rows, read_metrics(tmp_path / "uninterrupted.jsonl"), strict=True):
        wanted.pop("seconds", None)
        assert {name: row[name] for name in wanted} == pytest.approx(wanted, abs=1e-4)
