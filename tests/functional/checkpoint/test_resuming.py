"""A run that is saved and loaded goes on as the uninterrupted one does, on its own layout or on another."""

import random

import numpy
import pytest
import torch

import rlcore
from rlcore._megatron import ModelView
from tests import tiny as t
from tests.functional.checkpoint.recipes import Recipe, Run, offloading, torch_schedule
from tests.functional.settings import OVERLAP
from tests.ranks import run_ranks

DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1}
EXPERT_BIAS = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}


SCALING = {"initial_loss_scale": 2.0**22, "loss_scale_window": 2, "hysteresis": 1}
RECIPES = {
    "dropout": Recipe(load=DROPOUT, ddp=OVERLAP, schedule=torch_schedule),
    "critic": Recipe(load={"head": "value", "dtype": torch.bfloat16}, ddp={}),
    "scaling": Recipe("qwen2", {"dtype": torch.float16}, optimizer=SCALING | {"initial_loss_scale": 2.0**17}),
    "last_norm": Recipe(trains="final_layernorm", ddp={}),
    "last_norm_sharded": Recipe(load={"dtype": torch.float16}, optimizer={"loss_scale": 8.0}, trains="final_layernorm"),
    "sgd": Recipe(ddp={}, optimizer={"optimizer": "sgd"}, schedule=None),
    "offloaded_norm": Recipe(optimizer=offloading(1.0), trains="final_layernorm"),  # some ranks have nothing to train
    "offloaded_scaling": Recipe(
        "qwen2", {"dtype": torch.float16}, optimizer=offloading(0.5) | SCALING | {"initial_loss_scale": 2.0**17}
    ),
    "experts": Recipe("qwen3_moe", EXPERT_BIAS | DROPOUT | {"dtype": torch.bfloat16}),
    "experts_scaling": Recipe("qwen3_moe", {"dtype": torch.float16}, {}, SCALING | {"initial_loss_scale": 2.0**17}),
}


def interrupted_and_not(folders, layout, names, scratch):
    rlcore.init_distributed(**layout)
    results = {}
    for name in names:
        recipe = RECIPES[name]

        def go_on(run):
            steps = [run.step() for _ in range(3)]
            run.backward()  # gathers the weights, under overlap_param_gather
            draws = [random.random(), numpy.random.rand(), float(torch.rand(()))]
            return steps, float(run.optimizer.get_loss_scale()), draws, run.tensors()

        first = Run(folders[recipe.family], recipe)
        before = [first.step() for _ in range(3)]
        first.save(scratch / name, 3)
        wanted = go_on(first)
        fresh = Run(folders[recipe.family], recipe)
        assert fresh.load(scratch / name).step == 3
        results[name] = before, wanted, go_on(fresh)
    return results


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("ranks", "layout", "names"),
    [
        (2, {"pp": 2}, "critic last_norm last_norm_sharded"),
        (2, {"ep": 1}, "dropout scaling"),
        pytest.param(2, {"ep": 2}, "experts experts_scaling", marks=slow),
        pytest.param(4, {"tp": 2}, "dropout critic sgd experts last_norm_sharded", marks=slow),
        pytest.param(4, {"pp": 2, "vpp": 2}, "dropout scaling offloaded_norm offloaded_scaling", marks=slow),
    ],
    ids=str,
)
def test_a_resumed_run_repeats_every_bit(tiny, tmp_path, ranks, layout, names):
    folders = {RECIPES[name].family: tiny(RECIPES[name].family) for name in names.split()}
    for results in run_ranks(ranks, interrupted_and_not, folders, layout, names.split(), tmp_path):
        for name, (before, (*wanted, wanted_tensors), (*got, tensors)) in results.items():
            assert got == wanted, name
            t.assert_matches(tensors, wanted_tensors, tolerance=0)
            updates = [step["updated"] for step in before + wanted[0]]
            assert any(updates[3:]), name
            assert all(updates) != ("scaling" in name), (name, updates)


def two_more_steps(folder, layout, recipe, scratch, saves):
    rlcore.init_distributed(**layout)
    run = Run(folder, recipe)
    view = ModelView(run.model)
    if saves:
        run.step(), run.step()
        run.save(scratch, 2, state={"replica": view.dp.rank()})
        loaded = None
    else:
        unseeded = torch.get_rng_state()
        loaded = run.load(scratch)
        assert not torch.get_rng_state().equal(unseeded)
    norms = [run.step()["grad_norm"] for _ in range(2)]
    return norms, dict(rlcore.export_weights(run.model)), loaded, (view.dp.rank(), view.dp.size())


PLAIN = {"ddp": {}}
# The family, then the ranks, layout and recipe that save, then those that load.
MOVES = {
    "tp2-pp2vpp2": ("llama", (2, {"tp": 2}, {}), (2, {"pp": 2, "vpp": 2}, PLAIN)),
    "ep2-tp2": ("qwen3_moe", (2, {"ep": 2}, {"ddp": OVERLAP}), (2, {"tp": 2}, {})),
    "pp2-dp3": ("qwen3", (2, {"pp": 2}, PLAIN), (3, {}, {"ddp": OVERLAP})),
    "dp3-tp2cp2": ("qwen2", (3, {}, {}), (4, {"tp": 2, "cp": 2}, {})),
    "tp2pp2-ep4": ("qwen3_moe", (4, {"tp": 2, "pp": 2}, {}), (4, {"ep": 4}, {})),
    "tp2ep2-one": ("qwen3_moe", (4, {"tp": 2, "ep": 2}, {}), (1, {}, PLAIN)),
    "offloaded": (
        "qwen3_moe",
        (2, {"ep": 2}, {"optimizer": offloading(1.0)}),
        (2, {"pp": 2}, {"optimizer": offloading(0.5)}),
    ),
    "critic": ("qwen2", (2, {"tp": 2}, {"load": {"head": "value"}}), (4, {"pp": 2}, {"load": {"head": "value"}})),
}


@pytest.mark.parametrize("move", [pytest.param(name, marks=[slow] * (index > 1)) for index, name in enumerate(MOVES)])
def test_another_layout_takes_the_same_next_step(tiny, tmp_path, move):
    family, *sides = MOVES[move]
    savers, loaders = (
        run_ranks(ranks, two_more_steps, tiny(family), layout, Recipe(**recipe), tmp_path, saves)
        for (ranks, layout, recipe), saves in zip(sides, (True, False))
    )
    wanted_norms, wanted_weights, _, (_, replicas_then) = savers[0]
    for norms, weights, loaded, (replica, replicas) in loaders:
        assert norms == pytest.approx(wanted_norms, rel=1e-4)
        t.assert_matches(weights, wanted_weights)
        assert loaded.states == [{"replica": index} for index in range(replicas_then)]
        assert loaded.state == ({"replica": replica} if replicas == replicas_then else None)
