"""What the examples' --dtype means. CUDA is only pretended, to the examples, and so is the dtype of the model."""

import sys
from unittest import mock

import pytest
import torch

import rlcore
from tests.launch import ROOT, run_example
from tests.ranks import run_ranks
from tests.released.samples import STORED

MODEL = STORED / "model"


def run_grpo(output, steps, flags, on_cuda, models_dtype):
    """Returns the dtypes that the example asked `load_pretrained` for."""
    sys.path.insert(0, str(ROOT / "examples"))
    load_pretrained, asked = rlcore.load_pretrained, []

    def load(name, *, dtype, **options):
        asked.append(dtype)
        return load_pretrained(name, dtype=models_dtype if dtype == "auto" else dtype, **options)

    files = ["--model", MODEL, "--prompts", MODEL / "prompts.jsonl", "--output", output]
    with (
        mock.patch.object(rlcore, "load_pretrained", load),
        mock.patch("common.on_cuda", return_value=on_cuda),
        mock.patch("report.plot_rewards"),  # for speed
    ):
        run_example("grpo.py", *files, "--steps", steps, *flags)
    return asked


def dtypes_asked_for(output, steps, *flags, on_cuda, models_dtype=torch.bfloat16):
    return run_ranks(1, run_grpo, output, steps, flags, on_cuda, models_dtype)[0]


def test_a_run_saved_in_float32_resumes_in_float32_on_cuda(tmp_path):
    assert dtypes_asked_for(tmp_path, 1, on_cuda=False) == [torch.float32]
    assert dtypes_asked_for(tmp_path, 2, on_cuda=True) == [torch.float32]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--dtype", "bfloat16"]], ids=["auto", "by_name"])
def test_a_run_on_cuda_takes_the_models_dtype_and_resumes_in_it(tmp_path, flags):
    assert dtypes_asked_for(tmp_path, 1, on_cuda=True) == ["auto"]
    assert dtypes_asked_for(tmp_path, 2, *flags, on_cuda=True) == [torch.bfloat16]


@pytest.mark.slow
def test_a_float16_model_trains_in_float32(tmp_path):
    assert dtypes_asked_for(tmp_path, 1, on_cuda=True, models_dtype=torch.float16) == ["auto", torch.float32]
