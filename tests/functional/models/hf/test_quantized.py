"""A quantized folder is refused with lines of code, and those lines make a folder that loads."""

import contextlib
import tempfile
import textwrap
from pathlib import Path

import pytest
import torch

import rlcore
from tests import folders as f
from tests import tiny as t
from tests.checks import Checks

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCK = 2
checks = Checks()


def fp8(stored):
    """The files' tensors, and the values that they stand for."""
    files, values = dict(stored), {name: x.bfloat16().float() for name, x in stored.items()}
    for name in [name for name in stored if "proj" in name and name.endswith("weight")]:
        files[name] = (stored[name] * 4).to(torch.float8_e4m3fn)
        files[f"{name}_scale_inv"] = torch.full([size // BLOCK for size in stored[name].shape], 0.25)
        values[name] = files[name].float() / 4
    return files, values


def mxfp4(stored):
    files, values = dict(stored), {name: x.bfloat16().float() for name, x in stored.items()}
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = files.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator)
        files[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        files[f"{name}_scales"] = torch.full(codes.shape[:3], 127 - 4, dtype=torch.uint8)
        values[name] = (FP4[codes] / 16).flatten(2).transpose(1, 2)
    return files, values


FP8_CONFIG = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
CASES = {
    "qwen3": ("qwen3", fp8, {"quantization_config": FP8_CONFIG}),
    "kimi_k2": ("deepseek_v3-lite", fp8, {"quantization_config": FP8_CONFIG, "model_type": "kimi_k2"}),
    "gpt_oss": ("gpt_oss", mxfp4, {"quantization_config": {"quant_method": "mxfp4"}}),
}


def start(folders, scratch):
    rlcore.init_distributed()
    return folders, scratch


@checks.each(CASES)
def the_lines_of_the_error_dequantize(run, name):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    (folders, scratch), (family, quantize, fields) = run, CASES[name]
    root, values = Path(tempfile.mkdtemp(dir=scratch)), {}

    def files_of(stored):
        files, of_files = quantize(stored)
        values.update(of_files)
        return files

    source = f.edited_copy(folders[family], root / "quantized", fields, files_of)
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a"))).save_pretrained(source)
    with pytest.raises(ValueError, match="quantization_config") as refusal:
        rlcore.load_pretrained(source)
    with contextlib.chdir(root):
        exec(textwrap.dedent(str(refusal.value).partition("\n\n")[2]))
    loaded = dict(rlcore.export_weights(rlcore.load_pretrained(root / "dequantized")))
    t.assert_matches(loaded, values, tolerance=2e-3)  # an expert bias stays in float32
    assert (root / "dequantized/tokenizer.json").exists()


@checks.add
def scaled_fp8_tensors_are_refused_without_their_config_too(run):
    folders, scratch = run
    folder = f.edited_copy(folders["qwen3"], scratch / "no-config", None, lambda stored: fp8(stored)[0])
    with pytest.raises(ValueError, match="float8_e4m3fn; quantized weights"):
        rlcore.load_pretrained(folder)


@pytest.fixture(scope="module")
def outcomes(tiny, tmp_path_factory):
    folders = {name: tiny(name) for name in ("qwen3", "deepseek_v3-lite")}
    folders["gpt_oss"] = tiny("gpt_oss", intermediate_size=32)
    return checks.run(1, start, folders, tmp_path_factory.mktemp("quantized"))


@pytest.mark.parametrize("check", checks)
def test_quantized_folders(outcomes, check):
    outcomes.assert_passed(check)
