"""Each family's own layers and settings among Transformer Engine's."""

import pytest
import torch
from safetensors.torch import load_file

import rlcore
from tests import tiny as t
from tests.gpu.cases import LOSS, TREE, Case, assert_as_accurate, on_host, own_batch, references
from tests.gpu.rollouts import batch_of, generated

TP2 = (2, {"tp": 2})
CASES = [
    Case("llama-biases", *TP2),
    Case("llama-mlp-bias"),
    Case("mistral"),
    Case("qwen2-window", 2, {"pp": 2}),
    Case("qwen3-yarn"),
    Case("qwen3-one-key-head", *TP2),
    Case("glm4_moe", 2, {"ep": 2}),
    Case("deepseek_v3", *TP2),
    Case("deepseek_v3-lite"),
    Case("qwen3_5_text", *TP2),
    Case("qwen3_5_moe_text", 2, {"tp": 2, "ep": 2}),
    Case("qwen3_next"),
    Case("gpt_oss", 2, {"tp": 2, "ep": 2}),
]


def weights_gradients_and_rollouts(load):
    model, gradients = rlcore.wrap_ddp(load()), []
    for cutting in ({"max_tokens": 48}, {"max_tokens": 48, "share_prefixes": True}, {"micro_batch_size": 8}):
        t.zero_gradients(model)
        rlcore.megatron_forward_backward(model, own_batch(TREE), LOSS, **cutting)
        gradients.append(on_host(t.whole_gradients(model)))
    return on_host(rlcore.export_weights(model)), gradients, generated(lambda: model)


@pytest.mark.parametrize("case", CASES, ids=[case.family for case in CASES])
def test_a_family_is_as_accurate_as_transformers(run, checkpoint, case):
    folder = checkpoint(case.family)
    exact, rounded = references(folder, TREE)
    for weights, gradients, (rows, logprobs) in run(case, weights_gradients_and_rollouts):
        # transformers keeps some routers in float32, which rlcore only computes in.
        torch.testing.assert_close(weights, load_file(f"{folder}/model.safetensors"), atol=0, rtol=0, check_dtype=False)
        for actual in gradients:
            assert_as_accurate(actual, exact["gradients"], rounded["gradients"])
        batch = batch_of(rows)
        drawn = ({"logprobs": x["tokens"]["logprobs"][batch["token_mask"]]} for x in references(folder, batch))
        assert_as_accurate({"logprobs": logprobs}, *drawn)
