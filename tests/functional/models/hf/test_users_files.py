"""A save deletes or replaces only what rlcore wrote, and what it writes reaches the disk."""

import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import rlcore
from rlcore._files import StagedFolder
from tests import adapters as a
from tests import folders as f
from tests import tiny as t
from tests.checks import Checks
from tests.functional.weights import stored_in

ASIDE = "replaced-by-rlcore"
checks = Checks()


def start(folders, scratch):
    rlcore.init_distributed()

    def copy(name):
        return Path(shutil.copytree(folders[name], Path(tempfile.mkdtemp(dir=scratch), "copy")))

    return SimpleNamespace(folders=folders, copy=copy, new_path=lambda: Path(tempfile.mkdtemp(dir=scratch), "new"))


def aside(folder):
    return folder.with_name(f"{folder.name}.{ASIDE}")


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@checks.add
def files_beside_the_model_stay(run):
    model, out = rlcore.load_pretrained(run.folders["llama"]), run.new_path()
    rlcore.save_pretrained(model, out, max_shard_bytes=20_000)
    own = ["model-ema.safetensors", "model-00099.safetensors", ".incomplete/notes", "model-1-of-2.safetensors"]
    for name in own:
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text(name)
    with f.rlcore_warnings() as warnings:
        rlcore.save_pretrained(model, out)
    assert not warnings and all((out / name).read_text() == name for name in own)
    assert {file.name for file in out.glob("model-000*")} == {"model-00001.safetensors", "model-00099.safetensors"}


@checks.each(["llama", "qwen2"])
def a_model_that_transformers_saved_is_set_aside(run, family):
    """In one file, and in shards."""
    out = run.copy(family)
    before, model = contents(out), rlcore.load_pretrained(out)
    next(model[0].parameters()).data *= 2
    with f.rlcore_warnings() as warnings:
        for _ in range(2):
            rlcore.save_pretrained(model, out)
    after = contents(out)
    assert len(warnings) == 1 and ASIDE in warnings[0]
    assert all(content in (after.get(name), contents(aside(out)).get(name)) for name, content in before.items())
    assert not list(out.parent.glob(f"*{ASIDE}-*"))
    f.assert_close(f.scores_in_rlcore(model), f.scores_in_transformers(out)[0])


@checks.add
def a_copied_file_that_the_user_has_changed_is_kept_once(run):
    model, out = rlcore.load_pretrained(run.folders["llama"]), run.new_path()
    for text in ('{"top_k": 1}', '{"top_k": 1}', '{"top_k": 2}'):
        rlcore.save_pretrained(model, out)
        (out / "generation_config.json").write_text(text)
    rlcore.save_pretrained(model, out)
    kept = [file.read_text() for file in sorted(out.parent.glob(f"*{ASIDE}*/*"))]
    assert sorted(kept) == ['{"top_k": 1}', '{"top_k": 2}']


@checks.add
def files_stay_within_a_folder_whose_parent_cannot_be_written(run):
    out = run.copy("llama")
    before = (out / "model.safetensors").read_bytes()
    with mock.patch("os.access", return_value=False):
        rlcore.save_pretrained(rlcore.load_pretrained(run.folders["llama"]), out)
    assert (out / ASIDE / "model.safetensors").read_bytes() == before


@checks.add
def an_index_cannot_name_a_file_outside_its_folder(run):
    out = run.new_path()
    out.mkdir()
    (out.parent / "other.safetensors").write_text("mine")
    (out / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    rlcore.save_pretrained(rlcore.load_pretrained(run.folders["llama"]), out)
    assert (out.parent / "other.safetensors").read_text() == "mine"


@checks.add
def an_adapter_that_peft_saved_is_set_aside(run):
    model, out = rlcore.load_pretrained(run.folders["llama"]), run.copy("adapter")
    before = contents(out)
    rlcore.load_adapter(model, out)
    with f.rlcore_warnings() as warnings:
        for _ in range(2):
            rlcore.save_adapter(model, out)
    assert len(warnings) == 1 and not list(out.parent.glob(f"*{ASIDE}-*"))
    assert contents(aside(out)) | {"README.md": (out / "README.md").read_bytes()} == before


@checks.each(["model-00001.safetensors", "adapter_model.safetensors", "adapter_config.json"])
def a_file_that_the_user_put_in_place_of_ours_is_set_aside(run, name):
    model, out = rlcore.load_pretrained(run.folders["llama"]), run.new_path()
    rlcore.add_lora(model, rank=2, alpha=2)
    save = rlcore.save_adapter if "adapter" in name else rlcore.save_pretrained
    save(model, out)
    (out / name).write_text("mine")
    save(model, out)
    assert (aside(out) / name).read_text() == "mine"


@checks.add
def every_file_is_synced_before_it_gets_its_name(run):
    synced, fsync, out = set(), os.fsync, run.new_path()

    def note(descriptor):
        name = Path(os.readlink(f"/proc/self/fd/{descriptor}")).name
        assert not (out / name).exists()
        synced.add(name)
        fsync(descriptor)

    with mock.patch("os.fsync", note):
        rlcore.save_pretrained(rlcore.load_pretrained(run.folders["llama"]), out, max_shard_bytes=50_000)
    assert synced == {out.name, *contents(out)}


@checks.add
def an_interrupt_between_the_two_models_leaves_the_new_one_whole(run):
    model, out = rlcore.load_pretrained(run.folders["llama"]), run.new_path()
    rlcore.save_pretrained(model, out)
    with mock.patch.object(Path, "replace", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        rlcore.save_pretrained(model, out)
    with mock.patch.object(StagedFolder, "write_json", side_effect=OSError), pytest.raises(OSError):
        rlcore.save_pretrained(model, out)
    (hidden,) = out.glob(".model.*")
    t.assert_matches(stored_in(hidden), stored_in(run.folders["llama"]), 0)
    rlcore.save_pretrained(model, out)
    assert not list(out.glob(".*"))


@pytest.fixture(scope="module")
def outcomes(tiny, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("users-files")
    folders = {"llama": tiny(), "qwen2": tiny("qwen2"), "adapter": a.save_with_peft(tiny(), scratch / "adapter")}
    return checks.run(1, start, folders, scratch)


@pytest.mark.parametrize("check", checks)
def test_users_files(outcomes, check):
    outcomes.assert_passed(check)
