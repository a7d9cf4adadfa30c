"""Loading, exporting and saving."""

import json
import os
import shutil
import socket
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import rlcore
from tests import tiny as t
from tests.ranks import run_ranks, same_error

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def score(name, layout, batch):
    rlcore.init_distributed(**layout)
    model = rlcore.load_pretrained(name)
    size = sum(parameter.numel() for parameter in model[0].parameters())
    return rlcore.megatron_forward_backward(model, batch, rlcore.LogprobsPostProcessor(), micro_batch_size=2), size


@pytest.mark.parametrize(("ranks", "layout"), [(2, {"pp": 2}), (3, {"tp": 3})], ids=["pp2", "tp3"])
def test_a_real_model_matches_transformers(ranks, layout):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(SMOL)(
        ["The capital of France is Paris.", "Two and two make four, as any child knows."],
        padding=True,
        padding_side="right",
        return_tensors="pt",
    )
    batch = {"input_ids": tokens.input_ids, "input_lengths": tokens.attention_mask.sum(1)}
    with torch.no_grad():
        logits = t.aligned_logits(AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), batch)
    wanted = logits.log_softmax(2).gather(2, tokens.input_ids[..., None])[..., 0] * tokens.attention_mask
    wanted[:, 0] = 0
    for scores, size in run_ranks(ranks, score, SMOL, layout, batch):
        t.assert_matches(scores, {"logprobs": wanted}, 1e-3)
        assert size < 0.62 * 135e6


def export_and_save(folder, layout, path):
    rlcore.init_distributed(**layout)
    model = rlcore.load_pretrained(folder)
    stored = {name: x for file in Path(folder).glob("*.safetensors") for name, x in load_file(file).items()}
    exported = list(rlcore.export_weights(model))
    assert len(exported) == len(stored)
    t.assert_matches(dict(exported), stored, 0)
    for _, tensor in exported:
        tensor.zero_()  # they are copies
    rlcore.save_pretrained(model, path, max_shard_bytes=10_000)
    rlcore.save_pretrained(model, path, max_shard_bytes=50_000)
    same_error(OSError, "rank 0: .*config.json", lambda: rlcore.save_pretrained(model, path / "config.json"))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {"tp": 2, "pp": 2}),
        ("qwen2", {"tp": 2, "pp": 2, "vpp": 2}),
        ("qwen3_moe", {"tp": 2, "ep": 2, "pp": 2}),
    ],
)
def test_export_and_save(tiny, tmp_path, family, layout):
    run_ranks(4, export_and_save, tiny(family), layout, tmp_path)
    batch = t.make_batch([9, 9])
    assert torch.equal(*(t.aligned_logits(t.transformers_model(str(path)), batch) for path in (tmp_path, tiny(family))))
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert {file.name for file in tmp_path.glob("*.safetensors")} == set(index["weight_map"].values())


def check_refusals(folder, scratch):
    with pytest.raises(ValueError, match="3 does not divide the world size of 2"):
        rlcore.init_distributed(tp=3)
    rlcore.init_distributed(tp=2)
    original = json.loads(Path(folder, "config.json").read_text())
    scratch = shutil.copytree(folder, scratch / str(dist.get_rank()))
    for pattern, settings in [
        ("architecture 'gpt2'", {"model_type": "gpt2"}),
        (
            "sliding-window",
            {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1, "layer_types": None},
        ),
        ("rope_type='yarn'", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4}}),
        ("hidden_act='gelu'", {"hidden_act": "gelu"}),
        ("quantization_config", {"quantization_config": {"quant_method": "awq"}}),
        ("1 key-value heads are not divisible by tp = 2", {"num_key_value_heads": 1}),
        ("config.json implies", {"intermediate_size": 50}),
        ("no tensor 'model.layers.4", {"num_hidden_layers": 5, "layer_types": None}),
    ]:
        (scratch / "config.json").write_text(json.dumps(original | settings))
        same_error(ValueError, pattern, lambda: rlcore.load_pretrained(scratch))
    (scratch / "config.json").write_bytes(
        b"\xef\xbb\xbf" + json.dumps(original, indent=1).replace("\n", "\r\n").encode()
    )
    rlcore.load_pretrained(scratch)
    if dist.get_rank() == 1:
        next(scratch.glob("*.safetensors")).write_bytes(b"cut short")
    same_error(ValueError, "rank 1: .* is damaged", lambda: rlcore.load_pretrained(scratch))
    same_error(OSError, "no model folder", lambda: rlcore.load_pretrained("./missing"))
    if not torch.cuda.is_available():  # only Megatron is told that the CPU is a GPU
        with pytest.raises((AssertionError, RuntimeError)):
            torch.zeros(1).cuda()


def test_unsupported_models_are_refused_by_name(tiny, tmp_path):
    run_ranks(2, check_refusals, tiny("qwen2"), tmp_path)


def join_by_slurm_variables(port):
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    os.environ |= {"SLURM_PROCID": str(1 - rank), "SLURM_NTASKS": "2", "SLURM_LOCALID": "0"}
    with pytest.raises(RuntimeError, match="MASTER_ADDR"):
        rlcore.init_distributed()
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    rlcore.init_distributed(timeout=60)
    return dist.get_rank(), dist.get_world_size()


def test_ranks_come_from_slurm():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    assert run_ranks(2, join_by_slurm_variables, port) == [(1, 2), (0, 2)]
