"""Megatron's own recurrent layers keep the rows of a pack apart, or the pack is refused.

The layers are the real ones, on the stand-ins for Transformer Engine and for their kernels.
"""

import functools
import os
from unittest import mock

import pytest
import torch

import rlcore
from tests import hybrid
from tests import tiny as t
from tests.checks import Checks
from tests.hybrid import IS_NEW, LOSS, SCORES, TREE
from tests.ranks import same_error

pytestmark = pytest.mark.te

SIZES = {
    "mamba_state_dim": 4,
    "mamba_head_dim": 8,
    "mamba_num_groups": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_conv_kernel_dim": 4,
}
REMEDY = "pass micro_batch_size in place of max_tokens"


def set_up(layout):
    from tests.te import recurrences

    hybrid.start(layout)
    recurrences.install()
    os.environ["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = "0"  # as deterministic_mode demands
    return layout


def hybrid_model(layout, symbol, spec=None, **settings):
    """Under PP, only the last stage is recurrent. The stand-in's attention has no CP."""
    pattern = f"-{symbol}" if "cp" in layout else f"*{symbol}"
    config = hybrid.make_config(pattern, **SIZES | settings | {"use_cpu_initialization": False})
    return rlcore.wrap_ddp([hybrid.build(pattern, config, spec or hybrid.stack_spec(config, "te"))])


def gpt_model(**settings):
    """As Megatron-Bridge builds Qwen3-Next. Under PP, only the first stage is recurrent."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt import experimental_attention_variant_module_specs as specs

    variant = {"experimental_attention_variant": "gdn" if IS_NEW else "gated_delta_net", "linear_attention_freq": 2}
    config = hybrid.make_config("G*", **SIZES | variant | settings)
    spec = specs.get_transformer_block_with_experimental_attention_variant_spec(config)
    ends = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
    torch.manual_seed(0)
    return rlcore.wrap_ddp([GPTModel(config, spec, hybrid.VOCAB, 256, *ends, position_embedding_type="rope")])


def results(model, **options):
    scores = rlcore.megatron_forward_backward(model, TREE, SCORES, **options)
    t.zero_gradients(model)
    rlcore.megatron_forward_backward(model, TREE, LOSS, **options)
    return scores | hybrid.gradients(model[0].module)


def assert_rows_stay_apart(model, name):
    t.assert_matches(results(model, max_tokens=64), results(model, micro_batch_size=1))
    report = rlcore.megatron_forward_backward(model, TREE, SCORES, max_tokens=64, report=True)["report"]
    assert report.microbatches < 6 and report.why_not_shared and report.why_not_fused is None
    with pytest.raises(ValueError, match=f"cannot be exact: .*({name}|experimental_attention_variant)"):
        results(model, max_tokens=64, share_prefixes=True)


def assert_refused(model, reason):
    same_error(ValueError, f"{reason}.*; {REMEDY}", lambda: results(model, max_tokens=64))


CHECKS = {kind: Checks() for kind in ("tp", "pp", "cp")}


def under(*kinds):
    def add(check):
        for kind in kinds:
            CHECKS[kind].add(check)
        return check

    return add


@under(*CHECKS)
def mamba(layout):
    model = hybrid_model(layout, "M")
    assert_rows_stay_apart(model, "MambaMixer")
    with mock.patch("megatron.core.ssm.mamba_mixer.is_causal_conv1d_min_version", return_value=False):
        assert_refused(model, "MambaMixer .* causal_conv1d >= 1.4.0")
    assert_refused(hybrid_model(layout, "M", use_mamba_mem_eff_path=False), "MambaMixer .* use_mamba_mem_eff_path")
    if "cp" in layout:
        with mock.patch("megatron.core.ssm.mamba_context_parallel.tex", None):
            assert_refused(model, "MambaMixer .* needs Transformer Engine")
    else:
        same_error(ValueError, "MambaMixer", lambda: rlcore.MegatronGeneration(model, max_new_tokens=1))


@under("tp", "pp")
def gated_delta_net_in_a_gpt_model(layout):
    if IS_NEW:
        assert_rows_stay_apart(gpt_model(), "GatedDeltaNet")
    else:
        model = gpt_model()
        assert_refused(model, "GatedDeltaNet .* takes no packs")
        t.assert_matches(results(model, micro_batch_size=3), results(model, micro_batch_size=1))


if IS_NEW:

    @under(*CHECKS)
    def gated_delta_nets(layout):
        assert_rows_stay_apart(hybrid_model(layout, "G"), "GatedDeltaNet")
        assert_rows_stay_apart(hybrid_model(layout, "K"), "KimiDeltaAttention")
        variant = {"experimental_attention_variant": "gdn2", "linear_attention_freq": 2}
        assert_rows_stay_apart(hybrid_model(layout, "G", **variant), "GatedDeltaNet2")

    @under(*CHECKS)
    def megatrons_rule_in_torch_takes_only_padded_rows(layout):
        assert_refused(hybrid_model(layout, "G", gdn_kernel_backend="torch"), "gdn_kernel_backend='torch'")
        model = hybrid_model(layout, "G", gdn_kernel_backend="torch", deterministic_mode=True)
        assert_refused(model, "GatedDeltaNet .* deterministic_mode")
        t.assert_matches(results(model, micro_batch_size=3), results(model, micro_batch_size=1))

    @under(*CHECKS)
    def gated_delta_product(layout):
        from megatron.core.models.hybrid.hybrid_layer_specs import gated_delta_product_stack_spec

        model = hybrid_model(layout, "M", gated_delta_product_stack_spec, mamba_num_heads=4)
        assert_refused(model, "GatedDeltaProductMixer .* convolution")

    @under("cp")
    def another_order_of_tokens_under_context_parallelism(layout):
        model = hybrid_model(layout, "-", linear_cp_layout="contiguous")
        same_error(ValueError, "linear_cp_layout='contiguous'", lambda: results(model))


@under("tp")
def a_mixer_beside_the_attention(layout):
    """As in Falcon-H1. Not even True shares, although the layer has an attention that rlcore knows."""
    model, donor = hybrid_model(layout, "-"), hybrid_model(layout, "M")
    model[0].module.decoder.layers[0].beside = donor[0].module.decoder.layers[1].mixer
    same_error(ValueError, "exact: MambaMixer", lambda: results(model, max_tokens=64, share_prefixes=True))
    same_error(ValueError, "MambaMixer", lambda: rlcore.MegatronGeneration(model, max_new_tokens=1))


@under("pp")
def a_model_that_takes_no_packs(layout):
    model = hybrid_model(layout, "M")
    core, forward = model[0].module, model[0].module.forward
    core.forward = lambda input_ids, position_ids, attention_mask: forward(input_ids, position_ids, attention_mask)
    assert_refused(model, "Model.forward takes no packed_seq_params")


class RunningSum(torch.nn.Module):
    def forward(self, hidden_states, **options):
        return hidden_states.cumsum(0), None


@under("tp")
def a_users_mixer_that_may_ignore_the_rows_is_warned_of(layout):
    model = hybrid_model(layout, "-")
    model[0].module.decoder.layers[0].self_attention = RunningSum()
    with pytest.warns(UserWarning, match=f"RunningSum.forward does not name packed_seq_params.*{REMEDY}"):
        rlcore.megatron_forward_backward(model, TREE, SCORES, max_tokens=64)


@functools.cache
def outcomes_under(kind):
    if "RLCORE_TEST_TE" not in os.environ:
        pytest.fail("run these tests with make test-te")
    return CHECKS[kind].run(2, set_up, {kind: 2})


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in CHECKS for name in CHECKS[kind]])
def test_recurrent_layers(kind, name):
    outcomes_under(kind).assert_passed(name)
