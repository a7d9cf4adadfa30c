"""The adapters and the batch that the LoRA tests share."""

import rlcore
from rlcore import megatron_forward_backward
from tests import tiny as t
from tests.functional.training import EXAMPLE

BATCH = t.make_batch([13, 9, 21, 4, 9, 16])
BATCH["input_ids"][:3, :7] = BATCH["input_ids"][0, :7]  # a prefix to share
ADAPTERS = {
    "all": {"target_modules": "all-linear"},
    # Gaps in both fused layers, sizes that vary, and nothing on the first of two stages.
    "some": {
        "target_modules": ["q_proj", "v_proj", "up_proj", "o_proj"],
        "layers_to_transform": [2, 3],
        "rank_pattern": {"v_proj": 3, "layers.3.mlp.up_proj": 5},
        "alpha_pattern": {"o_proj": 2},
        "use_rslora": True,
    },
}


def own_batch():
    return t.take(BATCH, t.own_rows(6))


def logprobs(model):
    return megatron_forward_backward(model, BATCH, rlcore.LogprobsPostProcessor(), max_tokens=64)["logprobs"]


def assert_scores(model, wanted):
    t.assert_matches({"logprobs": logprobs(model)}, {"logprobs": wanted["tokens"]["logprobs"]})


def train(model):
    return megatron_forward_backward(model, own_batch(), EXAMPLE, max_tokens=64)
