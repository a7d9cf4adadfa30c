"""The plug-in on models that verl itself builds through Megatron-Bridge, on the stand-in for Transformer Engine."""

import os

import pytest

from benchmarks.verl_setup import policy_loss
from tests.checks import Checks
from tests.verl import engines as e

pytestmark = pytest.mark.bridge

MODELS = {"qwen3": {"vocab_size": 102}, "qwen3_moe": {"mlp_only_layers": []}}
CASES = {
    "one-rank": (1, "qwen3", {}),
    "tp2": (2, "qwen3", {"tp": 2}),
    "pp2": (2, "qwen3", {"pp": 2}),
    "ep2": (2, "qwen3_moe", {"ep": 2}),
}
checks = Checks()


def start(folder, layout):
    from tests.te import stand_in

    stand_in.install()
    os.environ["RLCORE_SHARE_PREFIXES"] = "1"  # in so narrow a model, taking the attention over would seldom pay
    # verl asks for FlashAttention, which the stand-in lacks.
    options = {"by_bridge": True, "override_transformer_config": {"attention_backend": "auto"}}
    return lambda **settings: e.make_worker(folder, layout, **options, **settings).engine


def scores_and_trains(engine, loss):
    e.compare(engine, e.batch(calculate_entropy=True), None, forward_only=True)
    if output := e.compare(engine, e.batch(calculate_entropy=True), loss):
        assert output["metrics"][e.SAVED][0] > 0.2


@checks.add
def the_actor(make_engine):
    scores_and_trains(make_engine(), policy_loss(entropy_coeff=0.1))


@checks.add
def the_critic(make_engine):
    scores_and_trains(make_engine(model_type="value_model"), e.value_loss())


@checks.add
def bridges_adapters(make_engine):
    engine = make_engine(model={"lora": {"rank": 4, "alpha": 8, "type": "lora"}})
    trained = {name: x for name, x in engine.module[0].named_parameters() if x.requires_grad}
    assert trained and all("adapter" in name for name in trained)
    for parameter in trained.values():
        parameter.data.normal_(0, 0.1)
    scores_and_trains(engine, policy_loss())


@pytest.fixture(scope="module", params=CASES)
def outcomes(request, tiny):
    ranks, family, layout = CASES[request.param]
    return checks.run(ranks, start, tiny(family, **MODELS[family]), layout)


@pytest.mark.parametrize("check", checks)
def test_against_verls_own_method(outcomes, check):
    outcomes.assert_passed(check)
