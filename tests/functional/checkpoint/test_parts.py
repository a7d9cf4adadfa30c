"""Any subset of optimizer, scheduler and state, saved or loaded, is right or says what it lacks."""

import itertools
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import rlcore
from rlcore.checkpoint import _load
from tests import tiny as t
from tests.checks import Checks
from tests.folders import rlcore_warnings
from tests.functional.checkpoint.recipes import Recipe, Run, torch_schedule

PARTS = ("optimizer", "scheduler", "state")
SUBSETS = ["+".join(parts) for size in range(3) for parts in itertools.combinations(PARTS, size)]
checks = Checks()


def start(model_folder, scratch):
    rlcore.init_distributed()

    def new_run():
        return Run(model_folder, Recipe(schedule=torch_schedule))

    run = new_run()
    run.step()
    return SimpleNamespace(run=run, new_run=new_run, new_folder=lambda: Path(tempfile.mkdtemp(dir=scratch)))


def save(run, folder, step, subset, **options):
    parts = {"optimizer": run.optimizer, "scheduler": run.scheduler, "state": "part"}
    rlcore.save_checkpoint(
        folder, step, run.model, **{name: parts[name] for name in PARTS if name in subset}, **options
    )


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@checks.each(SUBSETS)
def a_part_does_not_replace_the_whole(job, subset):
    folder, run, resumed = job.new_folder(), job.run, job.new_run()
    run.save(folder, 5, state="whole")
    with rlcore_warnings() as warnings:
        for keep in (None, 1):
            save(run, folder, 5, subset, keep=keep)
    lacking = " and ".join(name for name in PARTS if name not in subset)
    assert warnings == [f"{folder / 'step-000005'} is kept, because the newest checkpoint has no {lacking}"]
    assert len(names(folder)) == 2
    with rlcore_warnings() as warnings:
        assert resumed.load(folder).state == "whole"
    assert len(warnings) == 1 and f"has no {lacking}, so the earlier" in warnings[0]
    assert resumed.step() == run.step()
    run.save(folder, 5, state="whole again")
    assert names(folder) == ["step-000005"]


@checks.each(SUBSETS)
def later_parts_do_not_prune_the_whole(job, subset):
    folder, run = job.new_folder(), job.run
    run.save(folder, 4, state="older")
    run.save(folder, 5, state="whole", keep=None)
    for step in (6, 7):
        save(run, folder, step, subset)
    assert names(folder) == ["step-000005", "step-000007"]
    if subset == "optimizer+scheduler":
        with rlcore_warnings() as warnings:
            assert run.load(folder) == rlcore.Checkpoint(7, None, [None])
        assert len(warnings) == 1 and "no state; the last that has one is" in warnings[0]
    else:
        with pytest.raises(ValueError, match=r"saved with no (optimizer|scheduler).*step-000005, which has one"):
            run.load(folder)
    assert run.load(folder / "step-000005").state == "whole"


@checks.each([None, 2])
def a_step_that_stays_keeps_all_its_parts(job, keep):
    folder, run = job.new_folder(), job.run
    run.save(folder, 5, state="whole")
    save(run, folder, 5, "")
    run.save(folder, 6, state="later", keep=keep)
    assert run.load(folder / "step-000005").state == "whole"


@checks.add
def a_users_file_with_a_name_like_ours_keeps_its_checkpoint(job):
    folder = job.new_folder()
    job.run.save(folder, 1)
    (folder / "step-000001/state-1.pt").write_text("mine")
    with pytest.warns(UserWarning, match=r"also holds state-1\.pt"):
        job.run.save(folder, 2)
    assert names(folder) == ["step-000001", "step-000002"]


@checks.add
def weights_alone_load_from_the_last_save_of_a_step(job):
    folder, run, reader = job.new_folder(), job.run, job.new_run()
    run.save(folder, 5)
    run.step()
    save(run, folder, 5, "")
    rlcore.load_checkpoint(folder, reader.model)
    t.assert_matches(reader.tensors(), run.tensors(), tolerance=0)


@checks.add
def a_scheduler_that_is_loaded_alone_sets_the_rate(job):
    folder, resumed = job.new_folder(), job.new_run()
    job.run.save(folder, 1)
    rlcore.load_checkpoint(folder, resumed.model, scheduler=resumed.scheduler)
    rates = [run.optimizer.param_groups[0]["lr"] for run in (resumed, job.run)]
    assert rates[0] == rates[1] < 1e-2


@checks.add
def a_scheduler_that_is_left_out_is_named(job):
    folder = job.new_folder()
    job.run.save(folder, 1)
    with rlcore_warnings() as warnings:
        rlcore.load_checkpoint(folder, job.run.model, job.run.optimizer)
    assert len(warnings) == 1 and "ExponentialLR; pass scheduler=" in warnings[0]


@checks.add
def a_step_that_is_saved_again_during_a_load_is_not_mixed(job):
    folder, reader, read_index = job.new_folder(), job.new_run(), _load.read_index
    job.run.save(folder, 1)
    job.run.step()

    def after_another_save(*args):
        job.run.save(folder, 1)
        return read_index(*args)

    with mock.patch.object(_load, "read_index", after_another_save), pytest.raises(ValueError, match="saved again"):
        reader.load(folder)


@pytest.fixture(scope="module")
def outcomes(tiny, tmp_path_factory):
    return checks.run(1, start, tiny(), tmp_path_factory.mktemp("parts"))


@pytest.mark.parametrize("check", checks)
def test_parts_of_a_checkpoint(outcomes, check):
    outcomes.assert_passed(check)
