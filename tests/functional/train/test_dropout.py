"""Scoring runs without dropout or autograd, and training in the mode that the caller set."""

import pytest
import torch

import rlcore
from tests import tiny as t
from tests.checks import Checks
from tests.functional.training import BATCH, start

checks = Checks()


def start_with_dropout(folder):
    model = start(folder, {"tp": 2}, hidden_dropout=0.5, attention_dropout=0.5)
    model[0].module.decoder.layers[0].eval()
    return model


def logprobs(model):
    return rlcore.megatron_forward_backward(model, BATCH, rlcore.LogprobsPostProcessor())["logprobs"]


def loss(model, **options):
    processor = rlcore.LossPostProcessor(rlcore.NLLLoss())
    return rlcore.megatron_forward_backward(model, BATCH, processor, **options)["loss"]


@checks.add
def scoring_restores_each_modules_mode(model):
    modes = [module.training for module in model[0].modules()]
    assert set(modes) == {False, True}
    logprobs(model)
    loss(model, forward_only=True)
    assert [module.training for module in model[0].modules()] == modes


@checks.add
def scoring_twice_gives_the_same_bits(model):
    assert torch.equal(logprobs(model), logprobs(model))


@checks.add
def scoring_makes_no_gradients(model):
    t.zero_gradients(model)
    assert not logprobs(model).requires_grad
    loss(model, forward_only=True)
    assert not any(parameter.main_grad.any() for parameter in model[0].parameters())


@checks.add
def a_validation_loss_has_no_dropout(model):
    assert loss(model, forward_only=True) == pytest.approx(-logprobs(model).sum() / t.scored(BATCH).sum())


@checks.add
def training_has_dropout(model):
    validation = loss(model, forward_only=True)
    assert abs(loss(model) - validation) > 1e-3


@pytest.fixture(scope="module")
def outcomes(tiny):
    return checks.run(2, start_with_dropout, tiny())


@pytest.mark.parametrize("check", checks)
def test_a_model_with_dropout(outcomes, check):
    outcomes.assert_passed(check)
