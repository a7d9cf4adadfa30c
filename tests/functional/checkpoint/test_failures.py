"""What goes wrong around a checkpoint raises on every rank, and costs neither the model nor the last whole one."""

import json
import math
import pickle
import resource
import shutil
import sys
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist

import rlcore
from rlcore._files import StagedFolder
from rlcore._megatron import unwrap
from rlcore._megatron.step import loss_scalers
from rlcore.checkpoint import _manifest, _tensors
from tests import tiny as t
from tests.checks import Checks
from tests.functional.checkpoint.recipes import Recipe, Run, megatron_schedule, torch_schedule
from tests.ranks import run_ranks, same_error
from tests.released.samples import STORED

checks = Checks()
FIRST = "step-000001"


def on_first_rank(action):
    dist.barrier()
    result = [action() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(result)
    return result[0]


def start(folder, scratch):
    """`job.copy()` is a new folder with a checkpoint of step 1. The run itself has moved on."""
    rlcore.init_distributed()
    run = Run(folder)

    def new_folder():
        return Path(on_first_rank(lambda: tempfile.mkdtemp(dir=scratch))) / "run"

    def copy():
        target = new_folder()
        return on_first_rank(lambda: shutil.copytree(original, target))

    original = new_folder()
    run.step()
    run.save(original, 1, state=dist.get_rank())
    run.step()
    return SimpleNamespace(run=run, model_folder=folder, new_folder=new_folder, copy=copy, rank=dist.get_rank())


def names(folder):
    return on_first_rank(lambda: sorted(path.name for path in folder.iterdir()))


def assert_refused(run, folder, pattern):
    weights, files = run.tensors(), sorted(folder.rglob("*"))
    same_error(ValueError, pattern, lambda: run.load(folder))
    t.assert_matches(run.tensors(), weights, tolerance=0)
    assert sorted(folder.rglob("*")) == files


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {"flipped": flip_a_bit, "cut": lambda path: path.write_bytes(path.read_bytes()[:-1]), "gone": Path.unlink}


@checks.each(DAMAGE)
def a_damaged_file_is_named(job, how):
    for name in ("checkpoint.json", "tensors-1.bin", "tensors-0.json", "rank-1.pt", "state-1.pt"):
        path = job.copy() / FIRST / name
        on_first_rank(lambda path=path: DAMAGE[how](path))
        assert_refused(job.run, path.parent.parent, f"{name} is damaged")


OTHER_MODELS = {
    "layernorm_epsilon is 1e-06 there, but 0.1 here": {"layernorm_epsilon": 0.1},
    "activation_func is silu there, but gelu here": {"activation_func": torch.nn.functional.gelu},
    "it lacks the model's output_layer.bias": {"head": "value"},
    "params_dtype is torch.float32 there": {"dtype": torch.bfloat16},
}


@checks.each(OTHER_MODELS)
def another_model_neither_loads_nor_replaces_it(job, pattern):
    other, folder = Run(job.model_folder, Recipe(load=OTHER_MODELS[pattern])), job.copy()
    assert_refused(other, folder, f"{FIRST} is another model's checkpoint: {pattern}")
    same_error(ValueError, pattern, lambda: other.save(folder, 2))
    assert names(folder) == [FIRST]


@checks.add
def a_path_to_one_step_must_exist_and_takes_no_save(job):
    folder = job.copy()
    same_error(OSError, "no checkpoint .*step-000009", lambda: job.run.load(folder / "step-000009"))
    same_error(ValueError, "is one checkpoint", lambda: job.run.save(folder / FIRST, 2))
    on_first_rank((folder / FIRST / "megatron").mkdir)  # a user's folder, so the first save stays
    with warnings.catch_warnings(action="ignore"):
        job.run.save(folder, 1, state="second")
    assert rlcore.load_checkpoint(folder / FIRST, None).states == ["second"] * 2
    assert names(folder) == [FIRST, f"{FIRST}.1"]


@checks.add
def a_load_that_fails_midway_leaves_a_model_that_refuses(job):
    run, folder = Run(job.model_folder), job.copy()
    with mock.patch.object(_tensors.Blocks, "fill", side_effect=OSError("the disk is gone")):
        same_error(OSError, "the disk is gone", lambda: run.load(folder))
    same_error(RuntimeError, "half loaded", run.step)
    run.load(folder)
    run.step()


@checks.add
def weights_alone_are_refused_where_master_weights_would_undo_them(job):
    run, folder = Run(job.model_folder, Recipe(load={"dtype": torch.bfloat16})), job.new_folder()
    run.save(folder, 1)
    same_error(ValueError, "would undo this load", lambda: rlcore.load_checkpoint(folder, run.model))


@checks.add
def adapters_on_one_side_only_are_named(job):
    adapted, plain, folder = rlcore.load_pretrained(job.model_folder), job.copy(), job.new_folder()
    adapted[0].decoder.layers[1].adapter = torch.nn.Linear(2, 2, bias=False)
    same_error(ValueError, "lacks the model's .*adapter.weight; both", lambda: rlcore.load_checkpoint(plain, adapted))
    rlcore.save_checkpoint(folder, 0, adapted)
    assert_refused(job.run, folder, "it has decoder.layers.1.adapter.weight, which the model lacks")


@checks.add
def what_was_not_saved_is_not_made_up(job):
    folder, run = job.new_folder(), job.run
    assert run.load(folder) is None
    rlcore.save_checkpoint(folder, 1, run.model)
    assert_refused(run, folder, "saved with no optimizer")
    rlcore.save_checkpoint(folder, 1, run.model, run.optimizer)
    assert_refused(run, folder, "saved with no scheduler")
    partly = Run(job.model_folder, Recipe(trains="linear_proj"))
    partly.step()
    partly.save(folder, 1)
    assert_refused(run, folder, "trains now, but was frozen then")
    assert_refused(Run(job.model_folder, Recipe(schedule=torch_schedule)), folder, "scheduler is ExponentialLR, but")
    partly.scheduler.lr_decay_steps = 9
    assert_refused(partly, folder, "another schedule")


@checks.add
def a_newer_format_is_refused(job):
    path = job.copy() / FIRST / "checkpoint.json"
    on_first_rank(lambda: path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 3})))
    assert_refused(job.run, path.parent.parent, "has format 3")


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.mkdir, (self.path,)


@checks.add
def no_code_runs_from_a_file_even_with_the_right_checksum(job):
    folder = job.copy()

    def plant():
        manifest = _manifest.read_manifest(folder / FIRST)
        torch.save(MakesAFolder(folder / "ran"), folder / FIRST / "state-0.pt")
        content = (folder / FIRST / "state-0.pt").read_bytes()
        manifest["files"]["state-0.pt"] = StagedFolder(folder / FIRST).write("state-0.pt", [content])
        _manifest.write_manifest(StagedFolder(folder / FIRST), manifest)

    on_first_rank(plant)
    assert_refused(job.run, folder, "state-0.pt is damaged: it does not load as plain data")


@checks.add
def the_released_format_runs_no_code_and_shows_damage(job):
    archive, folder = STORED / f"grpo-megatron-{version('megatron-core')}.zip", job.new_folder()
    on_first_rank(
        lambda: shutil.unpack_archive(archive if archive.exists() else min(STORED.glob("*.zip")), folder.parent)
    )
    files, run = folder / "step-000003/megatron", Run(STORED / "model", Recipe(schedule=None))
    assert_refused(Run(job.model_folder, Recipe(schedule=None)), folder, "another model's")
    assert_refused(Run(STORED / "model", Recipe(ddp={}, schedule=None)), folder, "only into a distributed Adam")
    on_first_rank(lambda: (files / "__1_0.distcp").write_bytes((files / "__1_0.distcp").read_bytes()[:99]))
    assert_refused(run, folder, "__1_0.distcp is damaged")
    on_first_rank(lambda: (files / ".metadata").write_bytes(pickle.dumps(MakesAFolder(folder / "ran"))))
    assert_refused(run, folder, ".metadata is damaged")


@checks.add
def a_full_disk_on_one_rank_leaves_the_last_checkpoint(job):
    folder, limits = job.copy(), resource.getrlimit(resource.RLIMIT_FSIZE)
    if job.rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"rank 1: cannot write .*tensors-1.bin"):
            job.run.save(folder, 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert names(folder) == [FIRST]
    assert job.run.load(folder).state == job.rank


@checks.each([1, 2])
def a_kill_before_any_file_operation_leaves_a_whole_checkpoint(job, step):
    """A copy of the folder is what a kill at that moment would leave."""
    folder, copies, watching = job.copy(), [], [job.rank == 0]

    def take_copy(event, details):
        changes = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir") or (event == "open" and details[1] == "w")
        if changes and watching[0]:
            watching[0] = False
            copies.append(shutil.copytree(folder, folder.with_name(f"copy{len(copies)}")))
            watching[0] = True

    sys.addaudithook(take_copy)
    job.run.save(folder, step, state="new")
    watching[0] = False
    copies = on_first_rank(lambda: copies)
    states = [job.run.load(copy).states[0] for copy in copies]
    assert states[0] == 0 and states[-1] == "new" and states == sorted(states, key=lambda state: state == "new")
    for copy in copies[states.index("new") - 1 :][:3]:
        job.run.save(copy, 3, state="third")
        assert names(copy) == ["step-000003"]


@checks.add
def keep_deletes_only_our_own_older_checkpoints(job):
    folder = job.copy()
    on_first_rank(lambda: [(folder / name).mkdir() for name in ("step-000000", "partial", f"{FIRST}/exported")])
    for step in (2, 3, 4, 4):
        job.run.save(folder, step, keep=2, state=step)
    assert names(folder) == ["partial", "step-000000", FIRST, "step-000003", "step-000004"]
    same_error(ValueError, "step-000004 is later than step 3", lambda: job.run.save(folder, 3))
    assert job.run.load(folder / "step-000003").state == 3
    assert rlcore.load_checkpoint(folder, None).states == [4, 4]


@checks.add
def bad_arguments_on_one_rank_raise_on_all(job):
    folder, run, rank = job.copy(), job.run, job.rank
    same_error(TypeError, "rank 1: state must hold only", lambda: run.save(folder, 2, state=[0, numpy.ones(1)][rank]))
    same_error(ValueError, "step is 2 on rank 0, but 3", lambda: run.save(folder, 2 + rank))
    same_error(ValueError, "rank 1: keep must be at least 1", lambda: run.save(folder, 2, keep=1 - rank))
    same_error(ValueError, "rank 1: .* one folder", lambda: run.save(folder / ("other" * rank), 2))
    same_error(ValueError, "newest checkpoint is", lambda: run.load(folder / ("other" * rank)))
    bare = rlcore.load_pretrained(job.model_folder)
    same_error(ValueError, "belongs to another model", lambda: rlcore.save_checkpoint(folder, 2, bare, run.optimizer))
    same_error(ValueError, "wrap_ddp first", lambda: rlcore.make_optimizer(bare, lr=1.0))
    same_error(ValueError, "bf16=True, but the model", lambda: rlcore.make_optimizer(run.model, lr=1.0, bf16=True))
    same_error(ValueError, "lr is 1 on rank 0, but 2", lambda: rlcore.make_optimizer(run.model, lr=1 + rank))
    assert names(folder) == [FIRST]


@checks.add
def offloaded_state_is_refused_and_loaded_state_can_be_offloaded(job):
    folder, run = job.copy(), Run(job.model_folder)
    run.load(folder)
    run.save(folder, 2)
    for offload, what in ((rlcore.offload_before_refit, "optimizer"), (rlcore.offload_after_refit, "model")):
        offload(run.model, run.optimizer)
        same_error(RuntimeError, f"{what} is offloaded", lambda: run.save(folder, 3))
        same_error(RuntimeError, f"{what} is offloaded", lambda: run.load(folder))
    assert {parameter.untyped_storage().nbytes() for parameter in run.model[0].parameters()} == {0}


@checks.add
def a_checkpoint_from_before_the_first_step_clears_the_moments(job):
    folder, run = job.new_folder(), Run(job.model_folder)
    run.save(folder, 0)
    wanted = run.step(), run.step()
    run.load(folder)
    assert (run.step(), run.step()) == wanted


@checks.add
def another_learning_rate_brings_a_warning(job):
    run = Run(job.model_folder, Recipe(optimizer={"lr": 0.5}, schedule=None))
    with pytest.warns(UserWarning, match="made with lr=0.5, but goes on with the checkpoint's"):
        run.load(job.copy())


@checks.add
def a_schedule_goes_on_with_the_new_optimizers_rate_as_its_peak(job):
    def run_with(lr, **schedule):
        recipe = Recipe(optimizer={"lr": lr}, schedule=lambda made: rlcore.make_scheduler(made, **schedule))
        return Run(job.model_folder, recipe)

    folder, first, resumed = job.new_folder(), run_with(1e-2, total_steps=4, decay="linear"), run_with(1e-3)
    first.step()
    first.save(folder, 1)
    resumed.load(folder)
    for rate in (0.75e-3, 0.5e-3):
        assert all(group["lr"] == pytest.approx(rate) for group in resumed.optimizer.param_groups)
        resumed.step()


@checks.add
def a_step_equals_torchs_adamw(job):
    run = Run(job.model_folder, Recipe(ddp={}, schedule=None))
    parameters = list(unwrap(run.model[0]).parameters())
    copies = [parameter.detach().double() for parameter in parameters]
    groups = [{"params": [copy], "weight_decay": 0.1 * (copy.ndim > 1)} for copy in copies]
    reference = torch.optim.AdamW(groups, lr=1e-2, eps=1e-3)
    run.backward()
    for copy, parameter in zip(copies, parameters):
        copy.grad = parameter.main_grad.double()
    norm = float(torch.nn.utils.clip_grad_norm_(copies, 1.0))
    reference.step()
    assert rlcore.optimizer_step(run.model, run.optimizer) == {"grad_norm": pytest.approx(norm, 1e-5), "updated": True}
    t.assert_matches(dict(enumerate(parameters)), dict(enumerate(copies)), tolerance=1e-6)
    assert not any(parameter.main_grad.any() for parameter in parameters)


@checks.add
def a_nan_gradient_on_one_rank_changes_nothing(job):
    run = job.run
    weights, steps = run.tensors(), run.scheduler.num_steps
    for parameter in run.model[0].parameters() if job.rank else ():
        parameter.main_grad.fill_(math.nan)
    assert rlcore.optimizer_step(run.model, run.optimizer, run.scheduler)["updated"] is False
    t.assert_matches(run.tensors(), weights, tolerance=0)
    assert run.scheduler.num_steps == steps
    assert run.step()["updated"]


@pytest.fixture(scope="module")
def outcomes(tiny, tmp_path_factory):
    return checks.run(2, start, tiny(), tmp_path_factory.mktemp("runs"))


@pytest.mark.parametrize("check", checks)
def test_training_state(outcomes, check):
    outcomes.assert_passed(check)


def overflow_in_the_experts(folder):
    rlcore.init_distributed(ep=2)
    run = Run(folder, Recipe(load={"dtype": torch.float16}, optimizer={"initial_loss_scale": 8.0, "hysteresis": 1}))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(run.optimizer.chained_optimizers[0].optimizer, 0.5)
    same_error(ValueError, "experts have another", lambda: rlcore.optimizer_step(run.model, run.optimizer, scheduler))
    run.model[0].expert_parallel_buffers[0].grad_data.fill_(math.inf)
    result = rlcore.optimizer_step(run.model, run.optimizer, megatron_schedule(run.optimizer))
    return result, [float(scaler.scale) for scaler in loss_scalers(run.optimizer)]


@pytest.mark.slow
def test_an_overflow_in_the_experts_lowers_every_loss_scale(tiny):
    for outcome in run_ranks(2, overflow_in_the_experts, tiny("qwen3_moe")):
        assert outcome == ({"grad_norm": math.inf, "updated": False}, [4.0, 4.0])


def one_model_for_each_rank(folder, scratch):
    """Only rank 1 saves and loads, so a wait for the whole world would hang."""
    from megatron.core.process_groups_config import ProcessGroupCollection

    rlcore.init_distributed()
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    (model,) = rlcore.load_pretrained(folder)
    model.pg_collection = ProcessGroupCollection.use_mpu_process_groups()
    model.pg_collection.dp = model.pg_collection.dp_cp = model.pg_collection.expt_dp = alone
    wrapped = rlcore.wrap_ddp(model)
    optimizer = rlcore.make_optimizer(wrapped, lr=1e-2)
    if dist.get_rank() == 1:
        rlcore.optimizer_step(wrapped, optimizer)
        rlcore.save_checkpoint(scratch, 1, wrapped, optimizer, state="mine")
        return rlcore.load_checkpoint(scratch, wrapped, optimizer)


@pytest.mark.slow
def test_a_model_with_its_own_groups_waits_for_no_other_rank(tiny, tmp_path):
    assert run_ranks(2, one_model_for_each_rank, tiny(), tmp_path)[1] == rlcore.Checkpoint(1, "mine", ["mine"])
