import pytest
import torch

from rlcore.ops import few_rows_rms_norm


@pytest.mark.parametrize("rows", [0, 1, 7, 400])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_few_rows_rms_norm_is_rms_norm(rows, dtype, device):
    hidden = torch.randn(rows, 1, 200, device=device).to(dtype)[..., 5:178]  # as a key lies among the queries
    weight = torch.randn(173, device=device).to(dtype)
    exact = hidden.double() * (hidden.double().square().mean(-1, keepdim=True) + 0.1).rsqrt() * weight
    torch.testing.assert_close(few_rows_rms_norm(hidden.float(), weight, 0.1), exact.to(dtype))
