"""A `HybridModel` without Transformer Engine, against transformers."""

import pytest
import torch

import rlcore
from rlcore._megatron import ModelView
from rlcore.train._costs import estimate_costs
from rlcore.train._traits import read_processor
from tests import hybrid
from tests import tiny as t
from tests.checks import Checks
from tests.hybrid import GROUP, LOSS, SCORES, Case
from tests.ranks import run_ranks, same_error

pytestmark = hybrid.needs_hybrid_model

RECOMPUTE = (("recompute_granularity", "full"), ("recompute_method", "uniform"), ("recompute_num_layers", 1))
CASES = {
    "megatrons-attention": Case("*-*-", "local", settings=RECOMPUTE),
    "moe-tp2-sp-ep2": Case("*E*E", "rlcore", 2, (("tp", 2), ("ep", 2))),
    "moe-pp2-without-attention": Case("*E*|E", "rlcore", 2, (("pp", 2),)),
    "cp2": Case("*-*-", "rlcore", 2, (("cp", 2),)),
}


@hybrid.each_check(CASES)
def test_a_hybrid_model(tiny, label, name):
    hybrid.outcomes_of(CASES[label], tiny).assert_passed(name)


def test_a_hybrid_model_resumes_from_a_checkpoint_and_from_the_host(tiny, tmp_path):
    case = Case("*E*E", "rlcore")
    run_ranks(1, hybrid.resume, case, hybrid.checkpoint(tiny, case.pattern), str(tmp_path / "saved"))


settings = Checks()


def model_of(pattern, config=None, **options):
    config = config or hybrid.make_config(pattern)
    return rlcore.wrap_ddp([hybrid.build(pattern, config, hybrid.stack_spec(config, "rlcore"), **options)])


def with_last_layer(pattern, **changes):
    """From a list of configs, of which the last differs."""
    from megatron.core.models.hybrid.layers.utils import create_layer_config

    config = hybrid.make_config(pattern)
    configs = [create_layer_config(config, symbol) for symbol in pattern]
    vars(configs[-1]).update(changes)
    return model_of(pattern, config, hybrid_layer_config_list=configs)


def run(model, processor=LOSS, **options):
    return rlcore.megatron_forward_backward(model, GROUP, processor, max_tokens=128, routes=None, **options)


@settings.add
def two_layers_cost_what_one_of_a_gpt_model_does(_):
    from megatron.core.models.gpt import GPTModel

    def costs(model):
        return estimate_costs(ModelView(model), read_processor(LOSS), 128, training=True)

    config = hybrid.make_config("**")
    wanted = costs(GPTModel(config, rlcore.layer_spec(config), hybrid.VOCAB, 256))
    assert costs(model_of("*-*-")) == pytest.approx(wanted)
    sparse = costs(model_of("*---"))
    assert sparse.pair < wanted.pair / 1.5 and sparse.owed < wanted.owed / 1.5


@settings.add
def a_list_of_configs_numbers_the_moe_layers(_):
    routes = run(with_last_layer("*E**E"), SCORES, record_routes=True)["routed_experts"]
    assert routes.shape[2:] == (2, 2) and (routes[:, :-1] >= 0).all()


@settings.add
def a_layers_own_settings_count(_):
    assert "hidden_dropout" in run(with_last_layer("*-", hidden_dropout=0.1), report=True)["report"].why_not_shared
    model = with_last_layer("*-")
    same_error(ValueError, "hybrid_layer_config_list", lambda: rlcore.MegatronGeneration(model, max_new_tokens=1))
    model = with_last_layer("*E", moe_z_loss_coeff=0.1)
    same_error(ValueError, "layer 2 has moe_z_loss_coeff=0.1", lambda: run(model))
    model = with_last_layer("*E", moe_router_topk=3)
    same_error(ValueError, "layer 2 has a moe_router_topk", lambda: run(model, SCORES, record_routes=True))


@settings.add
def an_mlp_layer_with_code_of_its_own_shares_nothing(_):
    from megatron.core.transformer import TransformerLayer

    class Shifting(TransformerLayer):
        def forward(self, hidden_states, **options):
            return super().forward(hidden_states + hidden_states.roll(1, 0), **options)

    model = model_of("*-")
    model[0].module.decoder.layers[1].__class__ = Shifting
    same_error(ValueError, "cannot be exact.*IdentityOp", lambda: run(model, share_prefixes=True))


@settings.add
def auxiliary_losses_equal_a_gpt_models(_):
    from megatron.core.models.gpt import GPTModel

    losses = {"moe_aux_loss_coeff": 0.1, "moe_z_loss_coeff": 0.1}
    model = model_of("*E*E", hybrid.make_config("*E*E", **losses))
    config = hybrid.make_config("EE", **losses)
    twin = GPTModel(config, rlcore.layer_spec(config), hybrid.VOCAB, 256, position_embedding_type="rope")
    twin = rlcore.wrap_ddp([twin])
    pairs = list(zip(model[0].parameters(), twin[0].parameters(), strict=True))
    for own, other in pairs:
        other.data.copy_(own)
    metrics = run(model)
    assert "moe_z_loss" in metrics
    t.assert_matches(metrics, run(twin), 1e-6)
    for own, other in pairs:
        torch.testing.assert_close(own.main_grad, other.main_grad)


@pytest.fixture(scope="module")
def setting_outcomes():
    return settings.run(1, hybrid.start, {})


@pytest.mark.parametrize("name", settings)
def test_a_hybrid_models_settings(setting_outcomes, name):
    setting_outcomes.assert_passed(name)
