"""Auxiliary losses have the strength that their formulas give, on every layout."""

import pytest
import torch

import rlcore
from tests import tiny as t
from tests.checks import Checks
from tests.functional.settings import RECOMPUTE
from tests.ranks import run_ranks, same_error

BATCH = t.make_batch([13, 5, 21, 9, 16, 3])
BALANCE, Z = 0.01, 0.02


def expected(folder):
    """Microbatches of two rows. The Switch Transformer's balance loss and ST-MoE's z-loss, without padding."""
    wanted = t.expected(folder, BATCH)
    model, mask = t.transformers_model(folder), t.scored(BATCH)
    real = torch.arange(21) < BATCH["input_lengths"][:, None]
    routers = model(BATCH["input_ids"].clamp(min=0), output_router_logits=True).router_logits
    balance = z = 0
    for rows in torch.arange(6).split(2):
        share = mask[rows].sum() / mask.sum()
        for logits in routers:
            logits = logits.view(6, 21, 4)[rows][real[rows]]
            chosen = torch.bincount(logits.topk(2).indices.flatten(), minlength=4) / (2 * len(logits))
            balance = balance + share * 4 * (chosen * logits.softmax(1).mean(0)).sum()
            z = z + share * logits.logsumexp(1).square().mean()
    (BALANCE * balance + Z * z).backward()
    wanted["metrics"] |= {
        "moe_load_balancing_loss": balance.item() / len(routers),
        "moe_z_loss": z.item() / len(routers),
    }
    return wanted | {"gradients": t.hugging_face_gradients(model)}


def check(folder, layout, settings, split, wanted):
    rlcore.init_distributed(**layout)
    own = t.take(BATCH, t.own_rows(6, split))
    cut = [t.take(own, rows) for rows in torch.arange(len(own["input_ids"])).split(2)]
    processor = rlcore.LossPostProcessor(t.example_loss, entropy=True)
    settings = settings | {"moe_aux_loss_coeff": BALANCE, "moe_z_loss_coeff": Z}
    for per_token in (False, True):
        model = rlcore.wrap_ddp(rlcore.load_pretrained(folder, calculate_per_token_loss=per_token, **settings))
        result = rlcore.megatron_forward_backward(model, cut, processor, max_tokens=64 if per_token else None)
        t.assert_matches(result, wanted["metrics"])
        t.assert_matches(t.whole_gradients(model), wanted["gradients"], tolerance=5e-6)


@pytest.mark.parametrize(
    ("ranks", "layout", "settings", "split"),
    [
        (1, {}, {}, None),
        (4, {"tp": 2, "pp": 2}, {}, None),  # a dense first stage and an MoE second
        (4, {"tp": 2, "cp": 2, "ep": 2}, RECOMPUTE, None),
        (2, {"pp": 2, "vpp": 2}, {}, None),
        (2, {"ep": 2}, {}, [[0, 1], [2, 3, 4, 5]]),
    ],
    ids=["one", "tp2-pp2", "tp2-cp2-ep2", "vpp2-filler", "ep2-filler"],
)
def test_auxiliary_losses(tiny, ranks, layout, settings, split):
    run_ranks(ranks, check, tiny("qwen3_moe"), layout, settings, split, expected(tiny("qwen3_moe")))


refusals = Checks()


def start_with_tp(folder):
    rlcore.init_distributed(tp=2)
    return folder


def assert_training_refused(model, pattern):
    for parameter in model[0].parameters():
        parameter.allreduce = True  # as Megatron leaves it
    model = rlcore.wrap_ddp(model)
    processor = rlcore.LossPostProcessor(rlcore.NLLLoss())
    same_error(ValueError, pattern, lambda: rlcore.megatron_forward_backward(model, BATCH, processor))


@refusals.add
def the_global_auxiliary_loss(folder):
    model = rlcore.load_pretrained(folder, moe_router_load_balancing_type="global_aux_loss")
    assert_training_refused(model, "global_aux_loss")


@refusals.add
def tensor_parallelism_without_sequence_parallelism(folder):
    assert_training_refused(rlcore.load_pretrained(folder, sequence_parallel=False), "sequence_parallel")


@refusals.add
def replicated_experts_that_are_not_marked(folder):
    assert_training_refused(rlcore.load_pretrained(folder), "allreduce=False")


@pytest.fixture(scope="module")
def outcomes(tiny):
    return refusals.run(2, start_with_tp, tiny("qwen3_moe"))


@pytest.mark.parametrize("check", refusals)
def test_settings_with_wrong_gradients_are_refused(outcomes, check):
    outcomes.assert_passed(check)


def count_routed_tokens(folder):
    rlcore.init_distributed(cp=2)
    settings = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    model = rlcore.wrap_ddp(rlcore.load_pretrained(folder, **settings))
    own = t.take(BATCH, t.own_rows(6, [[0], [1, 2, 3, 4, 5]]))
    rlcore.megatron_forward_backward(model, own, rlcore.LossPostProcessor(rlcore.NLLLoss()), sync_grads=False)
    return int(model[0].module.decoder.layers[-1].mlp.router.local_tokens_per_expert.sum())


def test_the_expert_bias_counts_neither_padding_nor_fillers(tiny):
    assert sum(run_ranks(4, count_routed_tokens, tiny("qwen3_moe"))) == 2 * BATCH["input_lengths"].sum()
