"""Which layers and kernels a model gets, and what reaches them."""

import contextlib
import pkgutil
from unittest import mock

import pytest
import torch

import rlcore
from tests import tiny as t
from tests.gpu.cases import FUSIONS, LOSS, cases, every_case, on_host, own_batch

pytestmark = pytest.mark.needs_te


def decoder_modules(model):
    return {name: module for name, module in model[0].named_modules() if "decoder." in name}


def layers_of_transformer_engine(load, dtype):
    """For each attention, and each module of the decoder that has weights: whether it is Transformer Engine's."""
    return {
        name: any(base.__module__.startswith("transformer_engine.") for base in type(module).__mro__)
        for name, module in decoder_modules(load(dtype=dtype)).items()
        if name.endswith("core_attention") or list(module.parameters(recurse=False))
    }


@every_case
def test_bf16_models_are_built_from_transformer_engine(run, case):
    for layers in run(case, layers_of_transformer_engine, torch.bfloat16):
        assert layers and layers == {name: not name.endswith("router") for name in layers}


@cases("moe")
def test_float32_models_are_not(run, case):
    for layers in run(case, layers_of_transformer_engine, torch.float32):
        assert set(layers.values()) == {False}


def fusions_that_run(load, overrides):
    model = load(**overrides)
    with contextlib.ExitStack() as stack:
        spies = {
            name: stack.enter_context(mock.patch(kernel, wraps=pkgutil.resolve_name(kernel)))
            for name, kernel in FUSIONS.items()
        }
        rlcore.megatron_forward_backward(model, own_batch(), rlcore.LogprobsPostProcessor(), max_tokens=48)
    return {name for name, spy in spies.items() if spy.called}


@cases("moe")
def test_fusions_run_by_default(run, case):
    assert run(case, fusions_that_run, {}) == [set(FUSIONS)]


@cases("moe")
@pytest.mark.parametrize("name", FUSIONS)
def test_an_override_turns_a_fusion_off(run, case, name):
    assert run(case, fusions_that_run, {name: False}) == [set(FUSIONS) - {name}]


def logprobs(load, overrides):
    processor = rlcore.LogprobsPostProcessor()
    return on_host(rlcore.megatron_forward_backward(load(**overrides), own_batch(), processor, max_tokens=48))


@cases("moe")
@pytest.mark.parametrize(
    ("setting", "value", "fusion"),
    [
        ("rotary_interleaved", True, "apply_rope_fusion"),
        ("activation_func_clamp_value", 0.5, "bias_activation_fusion"),
        ("glu_linear_offset", 1.0, "bias_activation_fusion"),
        ("activation_func", torch.nn.functional.gelu, "bias_activation_fusion"),
    ],
    ids=["interleaved", "clamp", "offset", "gelu"],
)
def test_a_fusion_gives_way_to_a_setting_that_it_would_ignore_or_refuse(run, case, setting, value, fusion):
    (default,) = run(case, logprobs, {setting: value})
    (unfused,) = run(case, logprobs, {setting: value, fusion: False})
    t.assert_matches(default, unfused, tolerance=0)


def fusions_chosen(load, overrides):
    from rlcore._megatron.build import fusion_settings

    chosen = fusion_settings(vars(load()[0].config) | overrides)
    return {name for name in FUSIONS if chosen[name]}


@cases("moe")
@pytest.mark.parametrize(
    ("mode", "fusion"),
    [("use_te_activation_func", "bias_activation_fusion"), ("batch_invariant_mode", "moe_permute_fusion")],
)
def test_a_fusion_is_not_chosen_in_a_mode_that_refuses_it(run, case, mode, fusion):
    """The stand-in lacks these modes' kernels, so this only asks for the settings."""
    assert run(case, fusions_chosen, {mode: True}) == [set(FUSIONS) - {fusion}]


def attention_lengths(load, batches, cut):
    """The longest sequence in each call of an attention, while training on this data-parallel rank's batches."""
    model, lengths = rlcore.wrap_ddp(load()), []

    def record(module, args, kwargs):
        pack = kwargs.get("packed_seq_params")
        lengths.append(len(args[0]) if pack is None else pack.max_seqlen_q)

    for name, module in decoder_modules(model).items():
        if name.endswith("core_attention"):
            module.register_forward_pre_hook(record, with_kwargs=True)
    for batch in batches:
        t.zero_gradients(model)
        rlcore.megatron_forward_backward(model, own_batch(batch), LOSS, **cut)
    return lengths


@cases("moe-ep2")
@pytest.mark.parametrize("cut", [{"max_tokens": 48}, {"micro_batch_size": 1}], ids=["packed", "padded"])
def test_a_filler_is_longer_than_one_token(run, case, cut):
    """cuDNN's backward pass refuses a length of 1. The second rank has no rows, but its experts must run."""
    _, idle = run(case, attention_lengths, [t.make_batch([9])], cut)
    assert min(idle) > 1


@cases("dense")
def test_padded_microbatches_of_similar_widths_share_a_shape(run, case):
    """cuDNN builds a plan for each new shape."""
    batches = [t.make_batch([width]) for width in (1, 9, 10, 13)]
    (lengths,) = run(case, attention_lengths, batches, {"micro_batch_size": 1})
    assert len(set(lengths)) == 1
