"""`WeightSource` under vLLM's own transfer engine, from two expert-parallel ranks into vLLM's own models."""

import contextlib
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import rlcore
from tests import tiny as t
from tests.checks import Checks
from tests.functional.weights import EMBEDDING, scaled, stored_in
from tests.ranks import same_error
from tests.vllm.serving import TIMEOUT, ask, follow_recipe, serving
from tests.vllm.vllm_server import make_app, replace_cuda

# vLLM's experts need these sizes on a CPU, and it reads fields that transformers would fill in.
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "mistral": {},
    "qwen3_moe": {"moe_intermediate_size": 32},
    "glm4_moe": {"moe_intermediate_size": 32},
    "deepseek_v3": {"moe_intermediate_size": 32, "topk_method": "noaux_tc", "attention_bias": False},
    "gpt_oss": {
        "intermediate_size": 32,
        "rope_parameters": t.YARN | {"truncate": False, "beta_fast": 32.0, "beta_slow": 1.0},
    },
}
checks = Checks()


def set_up(url, folders):
    rlcore.init_distributed(ep=2)
    replace_cuda()
    return SimpleNamespace(url=url, folders=folders)


def load(run, family):
    dense = {} if t.has_experts(family) else {"expert_model_parallel_size": 1}
    return rlcore.load_pretrained(run.folders[family], dtype=torch.bfloat16, **dense)


def connect(run, family):
    ask(run.url, "load", folder=run.folders[family])
    return SimpleNamespace(**follow_recipe("vLLM", url=run.url, model=load(run, family)))


def update_and_compare(run, recipe, factor):
    recipe.update_server()
    report = ask(run.url, "report", factor=factor)
    assert report["compared"] > 20 and report["wrong"] == [], report
    assert report["calls"] == ["pause and clear", "start", "update", "finish", "resume"]
    return report


@checks.each(FAMILIES)
def two_updates_equal_vllms_own_load(run, family):
    recipe = connect(run, family)
    update_and_compare(run, recipe, 1)
    rlcore.load_weights(recipe.model, scaled(stored_in(run.folders[family]), 2))
    update_and_compare(run, recipe, 2)


@checks.each(["unpacked", "small_buffers"])
def vllm_holds_one_layers_experts_at_most(run, transport):
    from vllm.distributed.weight_transfer import nccl_engine

    def with_options(**fields):
        return real(**fields, packed=transport != "unpacked", packed_buffer_size_bytes=10_000)

    real = nccl_engine.NCCLTrainerInitInfo
    with mock.patch.object(nccl_engine, "NCCLTrainerInitInfo", with_options):
        recipe = connect(run, "qwen3_moe")
    stored = stored_in(run.folders["qwen3_moe"])
    experts = sum(x.nbytes for name, x in stored.items() if "layers.3.mlp.experts" in name)
    most_held = update_and_compare(run, recipe, 1)["most_held"]
    # vLLM pads this vocabulary, so it waits for the rest of the embedding until the update ends.
    assert most_held == experts + stored[EMBEDDING].nbytes, (most_held, experts)


@checks.add
def one_rank_can_read_the_metadata_and_it_is_in_vllms_order(run):
    from vllm.distributed.weight_transfer.base import layerwise_groups

    from rlcore.compat.vllm import WeightSource

    source = WeightSource(load(run, "deepseek_v3"))
    if dist.get_rank() == 1:
        names = source.owned_names(1)
        assert set(names) == stored_in(run.folders["deepseek_v3"]).keys()
        assert [name for group in layerwise_groups(names) for name in group] == names  # or sharded_rdt refuses
        assert {meta.dtype for meta in source.metadata} == {torch.bfloat16, torch.float32}


@checks.add
def an_offloaded_model_is_refused_on_every_rank_before_the_server_hears_of_it(run):
    recipe = connect(run, "qwen3_moe")
    source = recipe.WeightSource(recipe.model)
    rlcore.offload_after_refit(recipe.model)
    same_error(RuntimeError, "offloaded", source.iter_full)
    same_error(RuntimeError, "offloaded", recipe.update_server)
    rlcore.prepare_for_lp_inference(recipe.model)
    update_and_compare(run, recipe, 1)
    assert len(list(source.iter_full())) == len(source.metadata)


@checks.add
def on_cuda_the_export_keeps_to_one_stream(run):
    """The streams are mocks. As in vLLM's packed transfer, the one that asks changes within a bucket."""
    from rlcore.compat.vllm import WeightSource
    from rlcore.models.weights import _export

    @contextlib.contextmanager
    def on(stream):
        active.append(stream)
        yield
        active.pop()

    def assemble(*args):
        cuda.synchronize.assert_called_once()
        assert active[-1] is default
        return real(*args)

    active, default, real = [], object(), _export.assemble
    cuda = mock.Mock(stream=on, current_stream=lambda _: active[-1], default_stream=lambda _: default)
    source = WeightSource(load(run, "qwen3_moe"))
    source._device = torch.device("cuda", 0)
    with (
        mock.patch("rlcore.compat.vllm.torch", cuda=cuda),
        mock.patch.object(_export, "assemble", assemble),
        mock.patch.object(torch.Tensor, "record_stream", autospec=True) as record_stream,
    ):
        weights = source.iter_full()
        for meta in source.metadata:
            with on(mock.Mock()):
                name, tensor = next(weights)
                active[-1].wait_stream.assert_called_once_with(default)
                assert name == meta.name and len(active) == 1
                assert record_stream.call_args.args[-1] is active[-1] and tensor.shape == meta.shape
        assert next(weights, None) is None


def save_in_bfloat16(folder, family):
    t.save_tiny(folder, family, **FAMILIES[family])
    for file in Path(folder).glob("*.safetensors"):
        weights = load_file(file)
        save_file({name: x if "e_score" in name else x.bfloat16() for name, x in weights.items()}, file)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folders = {family: str(tmp_path_factory.mktemp(family)) for family in FAMILIES}
    for family, folder in folders.items():
        save_in_bfloat16(folder, family)
    with serving(make_app) as url:
        return checks.run(2, set_up, url, folders, timeout=TIMEOUT)


@pytest.mark.parametrize("check", checks)
def test_with_vllm(outcomes, check):
    outcomes.assert_passed(check)
