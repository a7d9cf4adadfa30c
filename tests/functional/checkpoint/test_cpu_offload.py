"""`optimizer_cpu_offload` in CPU mode, on two replicas. tests/gpu/test_optimizers.py has it beside FusedAdam."""

import functools
import itertools
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import rlcore
from rlcore._megatron import ModelView, unwrap
from tests import tiny as t
from tests.checks import Checks
from tests.functional.checkpoint.recipes import Recipe, Run, offloading
from tests.functional.settings import OVERLAP
from tests.ranks import same_error

BF16 = {"dtype": torch.bfloat16}
RECIPES = {
    "float32": Recipe(optimizer=offloading(0.5)),
    "verl": Recipe(load=BF16, ddp=OVERLAP, optimizer=offloading(0.5, overlap_cpu_optimizer_d2h_h2d=True)),
    # Megatron 0.16 then has master weights of its own as well.
    "alone": Recipe(load=BF16, optimizer={"optimizer_cpu_offload": True, "optimizer_offload_fraction": 1.0}),
}
checks = Checks()


def start(folder, scratch):
    rlcore.init_distributed()
    return SimpleNamespace(folder=folder, scratch=scratch)


def weights_of(run):
    return {name: weight.clone() for name, weight in rlcore.export_weights(run.model)}


def step_on_noise(run, seed):
    """Returns the gradients, which all replicas share. It costs no forward pass."""
    torch.manual_seed(seed)
    for parameter in run.model[0].parameters():
        parameter.main_grad.normal_()
    gradients = [parameter.main_grad.clone() for parameter in run.model[0].parameters()]
    assert rlcore.optimizer_step(run.model, run.optimizer, run.scheduler)["updated"]
    rlcore.prepare_for_lp_inference(run.model)  # gathers the weights
    return gradients


@checks.each(RECIPES)
def steps_equal_torchs_adamw_also_after_new_weights(job, name):
    run = Run(job.folder, Recipe(**vars(RECIPES[name]) | {"schedule": None}))
    halved = {name: weight / 2 for name, weight in weights_of(run).items()}
    same_error(ValueError, "master weights; pass", lambda: rlcore.load_weights(run.model, halved))
    rlcore.load_weights(run.model, halved, optimizer=run.optimizer)
    parameters = list(run.model[0].parameters())
    copies = [parameter.detach().double() for parameter in parameters]
    groups = [{"params": [copy], "weight_decay": 0.1 * (copy.ndim > 1)} for copy in copies]
    reference = torch.optim.AdamW(groups, lr=1e-2, eps=1e-3)
    for seed in range(2):
        for copy, gradient in zip(copies, step_on_noise(run, seed)):
            copy.grad = gradient.double()
        torch.nn.utils.clip_grad_norm_(copies, 1.0)
        reference.step()
    for parameter, copy in zip(parameters, copies):
        torch.testing.assert_close(parameter.double(), copy, atol=1e-6, rtol=torch.finfo(parameter.dtype).eps / 2)


@checks.each(RECIPES)
def offloading_and_resuming_change_no_bit(job, name):
    def go_on(run):
        metrics = run.step()
        step_on_noise(run, 1)
        return metrics, weights_of(run)

    first, folder = Run(job.folder, RECIPES[name]), job.scratch / name
    first.save(folder, 0, keep=None)
    step_on_noise(first, 0)
    first.save(folder, 1, keep=None)
    wanted, wanted_weights = go_on(first)

    fresh = Run(job.folder, RECIPES[name])
    fresh.load(folder)
    rlcore.offload_after_refit(fresh.model, fresh.optimizer)
    same_error(RuntimeError, "offloaded", fresh.optimizer.step)
    rlcore.prepare_for_training(fresh.model, fresh.optimizer)
    first.load(folder / "step-000000")  # from before there were moments
    step_on_noise(first, 0)
    for run in (fresh, first):
        metrics, weights = go_on(run)
        assert metrics == wanted
        t.assert_matches(weights, wanted_weights, tolerance=0)


@checks.add
def state_moves_to_the_plain_optimizer_and_back(job):
    runs = [Run(job.folder, recipe) for recipe in (RECIPES["float32"], Recipe(ddp={}), Recipe(optimizer=offloading(1)))]
    for step, (saver, loader) in enumerate(itertools.pairwise(runs)):
        step_on_noise(saver, step)
        saver.save(job.scratch / "moved", step)
        loader.load(job.scratch / "moved")
        for run in (saver, loader):
            step_on_noise(run, 2)
        t.assert_matches(weights_of(loader), weights_of(saver), tolerance=1e-6)


@checks.each([0.5, 1.0])
def the_report_tells_the_host_from_the_device(job, fraction):
    run = Run(job.folder, Recipe(load=BF16, optimizer=offloading(fraction)))
    report = functools.partial(rlcore.memory_report, run.model, run.optimizer)
    shards = [shard for group in run.optimizer.param_groups for shard in group["params"]]
    size, largest = sum(map(torch.numel, shards)), max(map(torch.numel, shards))
    masters = report()["optimizer"]
    assert masters["host"] + masters["device"] == 4 * size
    assert 0 <= masters["host"] / 4 - fraction * size < largest
    step_on_noise(run, 0)
    before = report()
    for place in ("host", "device"):  # with two moments, and a count for each shard
        assert 0 <= before["optimizer"][place] - 3 * masters[place] <= 4 * len(shards)
    assert before["gradients"]["reserved"] == masters["host"]

    rlcore.offload_before_refit(run.model, run.optimizer)
    everything = before["optimizer"]["host"] + before["optimizer"]["device"]
    assert report()["optimizer"] == {"device": 0, "host": everything, "reserved": 0}
    rlcore.prepare_for_training(run.model, run.optimizer)
    assert report()["optimizer"]["reserved"] == before["optimizer"]["device"]  # no copy of what the host had


@checks.add
def an_engine_learns_of_a_step_with_one_look_at_the_weights(job):
    run = Run(job.folder, RECIPES["verl"])
    weights = ModelView(run.model).weights
    weights.watch_optimizers(run.model)
    core, changes = unwrap(run.model[0]), weights.changes
    with mock.patch.object(core, "parameters", wraps=core.parameters) as looks:
        run.optimizer.optimizer.step()  # of one optimizer for each weight on the host
    assert (weights.changes, looks.call_count) == (changes + 1, 1)


@checks.add
def wrap_ddp_shards_the_optimizer_on_request(job):
    def optimizer_bytes(*config, **options):
        model = rlcore.wrap_ddp(rlcore.load_pretrained(job.folder, **BF16), *config, **options)
        assert {parameter.main_grad.dtype for parameter in model[0].parameters()} == {torch.float32}
        own = torch.tensor(rlcore.memory_report(model, rlcore.make_optimizer(model, lr=1.0))["optimizer"]["device"])
        torch.distributed.all_reduce(own)
        return int(own)

    config = t.ddp_config()
    assert optimizer_bytes() == 2 * optimizer_bytes(shard_optimizer=True)
    assert optimizer_bytes() == 2 * optimizer_bytes(config, shard_optimizer=True)
    assert not config.use_distributed_optimizer
    model, differs = rlcore.load_pretrained(job.folder), torch.distributed.get_rank() == 1
    same_error(ValueError, "use_distributed_optimizer", lambda: rlcore.wrap_ddp(model, shard_optimizer=differs))
    same_error(TypeError, "shard_optimizer must be a bool", lambda: rlcore.wrap_ddp(model, shard_optimizer="no"))


@checks.add
def make_optimizer_tells_at_once_what_will_not_work(job):
    unsharded = rlcore.wrap_ddp(rlcore.load_pretrained(job.folder, **BF16))
    for name in ("optimizer_cpu_offload", "use_precision_aware_optimizer"):
        make = functools.partial(rlcore.make_optimizer, unsharded, lr=1.0, **{name: True})
        same_error(ValueError, f"{name} needs .*shard_optimizer=True", make)

    model = rlcore.wrap_ddp(rlcore.load_pretrained(job.folder), shard_optimizer=True)
    with warnings.catch_warnings(action="error"):
        rlcore.make_optimizer(model, lr=1.0, **offloading(1.0))
    with pytest.warns(UserWarning, match="moves nothing to the host"):
        rlcore.make_optimizer(model, lr=1.0, optimizer_cpu_offload=True)
    with pytest.warns(UserWarning, match="moves nothing to the host"):
        rlcore.make_optimizer(model, lr=1.0, optimizer_offload_fraction=1.0)
    with pytest.warns(UserWarning, match="50 is not from 0 to 1"):
        rlcore.make_optimizer(model, lr=1.0, **offloading(50))
    with mock.patch.object(model[0].config, "fp8", "hybrid"), pytest.warns(UserWarning, match="refuse .* FP8"):
        rlcore.make_optimizer(model, lr=1.0)
    layer = unwrap(model[0]).decoder.layers[0].mlp.linear_fc1
    with mock.patch.object(layer, "get_extra_state", lambda: {"scale": 1.0}):
        with pytest.warns(UserWarning, match="save_checkpoint will refuse this run: .* extra state"):
            optimizer = rlcore.make_optimizer(model, lr=1.0)
        same_error(ValueError, "extra state", lambda: rlcore.save_checkpoint(job.scratch / "no", 1, model, optimizer))


@pytest.fixture(scope="module")
def outcomes(tiny, tmp_path_factory):
    return checks.run(2, start, tiny(), tmp_path_factory.mktemp("offloading"))


@pytest.mark.parametrize("check", checks)
def test_an_optimizer_on_the_host(outcomes, check):
    outcomes.assert_passed(check)
