"""The plug-in against verl's own method, on the same model and batch, on each layout."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from benchmarks.verl_setup import policy_loss, verls_own
from tests.checks import Checks
from tests.verl import engines as e

RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
# ranks, family, layout, and overrides of Megatron's config
CASES = {
    "one-rank": (1, "llama", {}, {}),
    "tp2": (2, "qwen3", {"tp": 2}, {}),
    "pp2": (2, "llama", {"pp": 2}, RECOMPUTE),
    "pp2-vpp2": (2, "qwen2", {"pp": 2, "vpp": 2}, {}),
    "cp2": (2, "llama", {"cp": 2}, {}),
    "cp2-per-token": (2, "llama", {"cp": 2}, {"calculate_per_token_loss": True}),
    "dp2": (2, "llama", {}, {}),
    "dp2-pp2-per-token": (4, "qwen2", {"pp": 2}, {"calculate_per_token_loss": True}),
    "ep2": (2, "qwen3_moe", {"ep": 2}, {}),
}
checks = Checks()


def start(folder, layout, overrides):
    def worker(**settings):
        return e.make_worker(folder, layout, override_transformer_config=overrides, **settings)

    return SimpleNamespace(actor=worker().engine, critic=worker(model_type="value_model").engine, worker=worker)


def full_loss():
    return policy_loss(entropy_coeff=0.1, use_kl_loss=True, kl_loss_coef=0.2)


@checks.each(["jagged", "padded"])
def the_actor_trains(run, form):
    data = e.batch(padded=form == "padded", calculate_entropy=True, temperature=0.7)
    if output := e.compare(run.actor, data, full_loss()):
        assert output["metrics"][e.SAVED][0] > 0.2


@checks.add
def the_actor_trains_on_microbatches_of_a_fixed_size(run):
    e.compare(run.actor, e.batch(use_dynamic_bsz=False, micro_batch_size_per_gpu=2), policy_loss())


@checks.add
def the_actor_scores(run):
    if output := e.compare(run.actor, e.batch(calculate_entropy=True, temperature=1.3), None, forward_only=True):
        assert output["metrics"][e.SAVED][0] > 0.4


@checks.each(["training", "scoring"])
def each_row_has_its_own_temperature(run, kind):
    data = e.batch(calculate_entropy=True)
    data["temperature"] = 0.5 + torch.arange(len(data)) % 3 / 2
    e.compare(run.actor, data, full_loss(), forward_only=kind == "scoring")


@checks.add
def the_reference_scores(run):
    e.compare(run.worker(forward_only=True).engine, e.batch(), None, forward_only=True)


@checks.add
def the_critic_scores_and_trains(run):
    e.compare(run.critic, e.batch(), None, forward_only=True)
    e.compare(run.critic, e.batch(), e.value_loss())


@checks.add
def sft_trains_and_validates(run):
    for forward_only in (False, True):
        if output := e.compare(run.actor, e.sft_batch(), e.sft_loss(), forward_only=forward_only):
            assert output["metrics"] == {}


@checks.add
def rows_without_an_advantage_are_left_out(run):
    with verls_own(run.actor):
        wanted, wanted_gradients = e.run(run.actor, e.batch(), policy_loss())
    with_all, _ = e.run(run.actor, e.batch(), policy_loss())
    with mock.patch.dict(run.actor._switches, skip_zero_advantages=True):
        actual, gradients = e.run(run.actor, e.batch(), policy_loss())
    e.assert_same_gradients(gradients, wanted_gradients)
    if actual:
        assert sum(actual["loss"]) == pytest.approx(sum(wanted["loss"]), abs=1e-5)
        assert actual["metrics"].keys() == with_all["metrics"].keys()
        assert actual["metrics"][e.SAVED] > with_all["metrics"][e.SAVED]


@checks.add
def a_batch_that_one_replica_cannot_do_goes_to_verl_on_all(run):
    is_first = run.actor.get_data_parallel_rank() == 0
    e.compare(run.actor, e.sft_batch(first_token=is_first), e.sft_loss(), falls_back=True)


@checks.add
def the_worker_takes_the_same_steps(run):
    from verl.utils import tensordict_utils as tu
    from verl.utils.metric import reduce_metrics

    def steps(worker):
        worker.set_loss_fn(full_loss())
        data = tu.assign_non_tensor(e.batch(global_batch_size=8), mini_batch_size=8, epochs=2)
        trained = worker.train_mini_batch(data)
        scored = worker.infer_batch(e.batch(seed=1, compute_loss=False))
        if trained is None:
            return {}, []
        metrics = reduce_metrics(tu.get(trained, "metrics"))
        metrics = {name: value for name, value in metrics.items() if not name.startswith(("perf/", "mfu"))}
        return metrics, [row[:-1] for row in scored["log_probs"].unbind()]

    plain = run.worker()
    with verls_own(plain.engine):
        wanted_metrics, wanted_logprobs = steps(plain)
    with e.fallbacks() as spy:
        metrics, logprobs = steps(run.worker())
    assert not spy.called
    assert (e.SAVED in metrics) == bool(wanted_metrics)
    e.assert_same_metrics(metrics, wanted_metrics)
    assert_close(logprobs, wanted_logprobs, atol=1e-4, rtol=0)


@pytest.fixture(scope="module", params=CASES)
def outcomes(request, tiny):
    ranks, family, layout, overrides = CASES[request.param]
    return checks.run(ranks, start, tiny(family), layout, overrides)


@pytest.mark.parametrize("check", checks)
def test_against_verls_own_method(outcomes, check):
    outcomes.assert_passed(check)
