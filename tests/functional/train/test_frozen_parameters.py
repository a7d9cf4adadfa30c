"""Models of which only a part trains."""

from types import SimpleNamespace

import pytest
import torch.distributed as dist

import rlcore
from rlcore import megatron_forward_backward
from tests import tiny as t
from tests.checks import Checks
from tests.functional.settings import RECOMPUTE, SELECTIVE
from tests.functional.training import BATCH, EXAMPLE
from tests.ranks import same_error

# name: whether a parameter trains by its name in Megatron, by its name in transformers, and Megatron's settings
PARTS = {
    "all_but_the_embedding": (lambda name: "embedding" not in name, lambda name: "embed" not in name, RECOMPUTE),
    "only_the_embedding": (lambda name: "embedding" in name, lambda name: "embed" in name, RECOMPUTE),
    "only_the_mlps": (lambda name: ".mlp." in name, lambda name: ".mlp." in name, SELECTIVE),
}

# Two stages of two TP ranks, with a tied embedding.
checks = Checks()


def start(folder, wanted):
    rlcore.init_distributed(tp=2, pp=2)
    return SimpleNamespace(load=lambda **settings: rlcore.load_pretrained(folder, **settings), wanted=wanted)


def train(model):
    return megatron_forward_backward(model, BATCH, EXAMPLE, max_tokens=32)


@checks.each(PARTS)
def what_trains_gets_transformers_gradient(run, part):
    trains, trains_in_transformers, settings = PARTS[part]
    model = run.load(sequence_parallel=True, **settings)
    for name, parameter in model[0].named_parameters():
        parameter.requires_grad_(trains(name))
    model = rlcore.wrap_ddp(model)
    train(model)
    for parameter in model[0].parameters():
        if not parameter.requires_grad:
            assert parameter.grad is None
            parameter.main_grad = parameter * 0
    wanted = {name: x * trains_in_transformers(name) for name, x in run.wanted["gradients"].items()}
    t.assert_matches(t.whole_gradients(model), wanted)


@checks.add
def one_frozen_copy_of_a_tied_embedding_is_refused(run):
    model = rlcore.wrap_ddp(run.load())
    if model[0].module.pre_process:
        model[0].module.embedding.requires_grad_(False)
    same_error(ValueError, "requires_grad of the tied embedding", lambda: train(model))


@checks.add
def freezing_on_one_rank_is_refused(run):
    model = run.load()
    model[0].decoder.layers[0].mlp.requires_grad_(dist.get_rank() != 3)
    model = rlcore.wrap_ddp(model)
    same_error(ValueError, "parameters that train on stage 1", lambda: train(model))


@checks.add
def unfreezing_after_wrapping_is_refused(run):
    model = run.load()
    mlp = model[0].decoder.layers[0].mlp.requires_grad_(False)
    model = rlcore.wrap_ddp(model)
    mlp.requires_grad_(True)
    same_error(ValueError, "linear_fc1.weight trains, but DDP .* before wrap_ddp", lambda: train(model))


@checks.add
def freezing_after_wrapping_is_refused_under_overlap(run):
    model = rlcore.wrap_ddp(run.load(), t.ddp_config(overlap=True))
    model[0].module.decoder.layers[0].mlp.requires_grad_(False)
    same_error(ValueError, "linear_fc1.weight is frozen", lambda: train(model))


@checks.add
def wrapping_twice_on_one_rank_is_refused(run):
    bare = run.load()
    wrapped = rlcore.wrap_ddp(bare)
    same_error(ValueError, "rank 1: .* already", lambda: rlcore.wrap_ddp(wrapped if dist.get_rank() == 1 else bare))


@checks.add
def ddp_settings_that_differ_within_a_stage_are_refused(run):
    model, config = run.load(), t.ddp_config(distributed=dist.get_rank() == 1)
    same_error(ValueError, "use_distributed_optimizer of stage 0", lambda: rlcore.wrap_ddp(model, config))


@pytest.fixture(scope="module")
def outcomes(tiny):
    return checks.run(4, start, tiny(), t.expected(tiny(), BATCH))


@pytest.mark.parametrize("check", checks)
def test_frozen_parameters(outcomes, check):
    outcomes.assert_passed(check)
