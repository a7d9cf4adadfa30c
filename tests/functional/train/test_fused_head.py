"""The fused head skips the logits of a plain output layer, and steps aside for any other."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from rlcore import LossPostProcessor, Sampling, megatron_forward_backward
from tests import tiny as t
from tests.checks import Checks
from tests.functional.training import BATCH, EXAMPLE, start
from tests.watch import Watch

SHARD_WIDTH = 51  # of the vocabulary, on each of two ranks
checks = Checks()


def start_on_two_shards(folder, wanted_when_doubled):
    model = start(folder, {"tp": 2})
    return SimpleNamespace(model=model, core=model[0].module, wanted=wanted_when_doubled)


def train(model):
    """Returns the metrics, and whether logits were made."""
    t.zero_gradients(model)
    with Watch() as watch:
        metrics = megatron_forward_backward(model, BATCH, EXAMPLE, micro_batch_size=6)
    return metrics, any(len(shape) == 3 and shape[-1] == SHARD_WIDTH for _, shape in watch.made)


def assert_trains_on_doubled_logits(run):
    metrics, made_logits = train(run.model)
    assert made_logits
    t.assert_matches(metrics, run.wanted["metrics"])
    t.assert_matches(t.whole_gradients(run.model), run.wanted["gradients"])


def assert_no_patch_is_left(core):
    assert "forward" not in vars(core.output_layer)
    assert not core.config.variable_seq_lengths


@checks.add
def a_plain_head_makes_no_logits(run):
    _, made_logits = train(run.model)
    assert not made_logits


@checks.add
def a_pre_hook_runs_without_logits(run):
    """Under `overlap_param_gather`, one of DDP's waits for the head's weight."""
    with run.core.output_layer.register_forward_pre_hook(lambda _, args: (2 * args[0], *args[1:])):
        metrics, made_logits = train(run.model)
    assert not made_logits
    t.assert_matches(metrics, run.wanted["metrics"])
    t.assert_matches(t.whole_gradients(run.model), run.wanted["gradients"])


@checks.add
def an_error_in_the_loss_leaves_the_model_as_it_was(run):
    with pytest.raises(ZeroDivisionError):
        megatron_forward_backward(run.model, BATCH, LossPostProcessor(lambda *_: 1 / 0))
    assert_no_patch_is_left(run.core)


@checks.add
def an_error_in_the_decoder_leaves_the_model_as_it_was(run):
    with run.core.decoder.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        megatron_forward_backward(run.model, BATCH, EXAMPLE)
    assert_no_patch_is_left(run.core)


class Adapter(torch.nn.Module):
    gather_output = False

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, *args, **kwargs):
        return 2 * self.layer(*args, **kwargs)[0], None


@checks.add
def an_adapter_goes_through_the_logits(run):
    layer = run.core.output_layer
    run.core.output_layer = Adapter(layer)
    assert_trains_on_doubled_logits(run)
    run.core.output_layer = layer


@checks.add
def a_forward_hook_goes_through_the_logits(run):
    with run.core.output_layer.register_forward_hook(lambda _, __, output: (2 * output[0], None)):
        assert_trains_on_doubled_logits(run)


@checks.add
def an_overridden_postprocess_goes_through_the_logits(run):
    postprocess = run.core._postprocess
    with mock.patch.object(run.core, "_postprocess", lambda **options: 2 * postprocess(**options)):
        assert_trains_on_doubled_logits(run)


@checks.add
def scaling_in_megatrons_own_code_goes_through_the_logits(run):
    """Only the token that stands in for the logits can reveal this."""
    in_megatron = {"__name__": "megatron.core.scaled", "postprocess": run.core._postprocess}
    exec("def scaled(**options): return postprocess(**options).mul_(2)", in_megatron)
    with mock.patch.object(run.core, "_postprocess", in_megatron["scaled"]):
        assert_trains_on_doubled_logits(run)


@pytest.fixture(scope="module")
def outcomes(tiny):
    return checks.run(2, start_on_two_shards, tiny(), t.expected(tiny(), BATCH, sampling=Sampling(0.5)))


@pytest.mark.parametrize("check", checks)
def test_the_fused_head(outcomes, check):
    outcomes.assert_passed(check)
