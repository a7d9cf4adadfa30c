"""Router replay through Transformer Engine's layers."""

import torch

import rlcore
from tests import routes as r
from tests import tiny as t
from tests.functional.settings import RECOMPUTE
from tests.gpu.cases import BATCH, LOSS, assert_as_accurate, cases, on_host, own_batch

ROUTES = r.random_routes(BATCH)


def replay(load):
    """The fused router would ignore the routes, so it has to be off for the call."""
    model, batch = rlcore.wrap_ddp(load(moe_router_fusion=True, **RECOMPUTE)), BATCH | {"routed_experts": ROUTES}
    scores = rlcore.megatron_forward_backward(model, batch, rlcore.LogprobsPostProcessor(), record_routes=True)
    rlcore.megatron_forward_backward(model, own_batch(batch), LOSS, max_tokens=48)
    assert model[0].config.moe_router_fusion
    return on_host(t.whole_gradients(model) | scores)


@cases("moe-tp2-sp-ep2")
def test_replay_is_as_accurate_as_transformers(run, checkpoint, case):
    folder = checkpoint(case.family)
    models = None, t.transformers_model(folder, torch.bfloat16)
    results = [r.expected(folder, BATCH, ROUTES, model=model) for model in models]
    exact, rounded = (x["gradients"] | {"logprobs": x["tokens"]["logprobs"]} for x in results)
    real = BATCH["input_ids"] >= 0
    for actual in run(case, replay):
        assert torch.equal(actual.pop("routed_experts").long().sort().values[real], results[0]["routes"][real])
        assert_as_accurate(actual, exact, rounded)
