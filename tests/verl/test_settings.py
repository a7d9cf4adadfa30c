"""verl's losses and options on one rank: those that rlcore runs, and those that it leaves to verl."""

import functools
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import rlcore
from benchmarks.verl_setup import policy_loss, verls_own
from tests.checks import Checks
from tests.verl import engines as e

checks = Checks()
AGGREGATIONS = ["token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
RECOMPUTE = {
    "full": {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
    "selective": {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "mlp"]},
}


def start(folder, experts):
    return SimpleNamespace(
        folder=folder,
        experts=experts,
        actor=e.make_worker(folder).engine,
        critic=e.make_worker(folder, model_type="value_model").engine,
    )


def loss_of_mode(mode, correction=None, **settings):
    from verl.trainer.config import RolloutCorrectionConfig
    from verl.workers.config import PolicyLossConfig

    correction = RolloutCorrectionConfig(**correction or {})
    config = PolicyLossConfig(loss_mode=mode, dro_beta=0.5, rollout_correction=correction)
    return policy_loss(policy_loss=config, **settings)


@checks.each(["gspo", "sapo", "gpg", "cispo", "dro", "dppo_tv", "dppo_kl", "bypass_mode"])
def a_policy_loss(run, mode):
    # In bypass mode, verl refuses a microbatch with only the row that has no response.
    data = e.batch(max_token_len_per_gpu=3 * e.BUDGET)
    e.compare(run.actor, data, loss_of_mode(mode, {"loss_type": "reinforce", "rollout_is": "token"}))


@checks.each(AGGREGATIONS)
def an_aggregation(run, mode):
    for padded, horizon in ((True, None), (False, 16)):
        settings = {"loss_agg_mode": mode, "loss_scale_factor": horizon}
        data = e.batch(padded=padded, calculate_entropy=True)
        e.compare(run.actor, data, policy_loss(use_kl_loss=True, entropy_coeff=0.1, **settings))
        e.compare(run.critic, data, e.value_loss(**settings))


@checks.add
def a_batch_with_no_response_has_no_gradient(run):
    data = e.batch(rows=[5])
    output, gradients = e.run(run.actor, data, policy_loss(loss_agg_mode="token-sum"))
    assert output["loss"] == [0.0]
    assert not any(gradient.any() for gradient in gradients.values())


@checks.add
def a_row_may_be_longer_than_the_budget(run):
    with verls_own(run.actor):
        _, wanted = e.run(run.actor, e.batch(), policy_loss())
    _, actual = e.run(run.actor, e.batch(max_token_len_per_gpu=16), policy_loss())
    e.assert_same_gradients(actual, wanted)


@checks.add
def two_calls_add_their_gradients(run):
    def gradients():
        run.actor.optimizer_zero_grad()
        for seed in (0, 1):
            run.actor.forward_backward_batch(e.batch(seed=seed), policy_loss())
        return {name: x.main_grad.clone() for name, x in run.actor.module[0].named_parameters()}

    with verls_own(run.actor):
        wanted = gradients()
    e.assert_same_gradients(gradients(), wanted)


@checks.each(["0", "1"])
def without_packing(run, share):
    with mock.patch.dict(os.environ, RLCORE_SHARE_PREFIXES=share):
        engine = e.make_worker(run.folder, model={"use_remove_padding": False}).engine
    # rlcore's attention takes no mask. Causal rows that are padded on the right need none.
    hook = engine.module[0].module.register_forward_pre_hook
    hook(lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True)
    output = e.compare(engine, e.batch(use_dynamic_bsz=False, micro_batch_size_per_gpu=4), policy_loss())
    assert (output["metrics"][e.SAVED][0] > 0.3) == (share == "1")


@checks.add
def verls_fused_forward_is_set_aside_and_put_back(run):
    engine = e.make_worker(run.folder, model={"use_fused_kernels": True}).engine
    core = engine.module[0].module
    forward = core.forward
    with verls_own(run.actor):  # verl's fused kernel needs a GPU
        _, wanted = e.run(run.actor, e.batch(), policy_loss())
    output, actual = e.run(engine, e.batch(), policy_loss())
    e.assert_same_gradients(actual, wanted)
    assert output["metrics"][e.SAVED][0] > 0.2
    assert core.forward == forward


@checks.each(RECOMPUTE)
def carried_prefixes_survive_verls_recompute_which_frees_its_inputs(run, kind):
    from megatron.core.tensor_parallel.random import CheckpointFunction
    from verl.models.mcore.patch import apply_patch_megatron_recomputation_backward

    engine = e.make_worker(run.folder, override_transformer_config=RECOMPUTE[kind]).engine
    with verls_own(engine):
        _, wanted = e.run(engine, e.batch(), policy_loss())
    with (
        mock.patch.object(CheckpointFunction, "backward"),
        mock.patch("torch.cuda.current_stream"),
        mock.patch.object(torch.Tensor, "record_stream"),
    ):
        apply_patch_megatron_recomputation_backward()  # as verl does on a GPU
        output, actual = e.run(engine, e.batch(), policy_loss())
    e.assert_same_gradients(actual, wanted)
    assert output["metrics"][e.SAVED][0] > 0.2


@checks.add
def verl_offloads_between_the_passes(run):
    def empty(*size, pin_memory=False, empty=torch.empty, **options):
        return empty(*size, **options)

    from verl.utils import megatron_utils

    engine = e.make_worker(run.folder, use_distributed_optimizer=True).engine
    _, wanted = e.run(engine, e.batch(), policy_loss())
    with mock.patch("torch.empty", empty):
        megatron_utils.offload_megatron_model_to_cpu(engine.module)
    megatron_utils.load_megatron_model_to_gpu(engine.module, load_grad=False)
    e.compare(engine, e.batch(), None, forward_only=True)
    megatron_utils.load_megatron_model_to_gpu(engine.module)
    e.assert_same_gradients(e.run(engine, e.batch(), policy_loss())[1], wanted)


@checks.add
def adapters_train(run):
    def adapt(model):
        rlcore.add_lora(model, rank=4, alpha=8)
        for parameter in model[0].parameters():
            if parameter.requires_grad:
                parameter.data.normal_(0, 0.1)

    e.compare(e.make_worker(run.folder, adapt=adapt).engine, e.batch(), policy_loss())


@checks.each(["kl", "entropy", "dro"])
def no_row_is_left_out_if_it_has_a_gradient(run, term):
    losses = {"kl": policy_loss(use_kl_loss=True), "entropy": policy_loss(entropy_coeff=0.1)}
    with mock.patch.dict(os.environ, RLCORE_SKIP_ZERO_ADVANTAGES="1"):
        engine = e.make_worker(run.folder).engine
    e.compare(engine, e.batch(calculate_entropy=True), losses.get(term) or loss_of_mode("dro"))


@checks.add
def metrics_cover_the_rows_that_are_not_left_out(run):
    with mock.patch.dict(os.environ, RLCORE_SKIP_ZERO_ADVANTAGES="1"):
        engine = e.make_worker(run.folder).engine
    actual, _ = e.run(engine, e.batch(), policy_loss())
    with verls_own(engine):
        wanted, _ = e.run(engine, e.batch(rows=range(8), max_token_len_per_gpu=1000), policy_loss())
    for name in ("actor/ppo_kl", "actor/pg_clipfrac"):
        assert actual["metrics"][name].aggregate() == pytest.approx(wanted["metrics"][name].aggregate(), abs=1e-5)
    output, gradients = e.run(engine, e.batch(rows=range(8, 16)), policy_loss())
    assert output["loss"] == [0.0]
    assert not any(gradient.any() for gradient in gradients.values())


@checks.add
def a_misspelt_switch_is_refused(run):
    with mock.patch.dict(os.environ, RLCORE_SKIP_ZERO_ADVANTAGES="yse"), pytest.raises(ValueError, match="1 or 0"):
        e.make_worker(run.folder)


def own_loss(model_output, data, dp_group):
    return model_output["log_probs"].values().mean(), {}


@checks.add
def sft_with_a_loss_of_ones_own_gets_no_metric(run):
    """Under another name, since a reason is logged only once, and a later check waits for that of `own_loss`."""
    assert e.compare(run.actor, e.sft_batch(), lambda **x: own_loss(**x), falls_back=True)["metrics"] == {}


def registered_loss():
    from verl.trainer.ppo import core_algos

    core_algos.register_policy_loss("mine")(lambda **inputs: core_algos.compute_policy_loss_gpg(**inputs))
    return loss_of_mode("mine")


def with_images():
    from verl.utils import tensordict_utils as tu

    return tu.assign_non_tensor(e.batch(), multi_modal_inputs=[{"image_sizes": torch.ones(1)}] + [{}] * 15)


def roomy_batch():
    return e.batch(max_token_len_per_gpu=3 * e.BUDGET)


NORMALIZED = {"rollout_is": "token", "rollout_is_batch_normalize": True, "loss_type": "reinforce"}
# what the reason says: the batch and the loss
LEFT_TO_VERL = {
    "geo_mean": (e.batch, functools.partial(loss_of_mode, "geo_mean")),
    "clip_cov": (e.batch, functools.partial(loss_of_mode, "clip_cov")),
    "kl_cov": (e.batch, functools.partial(loss_of_mode, "kl_cov")),
    "rollout_is_batch_normalize": (roomy_batch, functools.partial(loss_of_mode, "bypass_mode", NORMALIZED)),
    "loss_scale_factor": (e.batch, functools.partial(policy_loss, loss_agg_mode="seq-mean-token-sum-norm")),
    "global_batch_size": (
        functools.partial(e.batch, global_batch_size=None, rows=range(4)),
        functools.partial(policy_loss, loss_agg_mode="seq-mean-token-mean"),
    ),
    "own_loss": (e.batch, lambda: own_loss),
    "mine": (e.batch, registered_loss),
    "calculate_sum_pi_squared": (functools.partial(e.batch, calculate_sum_pi_squared=True), policy_loss),
    "images": (with_images, policy_loss),
}


def assert_left_to_verl(engine, data, loss, reason):
    with e.logged() as messages:
        for _ in range(2):
            output = e.compare(engine, data, loss, falls_back=True, tolerance=1e-7)
    (message,) = messages
    assert "verl's own method" in message and reason in message
    assert output["metrics"][e.SAVED] == [0.0]


@checks.each(LEFT_TO_VERL)
def left_to_verl(run, reason):
    make_batch, make_loss = LEFT_TO_VERL[reason]
    assert_left_to_verl(run.actor, make_batch(), make_loss(), reason)


@checks.add
def an_auxiliary_loss_leaves_training_to_verl(run):
    overrides = {"moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.1}
    engine = e.make_worker(run.experts, override_transformer_config=overrides).engine
    assert_left_to_verl(engine, e.batch(), policy_loss(), "moe_aux_loss_coeff")
    e.compare(engine, e.batch(), None, forward_only=True)


@checks.add
def what_the_core_refuses_is_left_to_verl(run):
    with mock.patch.dict(os.environ, RLCORE_SHARE_PREFIXES="1"):
        engine = e.make_worker(run.folder, override_transformer_config={"hidden_dropout": 0.1}).engine
    assert_left_to_verl(engine, e.batch(), policy_loss(), "hidden_dropout")


@checks.each(["dynamic_context_parallel", "use_megatron_fsdp", "multi-token prediction", "images"])
def a_model_that_is_left_to_verl(run, feature):
    """None of these runs on a CPU, so the setting is only claimed, and verl's method does nothing."""
    from verl.workers.engine.megatron import MegatronEngine

    engine = run.actor
    owner, name = {
        "multi-token prediction": (engine.model_config.mtp, "enable"),
        "images": (engine.model_config.hf_config, "vision_config"),
    }.get(feature, (engine.engine_config, feature))
    with (
        mock.patch.dict(vars(owner), {name: True}),
        mock.patch.object(MegatronEngine, "forward_backward_batch", return_value={}) as verls,
        e.logged() as messages,
    ):
        engine.forward_backward_batch(e.batch(), policy_loss())
    assert verls.called
    assert feature in messages[0]


@checks.add
def text_rows_may_have_empty_media(run):
    from verl.utils import tensordict_utils as tu

    e.compare(run.actor, tu.assign_non_tensor(e.batch(), multi_modal_inputs=[{}] * 16, uid=["a"] * 16), policy_loss())


@pytest.fixture(scope="module")
def outcomes(tiny):
    return checks.run(1, start, tiny(), tiny("qwen3_moe"))


@pytest.mark.parametrize("check", checks)
def test_against_verls_own_method(outcomes, check):
    outcomes.assert_passed(check)
