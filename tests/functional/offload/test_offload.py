"""Offloading frees what it says, refuses what needs the freed memory, and changes no bit."""

import copy
import io
import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import rlcore
from rlcore import (
    megatron_forward_backward,
    memory_report,
    offload_after_refit,
    offload_before_refit,
    prepare_for_lp_inference,
    prepare_for_training,
)
from rlcore._megatron import unwrap
from tests import tiny as t
from tests.checks import Checks
from tests.ranks import same_error

BATCH = t.make_batch([13, 5, 9, 7])
LOSS = rlcore.LossPostProcessor(t.example_loss, entropy=True)
LOGPROBS = rlcore.LogprobsPostProcessor()
EVERYTHING = {"parameters", "gradients", "optimizer"}

# name: family, layout, dtype, DDP settings
SET_UPS = {
    "pp2-vpp2": ("llama", {"pp": 2, "vpp": 2}, torch.float32, {}),
    "overlap": ("qwen2", {}, torch.float32, {"distributed": True, "overlap": True}),
    "ep2-bf16-distributed": ("qwen3_moe", {"ep": 2}, torch.bfloat16, {"distributed": True}),
    "ep2-bf16": ("qwen3_moe", {"ep": 2}, torch.bfloat16, {}),
}
checks = Checks()


def start(folder, layout, dtype, ddp):
    """Returns a function that makes a model and its optimizer, one step into training."""
    rlcore.init_distributed(**layout)

    def trained():
        model = rlcore.wrap_ddp(rlcore.load_pretrained(folder, dtype=dtype), t.ddp_config(**ddp))
        model[0].module.register_buffer("extra", torch.arange(3.0))
        optimizer = t.make_optimizer(model)
        t.train_step(model, optimizer, own_batch())
        return model, optimizer

    return trained


def own_batch():
    return t.take(BATCH, t.own_rows(4))


def resident(model, optimizer):
    """The kinds of tensors that have storage. Each kind is all there or all gone, and `memory_report` agrees."""
    parameters = [x for chunk in model for x in chunk.parameters()]
    states = [state for link in optimizer.chained_optimizers for state in link.optimizer.state.values()]
    kinds = {
        "parameters": [*parameters, model[0].module.extra],
        "gradients": [x.main_grad for x in parameters],
        "optimizer": [state["exp_avg"] for state in states],
    }
    report = memory_report(model, optimizer)
    assert report.keys() == kinds.keys()
    for kind, tensors in kinds.items():
        assert {x.untyped_storage().nbytes() > 0 for x in tensors} == {report[kind]["device"] > 0}, kind
    return {kind for kind in kinds if report[kind]["device"] > 0}


def move_in_every_order(model, optimizer):
    moves = [
        lambda: offload_before_refit(model, optimizer),
        lambda: offload_after_refit(model, optimizer),
        lambda: prepare_for_training(model, optimizer),
        lambda: prepare_for_lp_inference(model),
    ]
    for first, second in itertools.product(moves, repeat=2):
        first()
        second()


@checks.add
def before_a_refit_only_parameters_stay(trained):
    model, optimizer = trained()
    offload_before_refit(model, optimizer)
    assert resident(model, optimizer) == {"parameters"}


@checks.add
def after_a_refit_nothing_stays_and_further_offloads_bring_nothing_back(trained):
    model, optimizer = trained()
    offload_before_refit(model, optimizer)
    for offload in (offload_after_refit, offload_before_refit, offload_after_refit):
        offload(model, optimizer)
        assert resident(model, optimizer) == set()


@checks.add
def the_host_holds_what_the_device_held(trained):
    model, optimizer = trained()
    before = memory_report(model, optimizer)
    for offload in [offload_before_refit, offload_after_refit] * 2:
        offload(model, optimizer)
    after = memory_report(model, optimizer)
    assert {kind: after[kind]["host"] for kind in after} == {kind: before[kind]["device"] for kind in before}


@checks.add
def offloaded_parameters_refuse_scoring_and_export(trained):
    model, optimizer = trained()
    offload_after_refit(model, optimizer)
    for call in (lambda: megatron_forward_backward(model, own_batch(), LOGPROBS), lambda: rlcore.export_weights(model)):
        same_error(RuntimeError, "prepare_for_lp_inference", call)


@checks.add
def scoring_brings_back_only_the_parameters(trained):
    model, optimizer = trained()
    offload_after_refit(model, optimizer)
    prepare_for_lp_inference(model)
    assert resident(model, optimizer) == {"parameters"}
    megatron_forward_backward(model, own_batch(), LOGPROBS)


@checks.add
def a_model_prepared_for_scoring_refuses_training(trained):
    model, optimizer = trained()
    offload_after_refit(model, optimizer)
    prepare_for_lp_inference(model)
    same_error(RuntimeError, "prepare_for_training", lambda: megatron_forward_backward(model, own_batch(), LOSS))
    for call in (model[0].zero_grad_buffer, optimizer.step, optimizer.state_dict):
        same_error(RuntimeError, "prepare_for_training", call)


@checks.add
def everything_comes_back_after_moves_in_any_order(trained):
    model, optimizer = trained()
    move_in_every_order(model, optimizer)
    prepare_for_training(model, optimizer)
    assert resident(model, optimizer) == EVERYTHING
    assert model[0].module.extra.tolist() == [0, 1, 2]


@checks.add
def offloading_between_and_within_steps_changes_no_bit(trained):
    def second_step(offloading):
        model, optimizer = trained()
        if offloading:
            offload_after_refit(model, optimizer)
            prepare_for_lp_inference(model)
            megatron_forward_backward(model, own_batch(), LOGPROBS)
            move_in_every_order(model, optimizer)
            prepare_for_training(model, optimizer)
        t.zero_gradients(model)
        megatron_forward_backward(model, own_batch(), LOSS, sync_grads=False)
        if offloading:
            offload_after_refit(model, optimizer)
            prepare_for_training(model, optimizer)
        megatron_forward_backward(model, t.take(own_batch(), [0]), LOSS)
        optimizer.step()
        return dict(rlcore.export_weights(model))

    t.assert_matches(second_step(offloading=False), second_step(offloading=True), tolerance=0)


@checks.add
def discarded_gradients_take_no_host_memory_and_come_back_as_zeros(trained):
    model, optimizer = trained()
    offload_before_refit(model, optimizer, grads="discard")
    assert memory_report(model)["gradients"]["host"] == 0
    prepare_for_training(model, optimizer)
    assert not any(x.main_grad.any() for x in model[0].parameters())


@checks.add
def gradients_that_are_zero_are_not_copied(trained):
    model, _ = trained()
    t.zero_gradients(model)
    offload_before_refit(model)
    assert memory_report(model)["gradients"]["host"] == 0


@checks.add
def an_optimizer_refuses_to_step_when_only_its_model_is_offloaded(trained):
    model, optimizer = trained()
    offload_before_refit(model, optimizer)  # after which rlcore knows the optimizer
    prepare_for_training(model, optimizer)
    offload_before_refit(model)
    same_error(RuntimeError, "prepare_for_training", optimizer.step)


def tensors_within(owners):
    """Found by attributes and containers, which is not how rlcore finds them."""
    seen, pending = {}, list(owners)
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, dict):
            pending += [*item.keys(), *item.values()]
        elif isinstance(item, list | tuple | set):
            pending += item
        if type(item).__module__.startswith(("megatron", "rlcore", "torch.nn", "torch.optim")):
            pending += getattr(item, "__dict__", {}).values()
        if isinstance(item, torch.Tensor) and item.is_leaf:
            pending.append(item.grad)
    return [item for item in seen.values() if isinstance(item, torch.Tensor)]


def describe(tensor):
    return tensor.shape, tensor.dtype, tensor.device, tensor.numel(), tensor.data.nbytes, tensor.requires_grad


@checks.each(["model_and_optimizer", "model_alone"])
def every_emptied_tensor_refuses_and_then_is_as_before(trained, case):
    model, optimizer = trained()
    prepare_for_lp_inference(model)  # gathers the weights, as the offload would
    tensors = tensors_within([model, optimizer])
    before = [(type(x), describe(x), x.detach().clone()) for x in tensors]
    printed = str(model)
    offload_after_refit(model, None if case == "model_alone" else optimizer)
    emptied = [x for x in tensors if x.numel() and not x.untyped_storage().nbytes()]
    assert len(emptied) > 2 * len(list(model[0].parameters()))
    for tensor in emptied:
        assert "offloaded" in repr(tensor)
        for use in (torch.sum, lambda x: x.data.zero_()):
            with pytest.raises(RuntimeError, match=r"offloaded; call .*prepare_for_training"):
                use(tensor)
    assert str(model) == printed
    assert list(map(describe, tensors)) == [description for _, description, _ in before]
    prepare_for_training(model, optimizer)
    assert all(type(x) is kind and torch.equal(x, values) for x, (kind, _, values) in zip(tensors, before))


@checks.add
def refused_calls_leave_no_trace(trained):
    def second_step(offloading):
        model, optimizer = trained()
        chunk = model[0]
        if offloading:
            offload_after_refit(model, optimizer)
            calls = [optimizer.get_grad_norm, optimizer.step, optimizer.state_dict, optimizer.reload_model_params]
            calls += [chunk.finish_grad_sync, chunk.start_grad_sync, chunk.zero_grad_buffer, chunk.broadcast_params]
            calls += [unwrap(chunk).decoder.state_dict, lambda: optimizer.zero_grad(set_to_none=False)]
            calls += [lambda: chunk.scale_gradients(torch.tensor(2.0)), lambda: chunk(BATCH["input_ids"], None, None)]
            with torch._C.DisableTorchFunction():  # as for a fused kernel, the tensors' class does not count
                for call in (optimizer.get_grad_norm, lambda: unwrap(chunk).decoder.layers[0].mlp.linear_fc1(None)):
                    with pytest.raises(RuntimeError, match="offloaded"):
                        call()
            for call in calls:
                with pytest.raises(RuntimeError, match=r"offloaded; call .*prepare_for_training"):
                    call()
            prepare_for_training(model)
            with pytest.raises(RuntimeError, match="optimizer's state is offloaded"):
                optimizer.step()
            prepare_for_training(model, optimizer)
        total = torch.ones(())
        dist.all_reduce(total, group=chunk.dp_cp_group)
        assert total == chunk.dp_cp_group.size()
        t.train_step(model, optimizer, own_batch())
        return dict(rlcore.export_weights(model))

    t.assert_matches(second_step(offloading=False), second_step(offloading=True), tolerance=0)


@pytest.fixture(scope="module", params=[pytest.param(x, marks=[pytest.mark.slow] * (x == "ep2-bf16")) for x in SET_UPS])
def outcomes(request, tiny):
    family, *settings = SET_UPS[request.param]
    return checks.run(2, start, tiny(family), *settings)


@pytest.mark.parametrize("check", checks)
def test_a_model_in_training(outcomes, check):
    outcomes.assert_passed(check)


overlapped = Checks()


def start_overlapped(folder):
    model, optimizer = start(folder, {}, torch.float32, {"distributed": True, "overlap": True})()
    engine = rlcore.MegatronGeneration(model, max_new_tokens=2)
    return SimpleNamespace(model=model, optimizer=optimizer, engine=engine, rank=dist.get_rank())


@overlapped.add
def wrong_options_are_refused_on_all(run):
    for kind, pattern, options in [
        (ValueError, "rank 1: grads must be", {"grads": "drop"}),
        (TypeError, "rank 1: optimizer must be", {"optimizer": "adam"}),
    ]:
        own = options if run.rank else {}
        same_error(kind, pattern, lambda own=own: offload_after_refit(run.model, **own))
        assert resident(run.model, run.optimizer) == EVERYTHING


@overlapped.add
def ranks_may_offload_different_parts(run):
    [offload_before_refit, offload_after_refit][run.rank](run.model, run.optimizer)
    for call in (run.engine.wake, run.engine.step, run.engine.drain, lambda: run.engine.generate([[1]])):
        same_error(RuntimeError, "rank 1: the model is offloaded", call)
    offload_after_refit(run.model, run.optimizer)
    prepare_for_lp_inference(run.model)
    same_error(ValueError, "versions differ", lambda: run.engine.wake(run.rank))
    assert len(run.engine.generate([[1]] * run.rank)) == run.rank
    prepare_for_training(run.model, run.optimizer)


@overlapped.add
def replicas_step_alone_once_the_weights_are_whole(run):
    engine = rlcore.MegatronGeneration(run.model, max_new_tokens=2 + run.rank)
    engine.submit([[1]])
    while not (finished := engine.step()):
        pass
    assert len(finished[0].token_ids) == 2 + run.rank


@pytest.fixture(scope="module")
def overlapped_outcomes(tiny):
    return overlapped.run(2, start_overlapped, tiny())


@pytest.mark.parametrize("check", overlapped)
def test_replicas_that_gather_their_weights(overlapped_outcomes, check):
    overlapped_outcomes.assert_passed(check)


unwrapped = Checks()


def start_unwrapped(folder):
    rlcore.init_distributed()
    (model,) = rlcore.load_pretrained(folder, head="value")
    processor = rlcore.ValueLossPostProcessor(rlcore.ClippedValueLoss(None))
    megatron_forward_backward(model, BATCH | {"returns": torch.ones(4)}, processor)
    tensors = [x for parameter in model.parameters() for x in (parameter, parameter.grad)]
    return SimpleNamespace(model=model, tensors=tensors, copies=[x.clone() for x in tensors])


@unwrapped.add
def parameters_and_gradients_lose_their_storage(run):
    offload_after_refit(run.model)
    assert not any(x.untyped_storage().nbytes() for x in run.tensors)


@unwrapped.add
def a_direct_call_is_refused(run):
    offload_after_refit(run.model)
    with pytest.raises(RuntimeError, match="offloaded"):
        run.model(BATCH["input_ids"], None, None)


@unwrapped.add
def torchs_own_calls_are_refused(run):
    prepare_for_training(run.model)
    weight, optimizer = run.tensors[0], torch.optim.AdamW(run.model.parameters())
    earlier_state = run.model.state_dict()
    offload_after_refit(run.model)
    calls = [weight.norm, weight.grad.norm, weight.tolist, weight.cpu, lambda: weight.T, lambda: weight[0]]
    calls += [optimizer.step, lambda: optimizer.zero_grad(set_to_none=False), run.model.half]
    calls += [lambda: weight.as_subclass(torch.Tensor)]
    calls += [lambda: copy.deepcopy(run.model), lambda: torch.save(weight, io.BytesIO())]
    calls += [lambda: torch.save(earlier_state, io.BytesIO()), lambda: torch.nn.utils.clip_grad_norm_(weight, 1.0)]
    for call in calls:
        with pytest.raises(RuntimeError, match=r"offloaded; call .*prepare_for_training"):
            call()


@unwrapped.add
def parameters_and_gradients_come_back(run):
    offload_after_refit(run.model)
    prepare_for_training(run.model)
    assert all(map(torch.equal, run.tensors, run.copies))


@pytest.fixture(scope="module")
def unwrapped_outcomes(tiny):
    return unwrapped.run(1, start_unwrapped, tiny())


@pytest.mark.parametrize("check", unwrapped)
def test_an_unwrapped_value_model(unwrapped_outcomes, check):
    unwrapped_outcomes.assert_passed(check)
