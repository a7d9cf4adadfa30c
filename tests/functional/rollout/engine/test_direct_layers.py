"""Decoding bypasses the modules that it knows, and is set up once. Neither may hide a change to the model."""

import contextlib
import copy
import functools
import gc
import warnings
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import rlcore
from rlcore import MegatronGeneration
from rlcore._megatron.step import _direct
from rlcore.rollout.engine import _cache
from tests import tiny as t
from tests.calls import calls_of_a_step
from tests.checks import Checks
from tests.watch import Watch

PROMPTS = [[5], [9, 2, 100, 41, 7, 7, 3]]
checks = Checks()


def start(folders):
    rlcore.init_distributed()
    model = rlcore.load_pretrained(folders["qwen3", 2])
    return SimpleNamespace(folders=folders, model=model, layer=model[0].decoder.layers[0])


def assert_on_policy(model, rollouts, first=0):
    """Scoring runs Megatron's own layers."""
    batch = rlcore.rollouts_to_batch(rollouts)
    scores = rlcore.megatron_forward_backward(model, batch, rlcore.LogprobsPostProcessor())["logprobs"]
    for rollout, row in zip(rollouts, scores, strict=True):
        wanted = row[len(rollout.prompt_ids) :][: len(rollout.token_ids)]
        torch.testing.assert_close(rollout.logprobs[first:], wanted[first:], atol=1e-4, rtol=0)


def halved(result):
    return (result[0] / 2, *result[1:]) if isinstance(result, tuple) else result / 2


def halving(function):
    return functools.wraps(function)(lambda *args, **kwargs: halved(function(*args, **kwargs)))


def hook(path):
    return lambda layer: layer.get_submodule(path).register_forward_hook(lambda _, __, result: halved(result))


def method_of_instance(path, name):
    def change(layer):
        module = layer.get_submodule(path)
        return mock.patch.dict(vars(module), {name: halving(getattr(module, name))})

    return change


def method_of_class(path, name):
    def change(layer):
        home = next(kind for kind in type(layer.get_submodule(path)).__mro__ if name in vars(kind))
        return mock.patch.object(home, name, halving(vars(home)[name]))

    return change


def subclass(path):
    @contextlib.contextmanager
    def change(layer):
        module = layer.get_submodule(path)
        kind = type(module)
        module.__class__ = type(kind.__name__, (kind,), {"forward": halving(kind.forward)})
        yield
        module.__class__ = kind

    return change


def partial_method_of_class(layer):
    kind = type(layer.mlp)
    return mock.patch.object(kind, "forward", functools.partialmethod(halving(kind.forward)))


def called_by_keyword(layer):
    mlp = layer.mlp

    def forward(hidden, **_):
        return mlp.linear_fc2(input_=mlp.linear_fc1(input_=hidden)[0].chunk(2, -1)[0])

    return mock.patch.dict(vars(mlp), forward=forward)


def global_hook(layer):
    return nn.modules.module.register_module_forward_hook(
        lambda module, _, result: halved(result) if module is layer.mlp.linear_fc2 else None
    )


PATHS = [
    *("", "input_layernorm", "self_attention", "pre_mlp_layernorm", "cross_attention", "mlp"),
    *("self_attention.linear_qkv", "self_attention.q_layernorm", "self_attention.core_attention"),
    *("self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2"),
]
CHANGES = {
    **{f"hook_on_{path or 'layer'}": hook(path) for path in PATHS if path != "cross_attention"},
    **{f"subclass_of_{path or 'layer'}": subclass(path) for path in ("", "self_attention", "mlp", "mlp.linear_fc2")},
    "forward_of_one_mlp": method_of_instance("mlp", "forward"),
    "forward_of_one_norm": method_of_instance("input_layernorm", "forward"),
    "method_of_one_attention": method_of_instance("self_attention", "get_query_key_value_tensors"),
    "method_of_all_layers": method_of_class("", "_forward_mlp"),
    "forward_of_all_row_parallel_layers": method_of_class("mlp.linear_fc2", "forward"),
    "product_of_one_linear_layer": method_of_instance("mlp.linear_fc2", "_forward_impl"),
    "partial_method_of_all_mlps": partial_method_of_class,
    "called_by_keyword": called_by_keyword,
    "global_hook": global_hook,
    "pre_hook": lambda layer: layer.mlp.linear_fc1.register_forward_pre_hook(lambda _, args: halved(args)),
    "eps": lambda layer: mock.patch.object(layer.input_layernorm, "eps", 1.0),
    "clamp": lambda layer: mock.patch.object(layer.config, "activation_func_clamp_value", 0.1),
    "activation": lambda layer: mock.patch.object(layer.config, "activation_func", nn.functional.relu),
    "residual_sum": lambda layer: mock.patch.object(layer, "mlp_bda", lambda *_: lambda x, before, _: x[0] - before),
    "child": lambda layer: mock.patch.dict(layer._modules, mlp=NoMLP()),
    "scripted_child": lambda layer: mock.patch.dict(layer._modules, input_layernorm=scripted(nn.LayerNorm(32))),
}


def scripted(module):
    with warnings.catch_warnings(action="ignore"):  # it is deprecated
        return torch.jit.script(module)


class NoMLP(nn.Module):
    def forward(self, hidden, **_):
        return hidden, None


@checks.each(CHANGES)
def a_change_between_calls_takes_effect(run, name):
    engine = MegatronGeneration(run.model, max_new_tokens=3, greedy=True)
    before = engine.generate(PROMPTS)
    with CHANGES[name](run.layer):
        engine.submit(PROMPTS)
        changed = engine.step() + engine.step() + engine.step()
        assert_on_policy(run.model, changed)
    assert (changed[1].logprobs - before[1].logprobs).abs().max() > 1e-3
    assert engine.generate(PROMPTS)[1].logprobs.equal(before[1].logprobs)


@checks.add
def every_hook_runs(run):
    engine = MegatronGeneration(run.model, max_new_tokens=1)
    for path in PATHS:
        seen = []
        with run.layer.get_submodule(path).register_forward_pre_hook(lambda module, _: seen.append(module.training)):  # noqa: B023
            engine.generate(PROMPTS)
        assert seen == [False], path


@checks.add
def a_layer_that_gets_more_arguments_runs_megatrons_code(run):
    def add_angles(_, args, options):
        return args, options | {"rotary_pos_emb": torch.arange(7.0).view(7, 1, 1, 1).expand(7, 1, 1, 16)}

    engine = MegatronGeneration(run.model, max_new_tokens=1, greedy=True)
    (plain,) = engine.generate(PROMPTS[1:])
    with run.layer.register_forward_pre_hook(add_angles, with_kwargs=True):
        (direct,) = engine.generate(PROMPTS[1:])
        with run.layer.self_attention.register_forward_hook(lambda *_: None):
            (megatrons,) = engine.generate(PROMPTS[1:])
    torch.testing.assert_close(direct.logprobs, megatrons.logprobs, atol=1e-5, rtol=0)
    assert (direct.logprobs - plain.logprobs).abs() > 1e-3


@checks.each(["parameter", "module"])
def a_replaced_weight_outdates_the_cache(run, what):
    model = rlcore.load_pretrained(run.folders["qwen3", 2])
    engine, layer = MegatronGeneration(model, max_new_tokens=4), model[0].decoder.layers[0]
    engine.submit(PROMPTS)
    engine.step()
    engine.step()
    if what == "module":
        layer.input_layernorm = copy.deepcopy(layer.input_layernorm)
        layer.input_layernorm.weight.data /= 2
    else:
        layer.input_layernorm.weight = nn.Parameter(layer.input_layernorm.weight.data / 2)
    assert_on_policy(model, engine.step() + engine.step(), first=2)


@checks.add
def one_weight_that_is_emptied_between_steps_is_refused(run):
    model = rlcore.load_pretrained(run.folders["qwen3", 2])
    engine, weight = MegatronGeneration(model, max_new_tokens=4), model[0].decoder.layers[1].mlp.linear_fc2.weight
    engine.submit(PROMPTS)
    engine.step()
    weight.data = weight.data.clone()
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="offloaded"):
        engine.step()


@checks.add
def a_stop_function_may_call_another_engine(run):
    judge, verdicts = MegatronGeneration(run.model, max_new_tokens=2), []

    def stop(_):
        verdicts.extend(judge.generate(PROMPTS))

    rollouts = MegatronGeneration(run.model, max_new_tokens=3).generate(PROMPTS[1:], stop=stop)
    assert_on_policy(run.model, rollouts + verdicts + judge.generate(PROMPTS))


@checks.add
def a_stop_function_may_not_score_the_model(run):
    engine = MegatronGeneration(run.model, max_new_tokens=3)
    rollouts = engine.generate(PROMPTS)
    with pytest.raises(RuntimeError, match="an engine is generating with this model"):
        engine.generate(PROMPTS, stop=lambda _: assert_on_policy(run.model, rollouts))
    assert_on_policy(run.model, rollouts)


@checks.add
def an_unusual_setting_keeps_the_norms_too(run):
    engine = MegatronGeneration(run.model, max_new_tokens=1)
    with mock.patch.object(_direct, "few_rows_rms_norm", wraps=_direct.few_rows_rms_norm) as norm:
        with mock.patch.object(run.layer.config, "fp32_residual_connection", True):
            engine.generate(PROMPTS)
        assert not norm.called
        engine.generate(PROMPTS)
        assert norm.called


@checks.add
def a_write_to_adapters_that_came_between_steps_outdates_the_cache(run):
    model = rlcore.load_pretrained(run.folders["qwen3", 2])
    engine = MegatronGeneration(model, max_new_tokens=4)
    engine.submit(PROMPTS)
    engine.step()
    rlcore.add_lora(model, rank=2, alpha=2)
    engine.step()
    with torch.no_grad():
        for parameter in filter(lambda x: x.requires_grad, model[0].parameters()):
            parameter.normal_(0, 0.3)
    assert_on_policy(model, engine.step() + engine.step(), first=2)


@checks.add
def a_call_leaves_the_modules_as_they_were_and_the_engine_is_freed_at_once(run):
    def attributes():
        return [(module.training, set(vars(module))) for module in run.model[0].modules()]

    engine = MegatronGeneration(run.model, max_new_tokens=4)
    engine.submit(PROMPTS)
    engine.step()
    before = attributes()
    with run.layer.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        engine.step()
    engine.step()
    assert attributes() == before and all(training and "forward" not in names for training, names in before)
    runner = weakref.ref(engine._stepper.runner)
    gc.collect()
    gc.disable()
    del engine
    gc.enable()
    assert runner() is None


@checks.each(["dense", "adapters", "routes", "waiting_for_reuse"])
def calls_outside_the_layers_do_not_grow_with_the_model(run, kind):
    def count(layers):
        model = rlcore.load_pretrained(run.folders["qwen3_moe" if kind == "routes" else "qwen3", layers])
        if kind == "adapters":
            rlcore.add_lora(model, rank=2, alpha=2)
        options = {"record": ["routed_experts"] * (kind == "routes"), "reuse_prefixes": kind == "waiting_for_reuse"}
        engine = MegatronGeneration(model, max_new_tokens=8, max_batch=2, **options)
        engine.submit(PROMPTS * 2)
        return calls_of_a_step(engine, model)

    shallow, deep = count(2), count(4)
    assert shallow.outside == deep.outside
    assert shallow.total < deep.total


GIB = 1 << 30


@checks.add
def the_default_cache_of_a_gpu_is_the_free_memory_less_a_reserve(run):
    def budget(device_type, free, **options):
        settings = MegatronGeneration(run.model, max_new_tokens=1, **options)._settings
        with mock.patch.object(settings.view, "layers", lambda: range(36)):
            return _cache.default_budget(settings, device_type, free)

    assert 55 * GIB < budget("cuda", 60 * GIB) < 57 * GIB
    assert budget("cuda", 60 * GIB, max_batch=100_000) < budget("cuda", 60 * GIB)
    assert budget("cuda", 2 * GIB) == GIB
    assert budget("cuda", 60 * GIB, kv_cache="offload") == 30 * GIB
    assert budget("cuda", 60 * GIB, kv_cache="keep") == budget("cpu", 60 * GIB) == 30 * GIB


class Peak(Watch):
    peak = 0

    def __torch_dispatch__(self, *args, **kwargs):
        result = super().__torch_dispatch__(*args, **kwargs)
        self.peak = max(self.peak, self.live_bytes())
        return result


@checks.each(["qwen3", "qwen3_moe"])
def the_reserve_holds_the_largest_pass(run, family):
    engine = MegatronGeneration(rlcore.load_pretrained(run.folders[family, 2]), max_new_tokens=2, max_batch=40)
    engine.submit([[own, *range(100), *range(100), 1, 2, 3] for own in range(40)])
    with Peak() as watch:
        engine.step()
    assert engine.usage.computed_tokens == 40 * 204
    reserved = _cache.pass_bytes(engine._settings)
    assert reserved / 4 < watch.peak - engine.usage.cache_bytes < reserved


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folders = {}
    for family, settings in (("qwen3", {}), ("qwen3_moe", {"mlp_only_layers": []})):
        for layers in (2, 4):
            folders[family, layers] = str(tmp_path_factory.mktemp(family))
            t.save_tiny(folders[family, layers], family, num_hidden_layers=layers, **settings)
    return checks.run(1, start, folders)


@pytest.mark.parametrize("check", checks)
def test_direct_layers(outcomes, check):
    outcomes.assert_passed(check)
