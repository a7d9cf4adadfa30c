"""verl's two modes: R2 replays what the first scoring pass has recorded, and R3 what the sampler chose."""

import pytest
import torch

from benchmarks.verl_setup import jagged, policy_loss
from tests.ranks import run_ranks
from tests.verl import engines as e

# With experts split by TP, verl's own method needs an uneven all-gather, which gloo lacks.
LAYOUTS = {"one-rank": (1, {}), "tp2": (2, {"tp": 2, "etp": 1}), "pp2": (2, {"pp": 2}), "ep2": (2, {"ep": 2})}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def replaying_engine(folder, layout, mode):
    from verl.workers.config.engine import EngineRouterReplayConfig

    replay = EngineRouterReplayConfig(mode=mode)
    return e.make_worker(folder, layout, router_replay=replay, override_transformer_config=RECOMPUTE).engine


def routes_by_token(data, layers):
    """Unlike the routers' own choice, and the same wherever a prefix is."""
    rows = [(ids[:, None, None] + torch.arange(layers)[:, None] + torch.arange(2)) % 4 for ids in data["input_ids"]]
    return [row.to(torch.int16) for row in rows]


def check_replay(engine, data, routes):
    free = e.compare(engine, e.batch(), None, forward_only=True)
    data["routed_experts"] = jagged(routes)
    replayed = e.compare(engine, data, None, forward_only=True)
    trained = e.compare(engine, data, policy_loss())
    if trained:
        with_replay, without = (output["model_output"]["log_probs"].values() for output in (replayed, free))
        assert (with_replay - without).std() > 0.01
        assert trained["metrics"][e.SAVED][0] > 0.2


def check_r2(folder, layout):
    engine, data = replaying_engine(folder, layout, "R2"), e.batch(enable_routing_replay=True)
    if recorded := e.compare(engine, data, None, forward_only=True):
        assert recorded["model_output"]["routed_experts"].values().shape[1:] == (2, 2)
    check_replay(engine, data, routes_by_token(data, 2))


def check_r3(folder, layout):
    engine, data = replaying_engine(folder, layout, "R3"), e.batch(enable_routing_replay=True)
    routes = routes_by_token(data, 4)  # the sampler counts the dense layers too
    for row, mask in zip(routes, data["response_mask"]):
        row[-1 if mask.any() else 0 :] = 0
    check_replay(engine, data, [routes[0][:-1], *routes[1:]])

    # A tool's answer ends row 2, and the sampler has not seen it.
    data = e.batch(rows=range(4), enable_routing_replay=True)
    routes = routes_by_token(data, 4)
    routes[2][-3:] = 0
    data["routed_experts"] = jagged(routes)
    e.compare(engine, data, policy_loss())

    with e.logged() as messages:
        for token in (3, 2):  # the reason names the first bad token
            routes[0][token] = 0
            data["routed_experts"] = jagged(routes)
            e.compare(engine, data, policy_loss(), falls_back=True)
    assert len(messages) == (torch.distributed.get_rank() == 0)


@pytest.mark.parametrize("check", [check_r2, check_r3])
@pytest.mark.parametrize("name", LAYOUTS)
def test_replay_equals_verls(tiny, name, check):
    ranks, layout = LAYOUTS[name]
    run_ranks(ranks, check, tiny("qwen3_moe"), layout)
