import pytest
import torch
from safetensors.torch import load_file

import rlcore
from tests.gpu.cases import cases, every_case, on_host


def exported(load):
    return on_host(rlcore.export_weights(load()))


@every_case
def test_export_returns_the_checkpoint_bit_for_bit(run, checkpoint, case):
    stored = load_file(f"{checkpoint(case.family)}/model.safetensors")
    for weights in run(case, exported):
        torch.testing.assert_close(weights, stored, atol=0, rtol=0)


def automatic_dtypes(load):
    return {parameter.dtype for parameter in load(dtype="auto")[0].parameters()}


@cases("dense")
def test_the_automatic_dtype_is_the_checkpoints(run, case):
    assert run(case, automatic_dtypes) == [{torch.bfloat16}]


def check_residence_with_an_fp8_weight(load):
    from transformer_engine.pytorch import DType, Float8Tensor

    from rlcore._megatron import ModelView

    view = ModelView(load())
    layer = view.cores[0].decoder.layers[0].self_attention.linear_proj
    weight = Float8Tensor(
        layer.weight.shape,
        layer.weight.dtype,
        data=torch.zeros_like(layer.weight, dtype=torch.uint8),
        fp8_scale_inv=torch.ones(1, device=view.device),
        fp8_dtype=DType.kFloat8E4M3,
        device=view.device,
    )
    layer.weight = torch.nn.Parameter(weight)
    assert layer.weight.untyped_storage().nbytes() == 0  # its bytes are in another tensor
    view.check_resident(training=False)


@cases("dense")
@pytest.mark.needs_te
def test_an_fp8_weight_does_not_look_offloaded(run, case):
    run(case, check_residence_with_an_fp8_weight)
