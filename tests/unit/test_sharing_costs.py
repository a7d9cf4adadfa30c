"""From a model's sizes to the decision whether to take Transformer Engine's attention over."""

import types
from unittest import mock

import numpy as np
import pytest
import torch

from rlcore.batching import Work, read_batch
from rlcore.train import _costs
from tests import trees

QWEN3_8B = types.SimpleNamespace(
    hidden_size=4096,
    ffn_hidden_size=12288,
    num_attention_heads=32,
    num_query_groups=8,
    kv_channels=128,
    gated_linear_unit=True,
    num_moe_experts=None,
)


def sharing_pays(prompt, answer):
    view = types.SimpleNamespace(config=QWEN3_8B, device=torch.device("cuda"), layers=list)
    with mock.patch.object(_costs, "_carried_memory", return_value=(0, 0)):
        costs = _costs.estimate_costs(view, None, 1 << 17, training=True)
    return costs.sharing_pays(Work.shared(read_batch(trees.groups(1, 8, prompt, answer))), np.arange(8))


@pytest.mark.parametrize(
    ("prompt", "answer", "pays"), [(512, 15000, False), (256, 4096, False), (4096, 4096, True), (8192, 256, True)]
)
def test_under_flash_attention_2_only_a_long_prompt_pays(prompt, answer, pays):
    assert sharing_pays(prompt, answer) == pays


@pytest.mark.skipif(not hasattr(torch.nn.attention, "restore_flash_attention_impl"), reason="torch has only version 2")
def test_under_flash_attention_3_a_short_one_does_too():
    """All but the import of the package, and the replacement of the operators, is torch's own."""
    with mock.patch.dict(torch.nn.attention._registry._FLASH_ATTENTION_IMPLS, FA3=mock.Mock()):
        torch.nn.attention.activate_flash_attention_impl("FA3")
        try:
            assert sharing_pays(256, 4096)
        finally:
            torch.nn.attention.restore_flash_attention_impl()
    assert not sharing_pays(256, 4096)
