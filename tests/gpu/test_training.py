import pytest
import torch

import rlcore
from tests import tiny as t
from tests.gpu.cases import (
    FUSIONS,
    LOSS,
    assert_as_accurate,
    cases,
    every_case,
    on_host,
    own_batch,
    references,
    train,
    trainable,
)

CUTS = {"packed": {"max_tokens": 48}, "padded": {"micro_batch_size": 3}}


def gradients(load, cut, overrides):
    model = rlcore.wrap_ddp(load(**overrides))
    rlcore.megatron_forward_backward(model, own_batch(), LOSS, **cut)
    return on_host(t.whole_gradients(model))


def check_gradients(run, checkpoint, case, cut, **overrides):
    exact, rounded = references(checkpoint(case.family))
    for actual in run(case, gradients, cut, overrides):
        assert_as_accurate(actual, exact["gradients"], rounded["gradients"])


@every_case
@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_gradients_are_as_accurate_as_transformers(run, checkpoint, case, cut):
    check_gradients(run, checkpoint, case, cut)


@cases("moe-tp2-sp")
def test_so_are_gradients_without_fusions(run, checkpoint, case):
    check_gradients(run, checkpoint, case, CUTS["packed"], **dict.fromkeys(FUSIONS, False))


@cases("moe-tp2-sp")
def test_so_are_gradients_with_recompute(run, checkpoint, case):
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    check_gradients(run, checkpoint, case, CUTS["packed"], **recompute)


@cases("moe-ep2")
def test_float32_gradients_equal_transformers(run, checkpoint, case):
    """Wherever Transformer Engine is installed, Megatron's routers use its products, also in float32."""
    exact, _ = references(checkpoint(case.family))
    for actual in run(case, gradients, CUTS["packed"], {"dtype": torch.float32}):
        t.assert_matches(actual, exact["gradients"])


def reported_and_true_norm(load):
    model, optimizer = trainable(load(), clip_grad=1e9)  # clipping would scale the gradients in place
    reported = train(model, optimizer)["grad_norm"]
    true = torch.cat([x.flatten() for x in t.whole_gradients(model).values()]).double().norm()
    return float(reported), float(true)


@every_case
def test_the_gradient_norm_counts_each_weight_once(run, case):
    """Under TP, Megatron 0.16 drops the grouped experts of all but one rank, unless rlcore marks them."""
    for reported, true in run(case, reported_and_true_norm):
        assert reported == pytest.approx(true, rel=1e-5)


def optimizer_classes(load):
    _, optimizer = trainable(load())
    return {f"{kind.__module__}.{kind.__name__}" for kind in (type(x.optimizer) for x in optimizer.chained_optimizers)}


@cases("moe-ep2")
@pytest.mark.needs_te
def test_the_optimizer_is_fused_adam(run, case):
    for classes in run(case, optimizer_classes):
        assert classes == {"transformer_engine.pytorch.optimizers.fused_adam.FusedAdam"}


def weights_by_megatron_and_by_torch(load):
    """After three clipped steps, in which torch's Adam is given the same gradients."""
    model, optimizer = trainable(load(), lr=1e-2, clip_grad=0.1)
    masters = {name: weight.float().cpu() for name, weight in rlcore.export_weights(model)}
    adam = torch.optim.Adam(masters.values(), lr=1e-2)
    for _ in range(3):
        t.zero_gradients(model)
        rlcore.megatron_forward_backward(model, own_batch(), LOSS, max_tokens=48)
        for name, gradient in on_host(t.whole_gradients(model)).items():
            masters[name].grad = gradient
        torch.nn.utils.clip_grad_norm_(masters.values(), 0.1)
        adam.step()
        optimizer.step()
    return on_host(rlcore.export_weights(model)), {name: master.bfloat16() for name, master in masters.items()}


@every_case
def test_fused_adam_steps_as_torch_does(run, case):
    for actual, wanted in run(case, weights_by_megatron_and_by_torch):
        # The float32 masters differ by their own rounding, which can tip a weight into the next bfloat16.
        torch.testing.assert_close(actual, wanted, rtol=2**-7, atol=1e-6)
