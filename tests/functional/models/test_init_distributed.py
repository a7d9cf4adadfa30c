"""Loading, exporting and saving."""

import json
import os
import shutil
import socket
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import rlcore
from tests import tiny as t
from tests.checks import Checks
from tests.ranks import run_ranks, same_error

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def score(name, layout, batch):
    rlcore.init_distributed(**layout)
    model = rlcore.load_pretrained(name)
    scores = rlcore.megatron_forward_backward(model, batch, rlcore.LogprobsPostProcessor(), micro_batch_size=2)
    return SimpleNamespace(scores=scores, parameters=sum(x.numel() for x in model[0].parameters()))


@pytest.fixture(scope="module")
def sentences():
    """A batch, and its logprobs in transformers."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    texts = ["The capital of France is Paris.", "Two and two make four, as any child knows."]
    tokens = AutoTokenizer.from_pretrained(SMOL)(texts, padding=True, padding_side="right", return_tensors="pt")
    batch = {"input_ids": tokens.input_ids, "input_lengths": tokens.attention_mask.sum(1)}
    with torch.no_grad():
        logits = t.aligned_logits(AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), batch)
    logprobs = logits.log_softmax(2).gather(2, tokens.input_ids[..., None])[..., 0] * tokens.attention_mask
    logprobs[:, 0] = 0
    return SimpleNamespace(batch=batch, logprobs=logprobs)


@pytest.fixture(scope="module", params=[(2, {"pp": 2}), (3, {"tp": 3})], ids=["pp2", "tp3"])
def real_model_ranks(request, sentences):
    ranks, layout = request.param
    return run_ranks(ranks, score, SMOL, layout, sentences.batch)


def test_a_real_model_matches_transformers(real_model_ranks, sentences):
    for rank in real_model_ranks:
        t.assert_matches(rank.scores, {"logprobs": sentences.logprobs}, 1e-3)


def test_a_rank_holds_only_its_part_of_a_real_model(real_model_ranks):
    assert max(rank.parameters for rank in real_model_ranks) < 0.62 * 135e6


exports = Checks()
EXPORT_LAYOUTS = {
    "llama": {"tp": 2, "pp": 2},
    "qwen2": {"tp": 2, "pp": 2, "vpp": 2},
    "qwen3_moe": {"tp": 2, "ep": 2, "pp": 2},
}


def load_and_save(folder, layout, path):
    """The second save replaces one that had more files."""
    rlcore.init_distributed(**layout)
    model = rlcore.load_pretrained(folder)
    rlcore.save_pretrained(model, path, max_shard_bytes=10_000)
    rlcore.save_pretrained(model, path, max_shard_bytes=50_000)
    stored = {name: x for file in Path(folder).glob("*.safetensors") for name, x in load_file(file).items()}
    return SimpleNamespace(model=model, stored=stored, path=path)


@exports.add
def each_stored_tensor_comes_out_once_and_unchanged(run):
    exported = list(rlcore.export_weights(run.model))
    assert len(exported) == len(run.stored)
    t.assert_matches(dict(exported), run.stored, 0)


@exports.add
def exported_tensors_are_copies(run):
    for _, tensor in list(rlcore.export_weights(run.model)):
        tensor.zero_()
    t.assert_matches(dict(rlcore.export_weights(run.model)), run.stored, 0)


@exports.add
def a_failure_to_write_raises_on_every_rank(run):
    file = run.path / "config.json"
    same_error(OSError, "rank 0: .*config.json", lambda: rlcore.save_pretrained(run.model, file))


@pytest.fixture(scope="module", params=EXPORT_LAYOUTS)
def saved(request, tiny, tmp_path_factory):
    original, path = tiny(request.param), tmp_path_factory.mktemp("saved")
    outcomes = exports.run(4, load_and_save, original, EXPORT_LAYOUTS[request.param], path)
    return SimpleNamespace(original=original, path=path, outcomes=outcomes)


@pytest.mark.parametrize("check", exports)
def test_export(saved, check):
    saved.outcomes.assert_passed(check)


def test_transformers_gets_the_same_logits_from_a_saved_model(saved):
    batch = t.make_batch([9, 9])
    logits = t.aligned_logits(t.transformers_model(str(saved.path)), batch)
    assert torch.equal(logits, t.aligned_logits(t.transformers_model(saved.original), batch))


def test_saving_again_leaves_no_stale_file(saved):
    index = json.loads((saved.path / "model.safetensors.index.json").read_text())
    assert {file.name for file in saved.path.glob("*.safetensors")} == set(index["weight_map"].values())


loading = Checks()
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
# name: the change to config.json, and what the error says
BAD_CONFIGS = {
    "architecture": ({"model_type": "gpt2"}, "architecture 'gpt2'"),
    "rope_type": ({"rope_parameters": DYNAMIC}, "rope_type='dynamic'"),
    "activation": ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
    "quantization": ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
    "odd_heads": (
        {"num_attention_heads": 6, "num_key_value_heads": 3},
        "3 key-value heads are not divisible by tp = 2",
    ),
    "other_shapes": ({"intermediate_size": 50}, "config.json implies"),
    "more_layers": ({"num_hidden_layers": 5, "layer_types": None}, "no tensor 'model.layers.4"),
}


def start_loading(folder, scratch):
    """Returns a function that makes a copy of the model for this rank alone."""
    rlcore.init_distributed(tp=2)
    return lambda: Path(shutil.copytree(folder, tempfile.mkdtemp(dir=scratch), dirs_exist_ok=True))


@loading.each(BAD_CONFIGS)
def a_config_is_refused_by_name(copy_model, name):
    change, pattern = BAD_CONFIGS[name]
    config = copy_model() / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    same_error(ValueError, pattern, lambda: rlcore.load_pretrained(config.parent))


@loading.add
def a_config_with_a_byte_order_mark_and_windows_newlines_loads(copy_model):
    config = copy_model() / "config.json"
    config.write_bytes(config.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    rlcore.load_pretrained(config.parent)


@loading.add
def a_file_that_is_damaged_on_one_rank_raises_on_both(copy_model):
    folder = copy_model()
    if dist.get_rank() == 1:
        next(folder.glob("*.safetensors")).write_bytes(b"cut short")
    same_error(ValueError, "rank 1: .* is damaged", lambda: rlcore.load_pretrained(folder))


@loading.add
def a_missing_folder_is_refused(_):
    same_error(OSError, "no model folder", lambda: rlcore.load_pretrained("./missing"))


@loading.add
def only_megatron_is_told_that_the_cpu_is_a_gpu(_):
    if not torch.cuda.is_available():
        with pytest.raises((AssertionError, RuntimeError)):
            torch.zeros(1).cuda()


@pytest.fixture(scope="module")
def loading_outcomes(tiny, tmp_path_factory):
    return loading.run(2, start_loading, tiny("qwen2"), tmp_path_factory.mktemp("copies"))


@pytest.mark.parametrize("check", loading)
def test_loading(loading_outcomes, check):
    loading_outcomes.assert_passed(check)


def check_indivisible_world():
    with pytest.raises(ValueError, match="3 does not divide the world size of 2"):
        rlcore.init_distributed(tp=3)
    rlcore.init_distributed(tp=2)


def test_a_layout_that_does_not_divide_the_world_is_refused_and_another_then_works():
    run_ranks(2, check_indivisible_world)


def join_by_slurm_variables(port):
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    os.environ |= {"SLURM_PROCID": str(1 - rank), "SLURM_NTASKS": "2", "SLURM_LOCALID": "0"}
    with pytest.raises(RuntimeError, match="MASTER_ADDR"):
        rlcore.init_distributed()
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    same_error(ValueError, "rank 0: tp must be", lambda: rlcore.init_distributed(tp=1 - rank, timeout=60))
    rlcore.init_distributed(timeout=60)
    return dist.get_rank(), dist.get_world_size()


def test_ranks_come_from_slurm():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    assert run_ranks(2, join_by_slurm_variables, port) == [(1, 2), (0, 2)]
