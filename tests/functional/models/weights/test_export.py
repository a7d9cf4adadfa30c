"""The stored tensors come out of a sharded model unchanged, one by one or into a folder."""

import itertools
import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import rlcore
from rlcore.models.weights import _planning
from tests import tiny as t
from tests.checks import Checks
from tests.ranks import same_error

exports = Checks()
EXPORT_LAYOUTS = {
    "llama": {"tp": 2, "pp": 2},
    "qwen2": {"tp": 2, "pp": 2, "vpp": 2},
    "qwen3_moe": {"tp": 2, "ep": 2, "pp": 2},
}


def load_and_save(folder, layout, path):
    """The second save replaces one that had more files."""
    rlcore.init_distributed(**layout)
    model = rlcore.load_pretrained(folder)
    rlcore.save_pretrained(model, path, max_shard_bytes=10_000)
    rlcore.save_pretrained(model, path, max_shard_bytes=50_000)
    stored = {name: x for file in Path(folder).glob("*.safetensors") for name, x in load_file(file).items()}
    return SimpleNamespace(model=model, stored=stored, path=path)


@exports.add
def each_stored_tensor_comes_out_once_and_unchanged(run):
    exported = list(rlcore.export_weights(run.model))
    assert len(exported) == len(run.stored)
    t.assert_matches(dict(exported), run.stored, 0)


@exports.each([1, 40_000, 1 << 24])
def tensors_come_layer_by_layer(run, bucket_bytes):
    with mock.patch.object(_planning, "default_bucket_bytes", return_value=bucket_bytes):
        exported = dict(rlcore.export_weights(run.model))
    t.assert_matches(exported, run.stored, 0)
    modules = [name.split(".")[2 if ".layers." in name else -2] for name in exported]
    places = [place for place, _ in itertools.groupby(modules)]
    assert places == ["embed_tokens", "0", "1", "2", "3", "norm", *["lm_head"] * ("lm_head.weight" in exported)], places


@exports.add
def exported_tensors_are_copies(run):
    for _, tensor in list(rlcore.export_weights(run.model)):
        tensor.zero_()
    t.assert_matches(dict(rlcore.export_weights(run.model)), run.stored, 0)


@exports.add
def a_failure_to_write_raises_on_every_rank(run):
    file = run.path / "config.json"
    same_error(OSError, "rank 0: .*config.json", lambda: rlcore.save_pretrained(run.model, file))


@pytest.fixture(scope="module", params=EXPORT_LAYOUTS)
def saved(request, tiny, tmp_path_factory):
    original, path = tiny(request.param), tmp_path_factory.mktemp("saved")
    outcomes = exports.run(4, load_and_save, original, EXPORT_LAYOUTS[request.param], path)
    return SimpleNamespace(original=original, path=path, outcomes=outcomes)


@pytest.mark.parametrize("check", exports)
def test_export(saved, check):
    saved.outcomes.assert_passed(check)


def test_transformers_gets_the_same_logits_from_a_saved_model(saved):
    batch = t.make_batch([9, 9])
    logits = t.aligned_logits(t.transformers_model(str(saved.path)), batch)
    assert torch.equal(logits, t.aligned_logits(t.transformers_model(saved.original), batch))


def test_saving_again_leaves_no_stale_file(saved):
    index = json.loads((saved.path / "model.safetensors.index.json").read_text())
    assert {file.name for file in saved.path.glob("*.safetensors")} == set(index["weight_map"].values())
