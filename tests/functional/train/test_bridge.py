"""Models as the real Megatron-Bridge builds and wraps them, on the stand-in for Transformer Engine's kernels."""

import contextlib
import os
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import rlcore
from tests import tiny as t
from tests import trees
from tests.checks import Checks
from tests.gpu.cases import LOSS, assert_as_accurate, own_batch, references, save_checkpoint
from tests.gpu.rollouts import NEW_TOKENS, PROMPTS, batch_of
from tests.launch import code_of
from tests.ranks import run_ranks

pytestmark = pytest.mark.bridge

BATCH = trees.random_tree(7, rows=14)
CUTS = {
    "padded": {"micro_batch_size": 3},
    "packed": {"max_tokens": 48},
    "trees": {"max_tokens": 48, "share_prefixes": True},
}
MODELS = {
    "tied": ("qwen3", {}),
    "untied": ("qwen3", {"tie_word_embeddings": False}),
    "even": ("qwen3", {"vocab_size": 102, "tie_word_embeddings": False}),  # as TP2 needs without padding
    "moe": ("qwen3_moe", {"mlp_only_layers": []}),
}
# More padding than real tokens, so that scoring it could not pass for rounding.
PADDED = {"should_pad_vocab": True, "make_vocab_size_divisible_by": 128}
SEQUENCE_PARALLEL = PADDED | {"sequence_parallel": True}


@dataclass(frozen=True)
class Case:
    model: str
    ranks: int = 1
    layout: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    provider: bool = False  # Bridge's older way to build, and for some families its only one
    wrap_ddp: bool = False  # rlcore's, in place of Bridge's
    dtype: torch.dtype = torch.bfloat16


CASES = {
    "defaults": Case("tied"),
    "tp2-sp": Case("tied", 2, {"tp": 2}, SEQUENCE_PARALLEL),
    "tp2-provider": Case("untied", 2, {"tp": 2}, PADDED, provider=True),
    "tp2-sp-float32": Case("tied", 2, {"tp": 2}, SEQUENCE_PARALLEL, dtype=torch.float32),
    "tp2-wrap_ddp": Case("tied", 2, {"tp": 2}, PADDED, wrap_ddp=True),
    "pp2": Case("tied", 2, {"pp": 2}),
    "dp2-without-apex": Case("untied", 2, {}, {"gradient_accumulation_fusion": False}),
    "moe-ep2-provider": Case("moe", 2, {"ep": 2}, {"moe_aux_loss_coeff": 0.0}, provider=True),
}


class Built(NamedTuple):
    model: list
    folder: str
    dtype: torch.dtype

    def assert_accurate(self, actual, batch, select):
        """`select` takes what `actual` should equal out of transformers' results."""
        if self.dtype == torch.float32:
            t.assert_matches(actual, select(t.expected(self.folder, batch)))
        else:
            assert_as_accurate(actual, *map(select, references(self.folder, batch)))


def install_stand_in():
    from tests.te import stand_in

    stand_in.install()


def build(case, folder):
    install_stand_in()
    from megatron.bridge import AutoBridge

    rlcore.init_distributed(**case.layout)
    bridge = AutoBridge.from_hf_pretrained(folder)
    config = bridge.to_megatron_provider() if case.provider else bridge.get_model_config()
    kinds = {"tp": "tensor", "pp": "pipeline", "ep": "expert"}
    sizes = {f"{kinds[kind]}_model_parallel_size": size for kind, size in case.layout.items()}
    for name, value in (sizes | case.settings).items():
        setattr(config, name, value)
    wrapping = {"wrap_with_ddp": False} if case.wrap_ddp else {"ddp_config": t.ddp_config(distributed=True)}
    if case.provider:
        config.finalize()
        model = config.provide_distributed_model(**wrapping)
    else:
        model = bridge.get_model(config, **wrapping)
    assert model[0].config.params_dtype == case.dtype
    assert model[0].config.gradient_accumulation_fusion == case.settings.get("gradient_accumulation_fusion", True)
    return Built(rlcore.wrap_ddp(model) if case.wrap_ddp else model, folder, case.dtype)


checks = Checks()


@checks.each(CUTS)
def scores(built, cut):
    actual = rlcore.megatron_forward_backward(built.model, BATCH, rlcore.LogprobsPostProcessor(), **CUTS[cut])
    built.assert_accurate(actual, BATCH, lambda result: {"logprobs": result["tokens"]["logprobs"]})


@contextlib.contextmanager
def output_layer_products():
    """Yields a mock that counts the products of Megatron's own linear layer, which only the output layer is."""
    from megatron.core.tensor_parallel import ColumnParallelLinear

    product = ColumnParallelLinear._forward_impl
    with mock.patch.object(ColumnParallelLinear, "_forward_impl", autospec=True, side_effect=product) as spy:
        yield spy


def check_gradients(built, processor, cut):
    """Returns whether this rank computed whole logits."""
    t.zero_gradients(built.model)
    with output_layer_products() as products:
        rlcore.megatron_forward_backward(built.model, own_batch(BATCH), processor, **CUTS[cut])
    built.assert_accurate(t.whole_gradients(built.model), BATCH, lambda result: result["gradients"])
    return products.called


@checks.each(CUTS)
def gradients_through_the_fused_head(built, cut):
    assert not check_gradients(built, LOSS, cut)


@checks.add
def gradients_through_logits(built):
    from megatron.core import parallel_state

    processor = rlcore.LossPostProcessor(t.example_loss, entropy=True, fused_head=False)
    assert check_gradients(built, processor, "packed") == parallel_state.is_pipeline_last_stage()


@checks.add
def generation(built):
    engine = rlcore.MegatronGeneration(built.model, max_new_tokens=NEW_TOKENS, stop_token_ids=[], seed=3)
    rollouts = engine.generate(PROMPTS, n=3)
    batch = batch_of([torch.tensor(rollout.prompt_ids + rollout.token_ids) for rollout in rollouts])
    actual = {"logprobs": torch.cat([rollout.logprobs for rollout in rollouts])}
    built.assert_accurate(actual, batch, lambda result: {"logprobs": result["tokens"]["logprobs"][batch["token_mask"]]})


@pytest.fixture(scope="module")
def checkpoint(tiny, tmp_path_factory):
    if "RLCORE_TEST_BRIDGE" not in os.environ:
        pytest.fail("run these tests with make test-bridge")

    def folder(model, dtype=torch.bfloat16):
        family, settings = MODELS[model]
        if dtype == torch.float32:
            return tiny(family, **settings)
        path = str(tmp_path_factory.mktemp(model))
        save_checkpoint(tiny(family, **settings), path)
        return path

    return folder


@pytest.fixture(scope="module", params=CASES)
def outcomes(request, checkpoint):
    case = CASES[request.param]
    return checks.run(case.ranks, build, case, checkpoint(case.model, case.dtype))


@pytest.mark.parametrize("name", checks)
def test_bridges_model_agrees_with_transformers(outcomes, name):
    outcomes.assert_passed(name)


def run_page(folder, workspace):
    install_stand_in()
    os.chdir(workspace)
    code = code_of("docs/guides/bridge.md")[0]
    names = {}
    exec(code.replace("Qwen/Qwen3-0.6B", folder), names)
    return dict(rlcore.export_weights(names["model"]))


def test_the_manuals_code_trains_and_saves(checkpoint, tmp_path):
    from transformers import AutoModelForCausalLM

    folder = checkpoint("even")
    trained, _ = run_ranks(2, run_page, folder, tmp_path)
    before, saved = (AutoModelForCausalLM.from_pretrained(x).state_dict() for x in (folder, tmp_path / "trained"))
    torch.testing.assert_close(saved, trained, rtol=0, atol=0)
    assert not any(torch.equal(saved[name], weight) for name, weight in before.items() if weight.ndim == 2)
