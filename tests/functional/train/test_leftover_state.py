"""What one call leaves behind does not harm the next: gradients, caches, settings, and the resources of an error."""

import contextlib
import gc
import weakref
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist

import rlcore
from rlcore import LogprobsPostProcessor, megatron_forward_backward
from tests import tiny as t
from tests.adapters import shared_folder
from tests.checks import Checks
from tests.folders import rlcore_warnings
from tests.functional.training import BATCH, EXAMPLE
from tests.ranks import same_error

replicas, shards = Checks(), Checks()


def start(folders, layout, settings):
    rlcore.init_distributed(**layout)

    def load(family="llama", lora=False, **ddp):
        model = rlcore.load_pretrained(folders[family], **settings)
        if lora:
            rlcore.add_lora(model, rank=2, alpha=2)
        model = rlcore.wrap_ddp(model, t.ddp_config(**ddp))
        return model, rlcore.make_optimizer(model, lr=1e-2)

    return SimpleNamespace(load=load, folders=folders, batch=t.take(BATCH, t.own_rows(6)))


def weights(model):
    return dict(rlcore.export_weights(model))


@replicas.each(["plain", "distributed"])
@shards.each(["plain"])
def unreduced_gradients_are_refused_and_kept(run, kind):
    (model, optimizer), (other, its_optimizer) = (run.load(distributed=kind == "distributed") for _ in range(2))
    before = weights(model)
    megatron_forward_backward(model, run.batch, EXAMPLE, sync_grads=False)
    same_error(RuntimeError, "have not been reduced", lambda: rlcore.optimizer_step(model, optimizer))
    t.assert_matches(weights(model), before, 0)
    megatron_forward_backward(model, run.batch, EXAMPLE)
    for _ in range(2):
        megatron_forward_backward(other, run.batch, EXAMPLE)
    norms = [rlcore.optimizer_step(*pair)["grad_norm"] for pair in ((model, optimizer), (other, its_optimizer))]
    assert norms[0] == pytest.approx(norms[1], rel=1e-5)


@replicas.each(["reduces", "zeroes", "discards"])
def a_caller_may_settle_the_gradients(run, how):
    from megatron.core.distributed import finalize_model_grads

    model, optimizer = run.load()
    megatron_forward_backward(model, run.batch, EXAMPLE, sync_grads=False)
    if how == "reduces":
        finalize_model_grads(model)
    elif how == "zeroes":
        t.zero_gradients(model)
    else:
        rlcore.offload_before_refit(model, optimizer, grads="discard")
        rlcore.prepare_for_training(model, optimizer)
    assert (rlcore.optimizer_step(model, optimizer)["grad_norm"] > 0) == (how == "reduces")


@replicas.add
def the_gradients_of_a_call_that_broke_off_are_refused(run):
    model, optimizer = run.load()
    divisors = iter([1, 0])
    loss = rlcore.LossPostProcessor(lambda scores, *_: (scores.logprobs.sum() * (1 / next(divisors)), {}))
    with pytest.raises(ZeroDivisionError):
        megatron_forward_backward(model, run.batch, loss)
    same_error(RuntimeError, "have not been reduced", lambda: rlcore.optimizer_step(model, optimizer))


@replicas.each(["mistral", "qwen3_moe"])
@shards.each(["mistral"])
def scoring_in_inference_mode_leaves_a_model_that_trains(run, family):
    model, _ = run.load(family)
    wanted = t.expected(run.folders[family], BATCH)
    for width, cutting in ((40, {"micro_batch_size": 8}), (400, {"max_tokens": 400})):
        with torch.inference_mode():
            # The wider batch makes Megatron enlarge its buffer.
            for batch in (t.make_batch([width] * 8), run.batch):
                megatron_forward_backward(model, batch, LogprobsPostProcessor(fused_head=False), **cutting)
        t.zero_gradients(model)
        megatron_forward_backward(model, run.batch, EXAMPLE, **cutting)
        t.assert_matches(t.whole_gradients(model), wanted["gradients"])
    with torch.inference_mode():
        same_error(RuntimeError, "inference_mode", lambda: megatron_forward_backward(model, run.batch, EXAMPLE))


@replicas.add
def state_that_is_made_in_inference_mode_serves_outside_it(run):
    with torch.inference_mode():
        model = rlcore.load_pretrained(run.folders["llama"])
    model = rlcore.wrap_ddp(model, t.ddp_config(distributed=True))
    optimizer = rlcore.make_optimizer(model, lr=1e-2)
    engine = rlcore.MegatronGeneration(model, max_new_tokens=4, greedy=True, kv_cache="keep")
    (wanted,) = engine.generate([[1, 2, 3]])
    t.train_step(*(trained := run.load(distributed=True)), run.batch)
    with shared_folder() as folder, torch.inference_mode():
        engine.submit([[1, 2, 3]])
        engine.step()
        with torch.inference_mode(False):
            assert engine.drain()[0].token_ids == wanted.token_ids
        rlcore.save_checkpoint(folder, 1, *trained)
        rlcore.load_checkpoint(folder, model, optimizer)
        rlcore.offload_after_refit(model, optimizer)
        rlcore.prepare_for_training(model, optimizer)
    rlcore.offload_after_refit(model, optimizer)
    rlcore.prepare_for_training(model, optimizer)
    assert t.train_step(model, optimizer, run.batch) == t.train_step(*trained, run.batch)


@replicas.add
def autocast_keeps_no_copy_of_a_weight_from_scoring(run):
    model, optimizer = run.load(lora=True)
    t.train_step(model, optimizer, run.batch)  # B is no longer zero
    gradients = []
    for scores_first in (False, True):
        t.zero_gradients(model)
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            if scores_first:
                megatron_forward_backward(model, run.batch, LogprobsPostProcessor())
            megatron_forward_backward(model, run.batch, EXAMPLE)
        gradients.append(model[0].buffers[0].grad_data.clone())
    assert gradients[0].any() and gradients[0].equal(gradients[1])


@replicas.add
@shards.add
def the_vocabulary_is_set_once_for_sampler_and_trainer(run):
    model, _ = run.load()
    stored = weights(model)
    rlcore.set_vocab_size(model, 60)
    with rlcore_warnings() as warnings:
        rollouts = rlcore.MegatronGeneration(model, max_new_tokens=8).generate([[1, 2, 3]], 4)
        batch = rlcore.rollouts_to_batch(rollouts)
        scores = megatron_forward_backward(model, batch, LogprobsPostProcessor())
    logprobs = t.aligned_logits(t.transformers_model(run.folders["llama"]), batch)[..., :60].log_softmax(2)
    wanted = logprobs.gather(2, batch["input_ids"][..., None])[..., 0] * batch["token_mask"]
    t.assert_matches({0: scores["logprobs"], 1: batch["sampler_logprobs"]}, {0: wanted, 1: wanted})
    t.assert_matches(weights(model), stored, 0)
    assert not warnings
    with shared_folder() as folder:
        rlcore.save_checkpoint(folder, 0, model)
        assert rlcore.load_checkpoint(folder, run.load()[0]).step == 0
    with pytest.raises(ValueError, match="vocab_size is 500, but"):
        rlcore.set_vocab_size(model, 500)


@replicas.each(["vocab_size", "softcap"])
def a_setting_that_only_the_engine_has_brings_one_warning(run, name):
    model, _ = run.load()
    rlcore.MegatronGeneration(model, max_new_tokens=1, **{name: 60})
    batch = {"input_ids": torch.ones(1, 4, dtype=torch.int64)}
    with rlcore_warnings() as warnings:
        alike = LogprobsPostProcessor(softcap=60 if name == "softcap" else None)
        megatron_forward_backward(model, batch, alike, vocab_size=60 if name == "vocab_size" else None)
    assert not warnings
    with rlcore_warnings() as warnings:
        for _ in range(2):
            megatron_forward_backward(model, batch, LogprobsPostProcessor())
    assert len(warnings) == 1 and f"engine has {name}=60" in warnings[0]


@replicas.add
def the_default_routes_may_be_spelled_out(run):
    def score(model, **options):
        with rlcore_warnings() as warnings:
            results = [
                megatron_forward_backward(model, run.batch, LogprobsPostProcessor(), **options) for _ in range(2)
            ]
        t.assert_matches(results[0], results[1], 0)
        return warnings

    (dense, _), (sparse, _) = run.load(), run.load("qwen3_moe")
    assert (
        score(dense, routes="routed_experts") == score(sparse, routes=None) == score(sparse, record_routes=True) == []
    )
    (warning,) = score(sparse, routes="routed_experts")
    assert "no field 'routed_experts'" in warning and score(sparse) == [warning]


class ShardOfLogits:
    def token_outputs(self, output, microbatch):
        return {"logprobs": output.logprobs(microbatch.targets).logprobs, "own_logits": output.logits}

    def loss(self, outputs, batch, totals):
        return outputs["own_logits"].logsumexp(2).sum() - outputs["logprobs"].sum(), {}


@shards.add
def an_output_that_is_only_a_shard_is_named(run):
    model, _ = run.load()
    pattern = "output 'own_logits' differs between tensor-parallel ranks"
    same_error(ValueError, pattern, lambda: megatron_forward_backward(model, run.batch, ShardOfLogits()))


@contextlib.contextmanager
def without_the_garbage_collector():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@replicas.each(["out_of_memory", "refusal"])
@shards.each(["out_of_memory", "refusal"])
def a_failed_call_holds_no_activation(run, failure):
    (model, _), seen = run.load("qwen3_moe", distributed=True), []
    layers = model[0].module.decoder.layers

    def note(_layer, _args, output):
        seen.append(weakref.ref(output[0].untyped_storage()))

    def fail(*arguments):
        del arguments  # the frames of the caller's own code keep their variables
        raise torch.OutOfMemoryError

    loss = rlcore.LossPostProcessor(lambda *_: "no loss")
    with contextlib.ExitStack() as stack:
        stack.enter_context(without_the_garbage_collector())
        stack.enter_context(layers[0].register_forward_hook(note))
        if failure == "out_of_memory":
            stack.enter_context(model[0].module.decoder.final_layernorm.register_forward_hook(fail))
        with pytest.raises((torch.OutOfMemoryError, TypeError)) as _held:
            megatron_forward_backward(model, run.batch, loss, max_tokens=64)
        assert seen and [reference() for reference in seen] == [None] * len(seen)


@replicas.add
def an_error_inside_torchs_own_code_leaves_torch_working(run):
    def loss(*_):
        torch.nn.Linear(1, 1).weight = torch.ones(1, 1)

    with pytest.raises(TypeError, match="cannot assign"):
        megatron_forward_backward(run.load()[0], run.batch, rlcore.LossPostProcessor(loss))
    assert torch.nn.Linear(2, 3).out_features == 3


@replicas.each(["policy", "critic"])
def a_step_with_an_empty_shard_keeps_the_replicas_together(run, stepped):
    def load(trains, **options):
        model = rlcore.load_pretrained(run.folders["qwen2"], **options)
        for name, parameter in model[0].named_parameters():
            parameter.requires_grad_(trains in name)
        model = rlcore.wrap_ddp(model, t.ddp_config(distributed=True, overlap=True))
        return model, rlcore.make_optimizer(model, lr=1e-2)

    policy, optimizer = load("final_layernorm" if stepped == "policy" else "")
    if stepped == "critic":
        _, optimizer = load("output_layer.weight", head="value")
    assert any(group["params"] for group in optimizer.param_groups) == (dist.get_rank() == 0)
    engine = rlcore.MegatronGeneration(policy, max_new_tokens=3)
    engine.submit([[1, 2]])
    engine.step()
    optimizer.step()
    engine.step()
    assert engine.busy()  # it would meet a replica that is still in `step`


@replicas.add
def a_failed_load_holds_no_file(run):
    folder, process = run.folders["qwen2"], psutil.Process()
    with without_the_garbage_collector():
        with pytest.raises(ValueError, match=r"config\.json implies") as _held:
            rlcore.load_pretrained(folder, ffn_hidden_size=8)
        assert not [file for file in (*process.memory_maps(), *process.open_files()) if f"{folder}/" in file.path]


@pytest.fixture(scope="module")
def folders(tiny):
    return {family: tiny(family) for family in ("llama", "mistral", "qwen2", "qwen3_moe")}


@pytest.fixture(scope="module")
def on_replicas(folders):
    return replicas.run(2, start, folders, {}, {})


@pytest.fixture(scope="module")
def on_shards(folders):
    return shards.run(2, start, folders, {"tp": 2}, {"sequence_parallel": True})


@pytest.mark.parametrize("check", replicas)
def test_leftovers_on_two_replicas(on_replicas, check):
    on_replicas.assert_passed(check)


@pytest.mark.parametrize("check", shards)
def test_leftovers_under_sequence_parallelism(on_shards, check):
    on_shards.assert_passed(check)
