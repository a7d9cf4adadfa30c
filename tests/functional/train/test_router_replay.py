"""Router replay and recording, against transformers with its routers forced to the same experts."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

import rlcore
from rlcore import megatron_forward_backward
from tests import routes as r
from tests import tiny as t
from tests import trees
from tests.checks import Checks
from tests.functional.settings import RECOMPUTE
from tests.functional.training import EXAMPLE, count, start
from tests.ranks import run_ranks, same_error

BATCH = trees.random_tree(7, rows=12)
MOE_LAYERS, EXPERTS, K = [0, 2, 3], 8, 3  # under PP2 x VPP2, one chunk is dense
ROUTES = r.random_routes(BATCH, len(MOE_LAYERS), EXPERTS, K)
LENGTHS = BATCH["input_lengths"]
COLUMNS = torch.arange(ROUTES.shape[1])
LOGPROBS = rlcore.LogprobsPostProcessor()
CUTTINGS = [{"micro_batch_size": 3}, {"max_tokens": 48, "share_prefixes": False}, {"max_tokens": 32}]
BIAS = torch.linspace(-0.2, 0.2, EXPERTS)
SIGMOID = {"moe_router_score_function": "sigmoid"}
GROUPS = {"moe_router_enable_expert_bias": True, "moe_router_num_groups": 2, "moe_router_group_topk": 1}


def save(path, **settings):
    t.save_tiny(path, "qwen3_moe", mlp_only_layers=[1], num_experts=EXPERTS, num_experts_per_tok=K, **settings)
    return str(path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("routes"))


@pytest.fixture(scope="module")
def wanted(folder):
    return r.expected(folder, BATCH, ROUTES)


@pytest.fixture(scope="module")
def natural(folder):
    """What transformers does by itself."""
    output = t.transformers_model(folder)(BATCH["input_ids"].clamp(min=0), output_router_logits=True)
    routes = torch.stack([logits.topk(K).indices.sort().values for logits in output.router_logits], 1)
    return t.expected(folder, BATCH) | {"routes": routes.view(ROUTES.shape)}


def assert_scores(result, wanted, rows=slice(None)):
    t.assert_matches({"logprobs": result["logprobs"]}, {"logprobs": wanted["tokens"]["logprobs"][rows]})


def assert_recorded(result, wanted, cutting, rows=slice(None)):
    """Packs stop before a row's last scored token."""
    ends = (t.scored(BATCH) * COLUMNS).amax(1) if "max_tokens" in cutting else LENGTHS
    routes = wanted["routes"].masked_fill((ends[:, None] <= COLUMNS)[..., None, None], -1)
    assert result["routed_experts"].dtype == torch.int16
    assert torch.equal(result["routed_experts"].long().sort().values, routes[rows])


def router_gradients(model):
    layers = model[0].module.decoder.layers
    return {f"model.layers.{n}.mlp.gate.weight": layers[n].mlp.router.weight.main_grad for n in MOE_LAYERS}


def check_replay(model, wanted, split=None, gradients=t.whole_gradients):
    rows = t.own_rows(len(ROUTES), split)
    batch = t.take(BATCH | {"routed_experts": ROUTES}, rows)
    for cutting in CUTTINGS:
        result = megatron_forward_backward(model, batch, LOGPROBS, record_routes=True, **cutting)
        assert_scores(result, wanted, rows)
        assert_recorded(result, wanted, cutting, rows)
        t.zero_gradients(model)
        metrics = megatron_forward_backward(model, batch, EXAMPLE, **cutting)
        t.assert_matches(metrics, wanted["metrics"])
        t.assert_matches(gradients(model), wanted["gradients"], tolerance=2e-5)


def check_layout(folder, layout, settings, split, wanted):
    check_replay(start(folder, layout, **settings), wanted, split)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


SELECTIVE = {"recompute_granularity": "selective", "recompute_modules": ["moe", "core_attn"]}
BLOCK = RECOMPUTE | {"recompute_method": "block"}
LAYOUTS = {
    "tp2-cp2-ep2": (4, {"tp": 2, "cp": 2, "ep": 2}, SELECTIVE, None),
    "pp2-vpp2": (2, {"pp": 2, "vpp": 2}, RECOMPUTE, None),
    "ep2-fillers": slow(2, {"ep": 2}, RECOMPUTE, [[0], list(range(1, 12))]),
    "ep2-no-rows": slow(2, {"ep": 2}, {}, [[], list(range(12))]),
    "pp4": slow(4, {"pp": 4}, SELECTIVE, None),
    "tp2-pp2": slow(4, {"tp": 2, "pp": 2}, BLOCK, None),
}


@pytest.mark.parametrize(("ranks", "layout", "settings", "split"), LAYOUTS.values(), ids=LAYOUTS)
def test_replay_equals_transformers(folder, wanted, ranks, layout, settings, split):
    run_ranks(ranks, check_layout, folder, layout, settings, split, wanted)


def record(folder, natural):
    rlcore.init_distributed(tp=2, pp=2)
    for sequence_parallel, cutting in zip((True, False, True), CUTTINGS):
        model = rlcore.load_pretrained(folder, sequence_parallel=sequence_parallel)
        result = megatron_forward_backward(model, BATCH, LOGPROBS, record_routes=True, **cutting)
        assert_recorded(result, natural, cutting)
        replay = BATCH | {"routed_experts": result["routed_experts"]}
        assert_scores(megatron_forward_backward(model, replay, LOGPROBS, **cutting), natural)
    result = megatron_forward_backward(model, BATCH, LOGPROBS, record_routes=True, broadcast_results=False, **cutting)
    assert set(result) == ({"logprobs", "routed_experts"} if model[-1].post_process else set())

    # One rank's fault or other opinion stops all.
    odd = dist.get_rank() == 1
    batch = BATCH | {"routed_experts": ROUTES}
    shifted = [row[:length].roll(int(odd), 1).numpy() for row, length in zip(ROUTES, LENGTHS)]
    for pattern, fields, options in [
        ("experts are 0 to 7", {"routed_experts": ROUTES + 8 * odd}, {}),
        ("differ in field 'routed_experts'", {"routed_experts": shifted}, {}),
        ("routes", {}, {"routes": None} if odd else {}),
        ("record_routes", {}, {"record_routes": odd}),
    ]:
        arguments = model, batch | fields, LOGPROBS
        same_error(ValueError, pattern, lambda a=arguments, o=options: megatron_forward_backward(*a, **o))


def test_recorded_routes_equal_transformers(folder, natural):
    run_ranks(4, record, folder, natural)


one_rank = Checks()


def set_up(folder, wanted, natural, dense, unnormalized):
    model = start(folder)

    def score(field, batch=BATCH, model=model, **options):
        return megatron_forward_backward(model, batch | {"routed_experts": field}, LOGPROBS, **options)

    return SimpleNamespace(**locals())


@one_rank.add
def replay_changes_scores_and_trains_routers(s):
    assert (s.wanted["tokens"]["logprobs"] - s.natural["tokens"]["logprobs"]).abs().max() > 0.1
    assert s.wanted["gradients"]["model.layers.2.mlp.gate.weight"].abs().max() > 1e-3
    check_replay(s.model, s.wanted)
    assert_scores(megatron_forward_backward(s.model, BATCH, LOGPROBS), s.natural)
    assert_scores(megatron_forward_backward(s.model, BATCH | {"mine": ROUTES}, LOGPROBS, routes="mine"), s.wanted)
    assert_scores(
        megatron_forward_backward(s.model, BATCH | {"routed_experts": ROUTES}, LOGPROBS, routes=None), s.natural
    )


def biased_groups(logits):
    scores = logits.sigmoid() + BIAS
    groups = scores.view(-1, 2, EXPERTS // 2)
    best = groups.topk(K).values.sum(2).argmax(1)
    return logits.sigmoid(), groups.masked_fill((torch.arange(2) != best[:, None])[..., None], -torch.inf).flatten(1)


@one_rank.each(["softmax_first", "sigmoid", "bias_and_groups"])
def other_routers(s, kind):
    folder, settings, router = {
        "softmax_first": (s.unnormalized, {}, None),
        "sigmoid": (s.folder, SIGMOID, lambda logits: (logits.sigmoid(), logits)),
        "bias_and_groups": (s.folder, SIGMOID | GROUPS, biased_groups),
    }[kind]
    model = rlcore.wrap_ddp(rlcore.load_pretrained(folder, moe_router_bias_update_rate=0.0, **settings))
    for module in model[0].modules():
        if getattr(module, "expert_bias", None) is not None:
            module.expert_bias.copy_(BIAS)
    wanted = r.expected(folder, BATCH, ROUTES, router)
    # A model with an expert bias cannot be exported, so its gradients have no Hugging Face names.
    wanted["gradients"] = {name: wanted["gradients"][name] for name in router_gradients(model)}
    check_replay(model, wanted, gradients=router_gradients)


def as_from_a_server(routes, dtype):
    """All layers, with zeros in the dense one and in padding, and no -1."""
    whole = np.zeros((*routes.shape[:2], 4, K), dtype)
    whole[:, :, MOE_LAYERS] = (routes * (LENGTHS[:, None] - 1 > COLUMNS)[..., None, None]).numpy()
    return whole


def own_arrays(whole, fewer=1):
    """Read-only, as after decoding SGLang's base64."""
    rows = [row[: max(0, length - fewer)] for row, length in zip(whole, LENGTHS)]
    return [np.frombuffer(row.tobytes(), row.dtype).reshape(row.shape) for row in rows]


def padded_on_the_left(value, back=False):
    shifts = (len(COLUMNS) - LENGTHS) * (-1 if back else 1)
    return torch.stack([row.roll(int(shift), 0) for row, shift in zip(torch.as_tensor(value), shifts)])


@one_rank.each(["uint8", "uint16", "int32"])
def samplers_forms(s, dtype):
    whole = as_from_a_server(s.wanted["routes"], dtype)
    left = {name: padded_on_the_left(BATCH[name]) for name in ("input_ids", "token_mask")}
    left |= {"attention_mask": left["input_ids"] >= 0, "sample_mask": BATCH["sample_mask"]}
    whole_left = padded_on_the_left(whole.astype(np.int64)).numpy().astype(dtype)
    ragged = {name: [x[:n].tolist() for x, n in zip(BATCH[name], LENGTHS)] for name in ("input_ids", "token_mask")}
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for routes in (whole, whole[:, :-1], list(whole), whole.tolist(), own_arrays(whole), own_arrays(whole, 0)):
            assert_scores(s.score(routes, max_tokens=200), s.wanted)
        for routes in (own_arrays(whole), own_arrays(whole, 0)):
            assert_scores(s.score(routes, ragged | {"sample_mask": BATCH["sample_mask"]}, max_tokens=200), s.wanted)
        for routes in (whole_left, whole_left[:, :-1], own_arrays(whole)):
            result = s.score(routes, left, max_tokens=200, record_routes=True)
            result = {name: padded_on_the_left(value, back=True) for name, value in result.items()}
            assert_scores(result, s.wanted)
            assert_recorded(result, s.wanted, {"max_tokens": 200})


@one_rank.add
def the_engines_routes_outlast_a_change_of_the_routers(s):
    model = rlcore.load_pretrained(s.folder)
    engine = rlcore.MegatronGeneration(model, max_new_tokens=5, record=["routed_experts"])
    rollouts = engine.generate([[1, 2, 3], [4, 5, 6, 7, 8, 9]], 2)
    batch = {"input_ids": [[*rollout.prompt_ids, *rollout.token_ids] for rollout in rollouts]}
    given = [rollout.routed_experts for rollout in rollouts]
    for layer in MOE_LAYERS:
        model[0].decoder.layers[layer].mlp.router.weight.data.neg_()
    for field in (given, None):
        used = s.score(field, batch, model, max_tokens=64, record_routes=True)["routed_experts"]
        for row, routes in zip(used, given):
            assert torch.equal(row[: len(routes)].sort().values, routes.sort().values) == (field is given)


@one_rank.add
def ready_cut_microbatches_of_their_own_widths(s):
    parts = []
    for row, length in enumerate(LENGTHS.clamp(min=1).tolist()):
        part = {name: x[:, :length] if x.ndim > 1 else x for name, x in t.take(BATCH, [row]).items()}
        parts.append(part | {"routed_experts": ROUTES[[row], : length - 1]})
    assert_scores(megatron_forward_backward(s.model, parts, LOGPROBS), s.wanted)


@one_rank.add
def a_row_of_none_is_routed_as_usual(s):
    result = s.score([None if row % 2 else routes for row, routes in enumerate(ROUTES)], micro_batch_size=12)
    for rows, wanted in ((slice(0, None, 2), s.wanted), (slice(1, None, 2), s.natural)):
        assert_scores({"logprobs": result["logprobs"][rows]}, wanted, rows)


@one_rank.add
def only_different_routes_part_rows(s):
    assert count(s.model, BATCH | {"routed_experts": ROUTES}) == [trees.count_distinct(BATCH)]
    batch = trees.batch_of([list(range(10)), list(range(10)), list(range(7))], [[1] * 10, [1] * 10, [1] * 7])
    routes = r.random_routes(batch, len(MOE_LAYERS), EXPERTS, K)
    routes[:2, 4, 1], routes[2, 4, 1] = torch.tensor([0, 1, 2]), torch.tensor([2, 0, 1])
    routes[0, 9] = routes[2, 6:] = 99
    assert count(s.model, batch | {"routed_experts": routes}) == [9]
    routes[1, 4, 1, 0] = 5
    assert count(s.model, batch | {"routed_experts": routes}) == [9 + 5]
    assert_scores(s.score(routes, batch, max_tokens=64), r.expected(s.folder, batch, routes.where(routes < 99, -1)))


@one_rank.add
def bad_routes_are_named(s):
    row = int(LENGTHS.argmax())
    for entry, reason in [
        ([0, 1, 8], "experts are 0 to 7"),
        ([0, 1, 65538], "experts are 0 to 7"),
        ([-2, -1, -1], "experts are 0 to 7"),
        ([3, 1, 3], "repeats an expert"),
        ([3, -1, 2], "partly -1"),
    ]:
        routes = ROUTES.clone()
        routes[row, 5, 1] = torch.tensor(entry)
        for form, layer in ((routes, 1), (own_arrays(as_from_a_server(routes, np.int32)), 2)):
            with pytest.raises(ValueError, match=rf"has \{entry} at row {row}, token 5, layer {layer}, .*{reason}"):
                s.score(form)
    for routes, pattern in [
        (ROUTES[:, :, :2], r"must be \[tokens, 3, 3\] or \[tokens, 4, 3\]"),
        (ROUTES[..., :2], "takes 3 experts"),
        (ROUTES[:, 2:], "tokens in row 0"),
        (own_arrays(ROUTES.numpy(), 2), "cover the prompt too"),
        (ROUTES[1:], "has 11 rows"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            s.score(routes)


@one_rank.add
def bad_arguments_are_refused(s):
    dense = rlcore.load_pretrained(s.dense)

    def replay_by_name(routes, model=s.model):
        megatron_forward_backward(model, BATCH | {"mine": routes}, rlcore.LogprobsPostProcessor(), routes="mine")

    for kind, pattern, call in [
        (ValueError, "no field 'mine'", lambda: s.score(None, routes="mine")),
        (ValueError, "must be", lambda: replay_by_name(ROUTES[:, :, 0])),
        (TypeError, "integers", lambda: replay_by_name(ROUTES.float())),
        (TypeError, "name of a field", lambda: s.score(None, routes=ROUTES)),
        (ValueError, "dense", lambda: replay_by_name(ROUTES, dense)),
        (ValueError, "dense", lambda: s.score(None, model=dense, record_routes=True)),
        (ValueError, "for scoring", lambda: megatron_forward_backward(s.model, BATCH, EXAMPLE, record_routes=True)),
    ]:
        with pytest.raises(kind, match=pattern):
            call()


@one_rank.add
def a_field_of_that_name_may_serve_another_purpose(s):
    with pytest.warns(UserWarning, match="is not replayed"):
        for other in (LENGTHS, ROUTES.float(), ["text"] * 12):
            assert_scores(s.score(other, micro_batch_size=12), s.natural)
    assert_scores(s.score(ROUTES * 0, model=rlcore.load_pretrained(s.dense)), t.expected(s.dense, BATCH))
    sinkhorn = rlcore.load_pretrained(s.folder, moe_router_load_balancing_type="sinkhorn")
    with pytest.warns(UserWarning, match="is ignored.*sinkhorn"):
        s.score(ROUTES, model=sinkhorn, micro_batch_size=12)

    (core,), seen = rlcore.load_pretrained(s.folder), []
    forward = core.forward
    core.forward = lambda routed_experts, **others: (seen.append(routed_experts), forward(**others))[1]
    assert_scores(s.score(ROUTES, model=core, model_fields=["routed_experts"], micro_batch_size=12), s.natural)
    assert torch.equal(seen[0][:, 0], ROUTES[:, 0] * (LENGTHS > 0)[:, None, None])

    def loss(scores, batch, totals):
        seen.append(batch["routed_experts"])
        return scores.logprobs.sum(), {}

    row = t.take(BATCH | {"routed_experts": ROUTES}, [int(LENGTHS.argmax())])
    megatron_forward_backward(s.model, row, rlcore.LossPostProcessor(loss))
    assert torch.equal(seen[-1], row["routed_experts"])


@pytest.fixture(scope="module")
def outcomes(folder, wanted, natural, tiny, tmp_path_factory):
    unnormalized = save(tmp_path_factory.mktemp("unnormalized"), norm_topk_prob=False)
    return one_rank.run(1, set_up, folder, wanted, natural, tiny("qwen3"), unnormalized)


@pytest.mark.parametrize("check", one_rank)
def test_on_one_rank(outcomes, check):
    outcomes.assert_passed(check)
