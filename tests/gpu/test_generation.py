from unittest import mock

import pytest
import torch

import rlcore
from rlcore._megatron.step._known import is_autocasting
from tests import adapters as a
from tests import tiny as t
from tests.calls import calls_of_a_step
from tests.gpu.cases import Case, assert_as_accurate, cases, every_case, references
from tests.gpu.rollouts import NEW_TOKENS, PROMPTS, SAMPLES, batch_of, generated
from tests.ranks import run_ranks


@every_case
def test_rollouts_logprobs_are_as_accurate_as_transformers(run, checkpoint, case):
    for rows, logprobs in run(case, generated):
        assert len(logprobs) == len(PROMPTS) * SAMPLES * NEW_TOKENS
        batch = batch_of(rows)
        results = references(checkpoint(case.family), batch)
        exact, rounded = ({"logprobs": x["tokens"]["logprobs"][batch["token_mask"]]} for x in results)
        assert_as_accurate({"logprobs": logprobs}, exact, rounded)


def generated_with_adapters(load, path):
    results = []
    for sequence_parallel in (True, False):
        model = load(sequence_parallel=sequence_parallel)
        rlcore.load_adapter(model, path)
        results.append(generated(lambda model=model: model))
    return results


@pytest.mark.parametrize("case", [Case("llama-biases", 2, {"tp": 2})], ids=["biases-tp2"])
def test_rollouts_with_adapters_are_as_accurate_as_pefts(run, checkpoint, case, tmp_path):
    pytest.importorskip("peft")
    folder = checkpoint(case.family)
    path = a.save_with_peft(folder, tmp_path)
    for rows, logprobs in run(case, generated_with_adapters, path)[0]:
        batch = batch_of(rows)
        results = (a.expected(folder, path, batch, dtype) for dtype in (torch.float64, torch.bfloat16))
        exact, rounded = ({"logprobs": x["tokens"]["logprobs"][batch["token_mask"]]} for x in results)
        assert_as_accurate({"logprobs": logprobs}, exact, rounded)


def count_calls(load):
    def count(model):
        engine = rlcore.MegatronGeneration(model, max_new_tokens=8)
        engine.submit([[1, 2]] * 128)
        return calls_of_a_step(engine, model).total

    model = load()
    assert "transformer_engine" in type(model[0].module.decoder.layers[0].mlp.linear_fc1).__module__
    return count(model), count(rlcore.wrap_ddp(model, t.ddp_config(distributed=True, overlap=True)))


@pytest.mark.needs_te
def test_a_step_of_36_dense_layers_makes_at_most_20000_python_calls(backend, tmp_path):
    t.save_tiny(tmp_path, "qwen3", num_hidden_layers=36)
    ((plain, with_ddps_hooks),) = run_ranks(1, Case("qwen3").enter, str(tmp_path), count_calls, backend=backend)
    assert max(plain, with_ddps_hooks) <= 20_000


class Wrapped(torch.nn.Parameter):
    """As a quantized weight is, it is not of the plain class."""


def own_forwards(load):
    """How often Transformer Engine multiplies in a pass, as one thing after another is made unusual."""
    from transformer_engine.pytorch.module import layernorm_linear
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager

    model = load()
    first, second, third, _ = (layer.mlp.linear_fc1 for layer in model[0].module.decoder.layers)
    engine = rlcore.MegatronGeneration(model, max_new_tokens=1)

    def products():
        with mock.patch.object(layernorm_linear, "general_gemm", wraps=layernorm_linear.general_gemm) as gemm:
            engine.generate([[1, 2]])
        return gemm.call_count

    counts = [products()]
    first.weight = Wrapped(first.weight.data)
    counts.append(products())
    second.__class__ = type("Subclass", (type(second),), {})
    counts.append(products())
    third.register_forward_hook(lambda *_: None)  # it runs around the direct product
    counts.append(products())
    with torch.autocast(first.weight.device.type, torch.bfloat16):
        counts.append(products())
    with mock.patch.object(FP8GlobalStateManager, "is_fp8_enabled", lambda: True):  # the stand-in has no FP8
        assert is_autocasting(first.weight.device)
    return counts


@cases("dense")
@pytest.mark.needs_te
def test_unusual_layers_keep_transformer_engines_forward(run, case):
    assert run(case, own_forwards) == [[0, 1, 2, 2, 8]]
