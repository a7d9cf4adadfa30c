"""How gradients are scaled, accumulated over calls and handed to the optimizer."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import rlcore
from rlcore import megatron_forward_backward
from tests import tiny as t
from tests.checks import Checks
from tests.functional.settings import OVERLAP
from tests.functional.training import BATCH, EXAMPLE, start
from tests.ranks import run_ranks, same_error


def weighted_value(scores, batch, totals):
    """With the value head's bias as w: the token mean of w * x."""
    return (scores.values * batch["x"]).sum() / totals.tokens, {}


def check_token_mean(folder, layout):
    rlcore.init_distributed(**layout)
    batch = {
        "input_ids": torch.ones(2, 4, dtype=torch.int64),
        "input_lengths": torch.tensor([2, 4]),
        "x": torch.tensor([[0.0, 4, 0, 0], [0, 1, 1, 1]]),
    }
    own = t.take(batch, t.own_rows(2))
    processor = rlcore.ValueLossPostProcessor(weighted_value)
    for per_token in (False, True):
        critic = rlcore.load_pretrained(folder, head="value", calculate_per_token_loss=per_token)
        model = rlcore.wrap_ddp(critic)
        for size in (1, 2):
            t.zero_gradients(model)
            megatron_forward_backward(model, own, processor, micro_batch_size=size)
            assert t.whole_gradients(model)["score.bias"].item() == pytest.approx(1.75)


@pytest.mark.parametrize(("ranks", "layout"), [(1, {}), (2, {}), (2, {"cp": 2})], ids=["one", "dp2", "cp2"])
def test_a_token_mean_has_no_stray_factor(tiny, ranks, layout):
    run_ranks(ranks, check_token_mean, tiny(), layout)


accumulation = Checks()
SYNCS = {
    "reduced_in_the_last_call": [False, False, True],
    "reduced_in_every_call": [True, True, True],
    "reduced_in_the_last_two_calls": [False, True, True],
}


def start_with_three_parts(folder, layout, ddp, wanted):
    model = start(folder, layout, ddp)
    own = t.own_rows(6)
    parts = [t.take(BATCH, rows) for rows in (own[:1], own[1:2], own[2:])]
    return SimpleNamespace(model=model, parts=parts, wanted=wanted)


def trimmed(batch):
    width = int(batch["input_lengths"].max())
    return {name: x[:, :width] if x.ndim > 1 else x for name, x in batch.items()}


@accumulation.each(SYNCS)
def calls_add_up_to_the_whole_batch(run, syncs):
    t.zero_gradients(run.model)
    totals, loss = rlcore.count_totals(run.parts), 0
    for part, sync in zip(run.parts, SYNCS[syncs], strict=True):
        loss += megatron_forward_backward(run.model, part, EXAMPLE, totals=totals, sync_grads=sync)["loss"]
    assert loss == pytest.approx(run.wanted["metrics"]["loss"], abs=1e-4)
    t.assert_matches(t.whole_gradients(run.model), run.wanted["gradients"])


@accumulation.add
def an_unreduced_call_on_reduced_gradients_is_refused(run):
    def call(sync):
        megatron_forward_backward(run.model, run.parts[0], EXAMPLE, sync_grads=sync)

    t.zero_gradients(run.model)
    call(sync=True)
    same_error(ValueError, "zero_grad_buffer", lambda: call(sync=False))


@accumulation.add
def ready_cut_microbatches_get_a_scaled_gradient_and_unscaled_metrics(run):
    t.zero_gradients(run.model)
    with mock.patch.object(run.model[0].config, "grad_scale_func", lambda loss: 8 * loss):
        metrics = megatron_forward_backward(run.model, list(map(trimmed, run.parts)), EXAMPLE)
    t.assert_matches(metrics, run.wanted["metrics"])
    unscaled = {name: x / 8 for name, x in t.whole_gradients(run.model).items()}
    t.assert_matches(unscaled, run.wanted["gradients"])


@accumulation.add
def a_call_leaves_the_config_as_it_was(run):
    t.zero_gradients(run.model)
    megatron_forward_backward(run.model, run.parts[0], EXAMPLE)
    assert run.model[0].config.finalize_model_grads_func is None
    assert not run.model[0].config.variable_seq_lengths


@pytest.fixture(scope="module", params=[({"pp": 2}, {}), ({"pp": 2, "vpp": 2}, OVERLAP)], ids=["plain", "overlap"])
def accumulated(request, tiny):
    layout, ddp = request.param
    return accumulation.run(4, start_with_three_parts, tiny(), layout, ddp, t.expected(tiny(), BATCH))


@pytest.mark.parametrize("check", accumulation)
def test_accumulation(accumulated, check):
    accumulated.assert_passed(check)


def take_optimizer_steps(folder, layout, ddp):
    model = start(folder, layout, ddp)
    optimizer = t.make_optimizer(model, adam_eps=1e-2)
    own = t.take(BATCH, t.own_rows(6))
    losses = []
    for _ in range(3):
        t.zero_gradients(model)
        losses.append(megatron_forward_backward(model, own, EXAMPLE)["loss"])
        # Scoring here must not make Megatron skip the next gather.
        megatron_forward_backward(model, own, rlcore.LogprobsPostProcessor())
        optimizer.step()
    return losses, dict(rlcore.export_weights(model))


def test_overlapped_optimizer_steps_equal_one_process(tiny):
    folder = tiny("qwen2")  # untied, so the fused head must itself trigger the gather of its weight
    ((wanted_losses, wanted_weights),) = run_ranks(1, take_optimizer_steps, folder, {}, {})
    assert wanted_losses[2] < wanted_losses[0]
    for losses, weights in run_ranks(4, take_optimizer_steps, folder, {"tp": 2}, OVERLAP):
        assert losses == pytest.approx(wanted_losses, abs=1e-4)
        t.assert_matches(weights, wanted_weights)
