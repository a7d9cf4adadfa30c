"""Offload and checkpoints, with Transformer Engine's parameters and FusedAdam's state."""

import pytest
import torch

import rlcore
from rlcore._megatron import unwrap
from tests import tiny as t
from tests.gpu.cases import CASES, LOSS, cases, every_case, on_host, own_batch, train, trainable


def state_tensors(model, optimizer):
    parameters = [parameter for chunk in model for parameter in chunk.parameters()]
    adam = [item for link in optimizer.chained_optimizers for item in link.optimizer.state.items()]
    return {
        "parameters": parameters,
        "gradients": [parameter.main_grad for parameter in parameters],
        "masters": [master for master, _ in adam],
        "moments": [moment for _, moments in adam for moment in moments.values()],
    }


def bytes_left_by_offload(load):
    model, optimizer = trainable(load())
    train(model, optimizer)
    tensors = state_tensors(model, optimizer)
    rlcore.offload_after_refit(model, optimizer)
    return {kind: max(x.untyped_storage().nbytes() for x in tensors[kind]) for kind in tensors}


@every_case
def test_offload_frees_everything(run, case):
    for left in run(case, bytes_left_by_offload):
        assert left == {"parameters": 0, "gradients": 0, "masters": 0, "moments": 0}


def use_after_offload(load):
    model, optimizer = trainable(load())
    train(model, optimizer)
    tensors = state_tensors(model, optimizer)
    rlcore.offload_after_refit(model, optimizer)
    calls = [optimizer.get_grad_norm, optimizer.step, model[0].finish_grad_sync, unwrap(model[0]).decoder.state_dict]
    calls += [link.optimizer.step for link in optimizer.chained_optimizers]
    for call in calls + [tensor.norm for kind in tensors.values() for tensor in kind]:
        with pytest.raises(RuntimeError, match=r"offloaded; call .*prepare_for_training"):
            call()


@cases("dense", "moe-ep2")
def test_use_after_offload_is_refused(run, case):
    run(case, use_after_offload)


def step_on_fixed_gradients(model, optimizer):
    """Returns the weights. A GPU's backward pass is not deterministic, so its gradients could not be compared."""
    torch.manual_seed(0)
    for chunk in model:
        for parameter in chunk.parameters():
            parameter.main_grad.copy_(torch.randn(parameter.shape))
    optimizer.step()
    return on_host(rlcore.export_weights(model))


def weights_with_and_without_offload(load):
    weights = []
    for offloading in (True, False):
        model, optimizer = trainable(load())
        step_on_fixed_gradients(model, optimizer)
        if offloading:
            rlcore.offload_after_refit(model, optimizer)
            rlcore.prepare_for_training(model, optimizer)
        weights.append(step_on_fixed_gradients(model, optimizer))
    return weights


@every_case
def test_offload_changes_no_bit(run, case):
    for offloaded, resident in run(case, weights_with_and_without_offload):
        t.assert_matches(offloaded, resident, tolerance=0)


def weights_with_and_without_resuming(load, folder):
    model, optimizer = trainable(load())
    for _ in range(2):
        train(model, optimizer)
    rlcore.save_checkpoint(folder, 2, model, optimizer)
    resumed = trainable(load())
    rlcore.load_checkpoint(folder, *resumed)
    return step_on_fixed_gradients(*resumed), step_on_fixed_gradients(model, optimizer)


@cases("dense", "dense-pp2", "moe-tp2-sp", "moe-ep2")
def test_resuming_from_a_checkpoint_changes_no_bit(run, case, tmp_path):
    for resumed, uninterrupted in run(case, weights_with_and_without_resuming, tmp_path):
        t.assert_matches(resumed, uninterrupted, tolerance=0)


def weights_after_resuming_with_grouped_experts(load, folder):
    model, optimizer = trainable(load(moe_grouped_gemm=False), clip_grad=0.0)
    train(model, optimizer)
    rlcore.save_checkpoint(folder, 1, model, optimizer)
    resumed = trainable(load(), clip_grad=0.0)
    rlcore.load_checkpoint(folder, *resumed)
    weights = []
    for chunks, stepper in (resumed, (model, optimizer)):
        t.zero_gradients(chunks)
        stepper.step()  # on its momentum
        weights.append(on_host(rlcore.export_weights(chunks)))
    return weights


@cases("moe")
def test_state_of_separate_experts_loads_into_grouped_ones(run, case, tmp_path):
    for grouped, separate in run(case, weights_after_resuming_with_grouped_experts, tmp_path):
        t.assert_matches(grouped, separate, tolerance=0)


def weights_after_a_step_on_momentum(load, folder, saves):
    model = rlcore.wrap_ddp(load(), t.ddp_config(distributed=saves))
    optimizer = rlcore.make_optimizer(model, lr=1e-2)
    if saves:
        for _ in range(2):
            rlcore.megatron_forward_backward(model, own_batch(), LOSS, max_tokens=48)
            assert rlcore.optimizer_step(model, optimizer)["updated"]
        rlcore.save_checkpoint(folder, 2, model, optimizer)
    else:
        rlcore.load_checkpoint(folder, model, optimizer)
    rlcore.optimizer_step(model, optimizer)
    return on_host(rlcore.export_weights(model))


def test_fused_adams_state_loads_on_another_layout(run, tmp_path):
    wanted, _ = run(CASES["moe-ep2"], weights_after_a_step_on_momentum, tmp_path, True)
    for weights in run(CASES["moe-tp2-sp"], weights_after_a_step_on_momentum, tmp_path, False):
        t.assert_matches(weights, wanted, tolerance=0)
