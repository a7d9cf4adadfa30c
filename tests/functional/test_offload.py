import itertools

import pytest
import torch

import rlcore
from rlcore import (
    memory_report,
    offload_after_refit,
    offload_before_refit,
    prepare_for_lp_inference,
    prepare_for_training,
)
from tests import tiny as t
from tests.ranks import run_ranks, same_error

BATCH = t.make_batch([13, 5, 9, 7])
LOSS = rlcore.LossPostProcessor(t.example_loss, entropy=True)


def resident(model, optimizer):
    """Whether parameters and buffers, gradients and optimizer state have storage, without asking rlcore."""
    parameters = [x for chunk in model for x in chunk.parameters()]
    states = [x["exp_avg"] for link in optimizer.chained_optimizers for x in link.optimizer.state.values()]
    kinds = [[*parameters, model[0].module.extra], [x.main_grad for x in parameters], states]
    sizes = [{x.untyped_storage().nbytes() > 0 for x in kind} for kind in kinds]
    assert all(len(size) == 1 for size in sizes)
    assert [size == {True} for size in sizes] == [
        kind["device"] > 0 for kind in memory_report(model, optimizer).values()
    ]
    return [size.pop() for size in sizes]


def check_cycles(folder, layout, dtype, ddp):
    rlcore.init_distributed(**layout)
    own, weights = t.take(BATCH, t.own_rows(4)), []
    for offloading in (False, True):
        model = rlcore.wrap_ddp(rlcore.load_pretrained(folder, dtype=dtype), t.ddp_config(**ddp))
        model[0].module.register_buffer("extra", torch.arange(3.0))
        optimizer = t.make_optimizer(model)
        t.train_step(model, optimizer, own)
        if offloading:
            before = memory_report(model, optimizer)
            for call, wanted in zip([offload_before_refit, offload_after_refit] * 2, [True, False, False, False]):
                call(model, optimizer)
                assert resident(model, optimizer) == [wanted, False, False]
            assert [kind["host"] for kind in memory_report(model, optimizer).values()] == [
                kind["device"] for kind in before.values()
            ]
            same_error(
                RuntimeError,
                "prepare_for_lp_inference",
                lambda m=model: rlcore.megatron_forward_backward(m, own, rlcore.LogprobsPostProcessor()),
            )
            same_error(RuntimeError, "prepare_for_lp_inference", lambda m=model: rlcore.export_weights(m))
            prepare_for_lp_inference(model)
            assert resident(model, optimizer) == [True, False, False]
            rlcore.megatron_forward_backward(model, own, rlcore.LogprobsPostProcessor())
            same_error(
                RuntimeError, "prepare_for_training", lambda m=model: rlcore.megatron_forward_backward(m, own, LOSS)
            )
            for call in (model[0].zero_grad_buffer, optimizer.step, optimizer.state_dict):
                same_error(RuntimeError, "prepare_for_training", call)
            calls = [
                offload_before_refit,
                offload_after_refit,
                prepare_for_training,
                lambda m, _: prepare_for_lp_inference(m),
            ]
            for call in itertools.chain(*itertools.product(calls, repeat=2)):
                call(model, optimizer)
            prepare_for_training(model, optimizer)
            assert resident(model, optimizer) == [True, True, True] and model[0].module.extra.tolist() == [0, 1, 2]

        t.zero_gradients(model)
        rlcore.megatron_forward_backward(model, own, LOSS, sync_grads=False)
        if offloading:
            offload_after_refit(model, optimizer)
            prepare_for_training(model, optimizer)
        rlcore.megatron_forward_backward(model, t.take(own, [0]), LOSS)
        optimizer.step()
        weights.append(dict(rlcore.export_weights(model)))
    t.assert_matches(*weights, tolerance=0)

    offload_before_refit(model, optimizer, grads="discard")
    assert memory_report(model)["gradients"]["host"] == 0
    prepare_for_training(model, optimizer)
    assert not any(x.main_grad.any() for x in model[0].parameters())
    offload_before_refit(model)
    assert memory_report(model)["gradients"]["host"] == 0  # zeros are not copied
    same_error(RuntimeError, "prepare_for_training", optimizer.step)


@pytest.mark.parametrize(
    ("family", "layout", "dtype", "ddp"),
    [
        ("llama", {"pp": 2, "vpp": 2}, torch.float32, {}),
        ("qwen2", {}, torch.float32, {"distributed": True, "overlap": True}),
        ("qwen3_moe", {"ep": 2}, torch.bfloat16, {"distributed": True}),
        ("qwen3_moe", {"ep": 2}, torch.bfloat16, {}),
    ],
)
def test_offloading_changes_no_bit(tiny, family, layout, dtype, ddp):
    run_ranks(2, check_cycles, tiny(family), layout, dtype, ddp)


def check_unwrapped(folder):
    rlcore.init_distributed()
    (model,) = rlcore.load_pretrained(folder, head="value")
    processor = rlcore.ValueLossPostProcessor(rlcore.ClippedValueLoss(None))
    rlcore.megatron_forward_backward(model, BATCH | {"returns": torch.ones(4)}, processor)
    tensors = [x for parameter in model.parameters() for x in (parameter, parameter.grad)]
    copies = [x.clone() for x in tensors]
    offload_after_refit(model)
    assert not any(x.untyped_storage().nbytes() for x in tensors)
    with pytest.raises(RuntimeError, match="offloaded"):
        model(BATCH["input_ids"], None, None)
    prepare_for_training(model)
    assert all(map(torch.equal, tensors, copies))


def test_an_unwrapped_value_model(tiny):
    run_ranks(1, check_unwrapped, tiny())
