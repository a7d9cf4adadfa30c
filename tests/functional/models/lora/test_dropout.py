"""`lora_dropout` trains as in PEFT, given the same masks."""

import pytest
import torch
import torch.distributed as dist

import rlcore
from tests import adapters as a
from tests import tiny as t
from tests.functional.training import EXAMPLE, count
from tests.ranks import run_ranks

BATCH = t.make_batch([12])
RATE = 0.25
FULL_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def train(folder, adapter, tp, settings):
    """Returns each projection's whole mask [tokens, inputs], and the gradients."""
    rlcore.init_distributed(tp=tp)
    model = rlcore.load_pretrained(folder, **settings)
    rlcore.load_adapter(model, adapter)
    model, masks = rlcore.wrap_ddp(model), {}
    adapters = [module for module in model[0].modules() if hasattr(module, "fused_factors")]
    for module in adapters:
        module.dropout.register_forward_hook(lambda *args, key=module: masks.setdefault(key, []).append(args[2] != 0))
    rlcore.megatron_forward_backward(model, BATCH, EXAMPLE)
    gradients, whole = a.whole_gradients(model), {}
    for module in adapters:
        for name, mask in zip(module.sizes, masks[module]):
            parts = [None] * tp
            dist.all_gather_object(parts, mask[:, 0])
            is_sharded = module.splits_input or module.sequence_parallel
            assert tp == 1 or parts[0].equal(parts[1]) != is_sharded
            whole[module.prefix + name] = torch.cat(parts, int(module.splits_input)) if is_sharded else parts[0]

    twins = t.take(BATCH, torch.tensor([0, 0])) | {"token_mask": torch.ones(2, 12, dtype=torch.bool)}
    twins["advantages"] = torch.ones(2, 12)
    scored, trained = (count(model, twins, x)[0] for x in (rlcore.LogprobsPostProcessor(), EXAMPLE))
    assert trained > 1.5 * scored, "only scoring may share the twins' tokens"
    return whole, gradients


@pytest.mark.parametrize(
    ("tp", "settings"),
    [(2, FULL_RECOMPUTE), pytest.param(2, {"sequence_parallel": True}), pytest.param(1, {}, marks=pytest.mark.slow)],
)
def test_lora_dropout_equals_pefts(tiny, tmp_path, tp, settings):
    adapter = a.save_with_peft(tiny(), tmp_path, lora_dropout=RATE)
    masks, gradients = run_ranks(tp, train, tiny(), adapter, tp, settings)[0]
    assert 1 - torch.cat([mask.flatten() for mask in masks.values()]).float().mean() == pytest.approx(RATE, abs=0.02)
    assert not masks["model.layers.0.self_attn.q_proj"].equal(masks["model.layers.0.self_attn.k_proj"])

    reference = a.load_with_peft(tiny(), adapter)
    for name, mask in masks.items():
        dropout = reference.get_submodule(f"base_model.model.{name}.lora_dropout.default")
        factor = torch.nn.functional.pad(mask, (0, 0, 0, 12 - len(mask))) / (1 - RATE)
        dropout.register_forward_hook(lambda _, args, _output, factor=factor: args[0] * factor)
    wanted = t.expected(tiny(), BATCH, model=reference)["gradients"]
    t.assert_matches(gradients, {name.replace(".default", ""): x for name, x in wanted.items() if ".lora_" in name})
