"""The state that rlcore 0.1.0 stored still loads, and the work goes on as it would have."""

import json
import shutil
from importlib.metadata import version

import pytest
import torch

import rlcore
from tests.ranks import run_ranks
from tests.released import samples
from tests.released.samples import STORED, rollout_fields

CONTINUED = json.loads((STORED / "engine-continued.json").read_text())


def continue_engine():
    rlcore.init_distributed()
    engine = samples.make_engine(rlcore.load_pretrained(STORED / "model"))
    engine.load_state_dict(torch.load(STORED / "engine.pt"))
    continued = {"version": engine.version, "unfinished": engine.unfinished}
    continued["drained"] = list(map(rollout_fields, engine.drain()))
    continued["next"] = list(map(rollout_fields, engine.generate([[6]], n=2)))
    return continued


@pytest.fixture(scope="module")
def continued():
    return run_ranks(1, continue_engine)[0]


def assert_same_rollouts(got, wanted):
    assert len(got) == len(wanted) > 0
    by_id = {rollout["request_id"]: rollout for rollout in got}
    for rollout in wanted:
        assert by_id[rollout["request_id"]] == rollout | {"logprobs": pytest.approx(rollout["logprobs"], abs=1e-4)}


def test_an_engine_gets_its_version_and_requests_back(continued):
    assert continued["version"] == CONTINUED["version"]
    assert continued["unfinished"] == CONTINUED["unfinished"]


def test_requests_in_flight_go_on_with_the_same_tokens(continued):
    assert_same_rollouts(continued["drained"], CONTINUED["drained"])


def test_later_requests_get_the_same_ids_and_tokens(continued):
    assert_same_rollouts(continued["next"], CONTINUED["next"])


def test_a_replay_buffer_loads_whole():
    buffer = rlcore.ReplayBuffer(max_age=2)
    buffer.load_state_dict(torch.load(STORED / "replay.pt"))
    assert (len(buffer), buffer.evicted) == (3, 1)

    groups, wanted = buffer.take(3, version=3), samples.make_buffer().take(3, version=3)
    assert [[rollout.request_id for rollout in group] for group in groups] == [[3, 4], [5], [1, 2]]
    for group, wanted_group in zip(groups, wanted, strict=True):
        assert list(map(rollout_fields, group)) == list(map(rollout_fields, wanted_group))


def read_metrics(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_grpo_run_resumes_and_goes_on_as_the_uninterrupted_one(tmp_path):
    # Megatron's own format changes: 0.21 names the optimizer's tensors differently, and writes no common.pt.
    megatron = version("megatron-core")
    archive = STORED / f"grpo-megatron-{megatron}.zip"
    if not archive.exists():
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
