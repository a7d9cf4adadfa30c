"""A folder that cannot be loaded is refused on every rank, with the reason."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import rlcore
from tests.checks import Checks
from tests.ranks import same_error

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
