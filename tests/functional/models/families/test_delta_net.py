"""What the suite over all families leaves open for a gated delta net: long rows, adapters and other layouts' files."""

import functools
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch

import rlcore
from tests import adapters as a
from tests import tiny as t
from tests import trees
from tests.checks import Checks
from tests.functional.settings import RECOMPUTE, SP
from tests.functional.training import EXAMPLE, start
from tests.ranks import run_ranks, same_error
from tests.watch import Watch

BATCH = trees.random_tree(5, rows=7)
# name: the family, and PEFT's targets
ADAPTERS = {
    "all": ("qwen3_5_text", "all-linear"),
    "some": ("qwen3_5_text", ["in_proj_z", "in_proj_a", "q_proj"]),
    "next": ("qwen3_next", ["in_proj_qkvz", "in_proj_ba", "out_proj", "v_proj"]),
    "phi3": ("phi3", "all-linear"),  # whose stored projections have several parts too
}

checks = Checks()


def set_up(layout, settings, folders, adapters):
    rlcore.init_distributed(**layout)

    def load(family="qwen3_5_text", **more):
        return rlcore.load_pretrained(folders[family], **settings | more)

    return SimpleNamespace(load=load, folders=folders, adapters=adapters)


@checks.add
def rows_of_several_chunks_branch_anywhere(run):
    """With a mean over tokens: at this length, the example's loss has gradients in the hundreds."""
    batch, model, loss = trees.random_tree(1, rows=6, longest=200), rlcore.wrap_ddp(run.load()), rlcore.NLLLoss()
    wanted = t.expected(run.folders["qwen3_5_text"], batch, loss)
    for max_tokens in (1000, 90):
        scores = rlcore.megatron_forward_backward(model, batch, rlcore.LogprobsPostProcessor(), max_tokens=max_tokens)
        t.assert_matches(scores, {"logprobs": wanted["tokens"]["logprobs"]})
        t.zero_gradients(model)
        rlcore.megatron_forward_backward(model, batch, rlcore.LossPostProcessor(loss), max_tokens=max_tokens)
        t.assert_matches(t.whole_gradients(model), wanted["gradients"])


@checks.each(ADAPTERS)
def adapters_train_and_merge_as_in_peft(run, name):
    family, path = ADAPTERS[name][0], run.adapters[name]
    model, wanted = run.load(family), a.expected(run.folders[family], path, BATCH)
    rlcore.load_adapter(model, path)
    merged = a.load_with_peft(run.folders[family], path).merge_and_unload().state_dict()
    exported = dict(rlcore.export_weights(model, stack_experts=True))
    t.assert_matches(exported, {name: merged[name] for name in exported}, 1e-6)

    model = rlcore.wrap_ddp(model)
    for max_tokens in (64, 12):  # as trees, and carried
        t.zero_gradients(model)
        rlcore.megatron_forward_backward(model, BATCH, EXAMPLE, max_tokens=max_tokens)
        t.assert_matches(a.whole_gradients(model), wanted["gradients"])


@checks.add
def no_layer_waits_for_the_device(run):
    def waits(layers):
        model = rlcore.wrap_ddp(run.load("qwen3_5_text", num_layers=layers))
        with Watch() as watch:
            rlcore.megatron_forward_backward(model, BATCH, EXAMPLE, max_tokens=64)
        return sum(name.startswith(("_local_scalar_dense", "nonzero", "lift_fresh")) for name in watch.ops)

    assert waits(1) == waits(3)


@checks.add
def the_plans_of_a_pass_end_with_it(run):
    model, runs = run.load(), []
    recurrence = model[0].decoder.layers[0].self_attention.core_recurrence
    recurrence.register_forward_pre_hook(lambda _, arguments: runs.append(weakref.ref(arguments[4].runs)))
    rlcore.megatron_forward_backward(model, BATCH, rlcore.LogprobsPostProcessor(), max_tokens=1000)
    gc.collect()
    assert [each() for each in runs] == [None]


@checks.add
def more_layers_than_types_are_refused(run):
    same_error(ValueError, "num_layers=6, but the model has 4", lambda: run.load(num_layers=6))


@checks.add
def a_mask_is_refused(run):
    ids = torch.zeros(1, 4, dtype=torch.int64)
    mask = torch.ones(1, 1, 4, 4, dtype=torch.bool)
    same_error(ValueError, "linear attention takes no attention_mask", lambda: run.load()[0](ids, ids, mask))


LAYOUTS = {"one": (1, {}, {}), "tp2-sp": (2, {"tp": 2}, SP | RECOMPUTE), "cp2": (2, {"cp": 2}, {})}


@pytest.fixture(scope="module")
def outcomes(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    folders = {family: tiny(family) for family, _ in ADAPTERS.values()}
    adapters = {
        name: a.save_with_peft(folders[family], root / name, target_modules=targets)
        for name, (family, targets) in ADAPTERS.items()
    }

    @functools.cache
    def of_layout(name):
        ranks, *layout = LAYOUTS[name]
        return checks.run(ranks, set_up, *layout, folders, adapters, timeout=200)

    return of_layout


@pytest.mark.parametrize("check", checks)
@pytest.mark.parametrize("layout", ["one", *(pytest.param(name, marks=pytest.mark.slow) for name in ("tp2-sp", "cp2"))])
def test_delta_net(outcomes, layout, check):
    outcomes(layout).assert_passed(check)


def step_twice(folder, checkpoints, layout, lora, resumes):
    """Returns the weights after two steps, of which a resumed run takes only the second."""
    rlcore.init_distributed(**layout)
    model = rlcore.load_pretrained(folder)
    if lora:
        rlcore.add_lora(model, rank=2, alpha=4)
    model = rlcore.wrap_ddp(model, t.ddp_config(distributed=True))
    optimizer = t.make_optimizer(model, adam_eps=1e-3)
    if resumes:
        rlcore.load_checkpoint(checkpoints, model, optimizer)
    else:
        t.train_step(model, optimizer, BATCH, max_tokens=64)
        rlcore.save_checkpoint(checkpoints, 1, model, optimizer)
    t.train_step(model, optimizer, BATCH, max_tokens=64)
    return dict(rlcore.export_weights(model))


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_a_checkpoint_resumes_on_another_layout(tiny, tmp_path, lora):
    folder = tiny("qwen3_5_text")
    wanted, _ = run_ranks(2, step_twice, folder, tmp_path, {"tp": 2}, lora, False)
    resumed, _ = run_ranks(2, step_twice, folder, tmp_path, {"pp": 2}, lora, True)
    t.assert_matches(resumed, wanted, 1e-5)


def load_on_too_many_ranks(folder):
    same_error(ValueError, "1 key heads .* not divisible by tp x cp = 2", lambda: start(folder, {"cp": 2}))


@pytest.mark.slow
def test_more_ranks_than_key_heads_are_refused(tiny):
    run_ranks(2, load_on_too_many_ranks, tiny("qwen3_5_text", linear_num_key_heads=1))
