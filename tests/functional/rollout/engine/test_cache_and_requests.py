"""The engine's cache, a request's own options, and what it records."""

import io
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import rlcore
from rlcore import MegatronGeneration, Sampling
from tests import reference
from tests import tiny as t
from tests.checks import Checks
from tests.ranks import same_error
from tests.watch import GpuRules

PROMPTS = [[5], [9, 2, 100, 41, 7, 7, 3], list(range(70)), list(range(40))]
END_TOKENS = [11, 12, 13]
# name: ranks, layout
SET_UPS = {
    "one": (1, {}),
    "tp2-sp": (2, {"tp": 2}),
    "pp2-vpp2": (2, {"pp": 2, "vpp": 2}),
    "cp2": (2, {"cp": 2}),
    "ep2": (2, {"ep": 2}),
}
checks = Checks()


def start(folder, layout):
    rlcore.init_distributed(**layout)
    model = rlcore.load_pretrained(folder)
    probe = MegatronGeneration(model, max_new_tokens=1, reuse_prefixes=True)
    probe.generate([[1]])
    one_replica = dist.get_world_size() > 1 and "ep" not in layout
    return SimpleNamespace(model=model, folder=folder, page_bytes=probe.usage.cache_bytes, one_replica=one_replica)


def engine_for(run, **options):
    return MegatronGeneration(run.model, **{"max_new_tokens": 8} | options)


def finish(engine):
    finished = []
    while engine.busy():
        finished += engine.step()
    return sorted(finished, key=lambda rollout: rollout.request_id)


def assert_same(got, wanted):
    assert [rollout.token_ids for rollout in got] == [rollout.token_ids for rollout in wanted] != []
    for ours, theirs in zip(got, wanted):
        assert_close(ours.logprobs, theirs.logprobs, atol=1e-4, rtol=0)
        assert_close((ours.kept_ids, ours.routed_experts), (theirs.kept_ids, theirs.routed_experts))


def in_transformers(run, rollout, sampling=None):
    """The logprobs of every id at each generated token, and each input's experts."""
    ids = torch.tensor([rollout.prompt_ids + rollout.token_ids[:-1]])
    with torch.no_grad():
        output = t.transformers_model(run.folder)(ids, output_router_logits=True)
    logprobs = reference.distribution(output.logits[0, len(rollout.prompt_ids) - 1 :], sampling)[1]
    return logprobs, torch.stack(output.router_logits, 1).topk(2).indices


def assert_on_policy(run, rollout, sampling=None):
    logprobs, _ = in_transformers(run, rollout, sampling)
    wanted = logprobs.gather(1, torch.tensor(rollout.token_ids)[:, None])[:, 0]
    assert_close(rollout.logprobs, wanted.float(), atol=1e-4, rtol=0)


RECORDING = {"record": ["kept_ids", "routed_experts"], "sampling": Sampling(0.8, top_k=6, top_p=0.9)}


@checks.add
def records_equal_transformers(run):
    with GpuRules():
        rollouts = engine_for(run, **RECORDING).generate(PROMPTS, n=2)
    for rollout in rollouts:
        logprobs, experts = in_transformers(run, rollout, RECORDING["sampling"])
        assert torch.equal(rollout.routed_experts.sort().values.long(), experts.sort().values)
        kept = [set(ids) - {-1} for ids in rollout.kept_ids.tolist()]
        assert kept == [set(row.isfinite().nonzero()[:, 0].tolist()) for row in logprobs]
    (plain,) = engine_for(run).generate([[1]])
    assert plain.kept_ids is plain.routed_experts is plain.metadata is None


@checks.add
def a_small_cache_and_chunked_prefills_change_no_token(run):
    wanted = engine_for(run, max_new_tokens=20, **RECORDING).generate(PROMPTS[1:], n=3)
    engine = engine_for(run, max_new_tokens=20, cache_bytes=7 * run.page_bytes, **RECORDING)
    engine.submit(PROMPTS[1:], n=3)
    finished = []
    with mock.patch("rlcore.rollout.engine._scheduler.PREFILL_TOKENS", 33):
        while engine.busy():
            finished += engine.step()
            assert engine.usage.cache_bytes <= 7 * run.page_bytes
    assert_same(sorted(finished, key=lambda rollout: rollout.request_id), wanted)
    assert engine.usage.set_backs > 0 == engine.usage.cache_bytes


@checks.add
def a_request_that_can_never_fit_is_refused(run):
    engine = engine_for(run, cache_bytes=2 * run.page_bytes)
    pattern = "prompt 1 and max_new_tokens need a cache of 33 tokens, but cache_bytes=.* holds 32"
    same_error(ValueError, pattern, lambda: engine.generate([[1], [1] * 26]))
    assert len(engine.generate([[1] * 25])[0].token_ids) == 8

    engine = engine_for(run)
    first, second = engine.submit([[1] * 40, [1]])
    with mock.patch("rlcore.rollout.engine._cache._free_memory", lambda _: 4 * run.page_bytes):
        same_error(RuntimeError, "request 0 has 40 tokens, and the whole cache holds 32", engine.step)
        engine.abort([first])
        assert [(r.request_id, r.finish_reason) for r in finish(engine)] == [(first, "abort"), (second, "length")]


def next_turn(rollouts):
    return [rollout.prompt_ids + rollout.token_ids + [3, 4] for rollout in rollouts]


@checks.add
def later_turns_compute_only_their_new_tokens(run):
    results = []
    for reuse in (False, True):
        engine = engine_for(run, reuse_prefixes=reuse, max_new_tokens=3, **RECORDING)
        first = engine.generate(PROMPTS[2:], n=2)
        before = engine.usage.computed_tokens
        results.append(engine.generate(next_turn(first)))
    assert_same(*results)
    assert engine.usage.computed_tokens - before <= 4 * (1 + 2 + 2)


@checks.each(["recompute", "keep", "offload"])
def pages_of_old_weights_are_never_found(run, mode):
    weights = [x.data for chunk in run.model for name, x in chunk.named_parameters() if "linear_qkv.weight" in name]

    def by_generate(engine):
        return engine.generate(PROMPTS[2:3])

    def by_steps(engine):
        (own,) = engine.submit(PROMPTS[2:3])
        return [rollout for rollout in finish(engine) if rollout.request_id == own]

    def after_a_pause(engine):
        engine.sleep()
        engine.wake(1)
        return by_steps(engine)

    for call in (by_generate, by_steps, after_a_pause):
        for running in (False, True):
            engine = engine_for(run, greedy=True, reuse_prefixes=True, kv_cache=mode, max_new_tokens=2)
            engine.submit(PROMPTS[2:3], max_new_tokens=4)
            engine.step() if running else engine.drain()
            for weight in weights:
                weight /= 2
            got, wanted = call(engine), by_generate(engine_for(run, greedy=True, max_new_tokens=2))
            for weight in weights:
                weight *= 2
            assert_same(got, wanted)


@checks.add
def each_request_has_its_own_options(run):
    engine, cold = engine_for(run, stop_token_ids=range(0, 101, 2), max_new_tokens=5), Sampling(0.3, top_k=4)
    engine.submit(PROMPTS[:2], sampling=cold, stop_token_ids=[], metadata=[{"task": (1, "a")}, None])
    engine.submit(PROMPTS[:1], max_new_tokens=7, stop_token_ids=[])
    engine.submit(PROMPTS[:1], stop_token_ids=[], stop=lambda ids: len(ids) == 3)
    engine.submit(PROMPTS[:1], max_new_tokens=50)
    *fixed, default = finish(engine)
    ends = [(len(rollout.token_ids), rollout.finish_reason) for rollout in fixed]
    assert ends == [(5, "length"), (5, "length"), (7, "length"), (3, "stop")]
    assert [token % 2 for token in default.token_ids] == [1] * (len(default.token_ids) - 1) + [0]
    assert [rollout.metadata for rollout in fixed[:2]] == [{"task": (1, "a")}, None]
    for rollout, sampling in zip(fixed, [cold, cold, None, None]):
        assert_on_policy(run, rollout, sampling)


@checks.add
def eos_takes_every_end_token(run):
    rollouts = engine_for(run, stop_token_ids="eos", sampling=Sampling(50.0), max_new_tokens=12).generate([[1]], n=40)
    assert {rollout.token_ids[-1] for rollout in rollouts if rollout.finish_reason == "stop"} == set(END_TOKENS)
    assert not any(set(rollout.token_ids[:-1]) & set(END_TOKENS) for rollout in rollouts)


@checks.add
def aborting_some_changes_no_other(run):
    wanted = engine_for(run, **RECORDING).generate(PROMPTS[:2], n=2)
    engine = engine_for(run, max_batch=2, **RECORDING)
    engine.submit(PROMPTS[:2], n=2)
    engine.step()
    engine.abort([0, 2])
    with pytest.raises(ValueError, match="no request has the id 4"):  # on each replica by itself
        engine.abort([1, 4])
    finished = finish(engine)
    assert_same(finished[1::2], wanted[1::2])
    assert [rollout.finish_reason for rollout in finished[::2]] == ["abort", "abort"]
    assert [rollout.token_ids for rollout in finished[::2]] == [wanted[0].token_ids[:1], []]
    assert [len(rollout.routed_experts) for rollout in finished[::2]] == [1, 6]


@checks.add
def a_loop_on_busy_ends_when_replicas_have_unequal_work(run):
    engine, extra = engine_for(run), 0 if run.one_replica else dist.get_rank()
    engine.submit(PROMPTS[: 2 * extra + run.one_replica], max_new_tokens=2 + extra)
    assert len(finish(engine)) == 2 * extra + run.one_replica


@checks.add
def a_failing_stop_function_raises_everywhere_and_loses_nothing(run):
    wanted, failing = engine_for(run).generate(PROMPTS[:2]), dist.get_rank() == dist.get_world_size() - 1
    engine = engine_for(run)
    engine.submit(PROMPTS[:2], stop=lambda ids: len(ids) == 2 and failing and 1 / 0)
    same_error(RuntimeError, "stop function of request 0 raised ZeroDivisionError", engine.drain)
    failing = False
    assert_same(finish(engine), wanted)
    if run.one_replica:
        same_error(ValueError, "answers differ", lambda: engine.generate([[1]], stop=lambda _: dist.get_rank()))


@checks.add
def a_state_keeps_options_metadata_and_records(run):
    def stop(ids):
        return len(ids) == 4

    engine = engine_for(run, max_batch=3, **RECORDING)
    engine.submit(PROMPTS[:2], n=2, sampling=Sampling(2.0, top_k=9), stop=stop, metadata=[torch.ones(2), "b"])
    engine.step()
    engine.step()
    file = io.BytesIO()
    torch.save(engine.state_dict(), file)
    other, state = engine_for(run, **RECORDING), torch.load(io.BytesIO(file.getvalue()))
    same_error(ValueError, "request 0 had a stop function", lambda: other.load_state_dict(state))
    other.load_state_dict(state, stop=stop)
    resumed = finish(other)
    assert_same(resumed, finish(engine))
    assert resumed[1].metadata.tolist() == [1, 1] and resumed[2].metadata == "b"


@checks.add
def routes_from_before_new_weights_stay_and_are_replayed(run):
    routers = [x.data for chunk in run.model for name, x in chunk.named_parameters() if "router.weight" in name]
    engine = engine_for(run, record=["routed_experts"], max_new_tokens=4)
    (before,) = engine_for(run, record=["routed_experts"], max_new_tokens=4).generate(PROMPTS[1:2])
    engine.submit(PROMPTS[1:2])
    engine.step()
    engine.sleep()
    for weight in routers:
        weight.neg_()
    engine.wake(1)
    (rollout,) = engine.drain()
    scores = rlcore.megatron_forward_backward(
        run.model, rlcore.rollouts_to_batch([rollout]), rlcore.LogprobsPostProcessor()
    )
    for weight in routers:
        weight.neg_()
    assert torch.equal(rollout.routed_experts[:7], before.routed_experts[:7])
    assert_close(scores["logprobs"][0, 8:], rollout.logprobs[1:], atol=1e-4, rtol=0)


@checks.add
def recomputed_requests_share_pages_only_where_their_routes_agree(run):
    routers = [x.data for chunk in run.model for name, x in chunk.named_parameters() if "router.weight" in name]
    engine = engine_for(run, record=["routed_experts"], greedy=True, reuse_prefixes=True, max_new_tokens=4)
    for _ in range(2):  # the same prompts under two routers
        engine.submit([[*range(40), own] for own in (50, 51, 52)])
        engine.step()
        for weight in routers:
            weight.neg_()
        engine.wake()
    before = engine.usage.computed_tokens
    rollouts = engine.drain()
    assert engine.usage.computed_tokens - before <= 2 * 40 + 6 * 4
    batch = rlcore.rollouts_to_batch(rollouts)
    scores = rlcore.megatron_forward_backward(run.model, batch, rlcore.LogprobsPostProcessor())
    assert_close(scores["logprobs"][:, -2:], batch["sampler_logprobs"][:, -2:], atol=1e-4, rtol=0)


@checks.each(["keep", "offload"])
def a_sample_that_starts_after_new_weights_computes_its_prompt_again(run, mode):
    engine = engine_for(run, kv_cache=mode, max_batch=2, max_new_tokens=3)
    engine.submit(PROMPTS[3:], n=3)
    engine.step()
    engine.abort([0])
    engine.sleep()
    engine.wake()
    before = engine.usage.computed_tokens
    engine.step()
    assert engine.usage.computed_tokens - before == 1 + 40


@checks.add
def max_length_caps_and_passing_the_context_warns_once(run):
    engine = engine_for(run, max_length=10)
    assert [len(rollout.token_ids) for rollout in engine.generate(PROMPTS[:2])] == [8, 3]
    same_error(ValueError, "prompt 0 has 10 tokens, .* max_length=10", lambda: engine.generate([[1] * 10]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", ".*context")
        engine_for(run, max_new_tokens=1).generate([[1] * 255])
        assert not caught
        engine_for(run, max_new_tokens=4).generate([[1] * 255])
    assert ["context of 256" in str(warning.message) for warning in caught] == [True]


@checks.add
def wrong_options_are_refused(run):
    for kind, pattern, options in [
        (ValueError, "each entry of record", {"record": ["routes"]}),
        (ValueError, "needs a Sampling with a top_k", {"record": "kept_ids"}),
        (TypeError, "stop_token_ids must be a list of token ids", {"stop_token_ids": "</s>"}),
    ]:
        same_error(kind, pattern, lambda options=options: engine_for(run, **options))
    engine = engine_for(run, **RECORDING)
    for kind, pattern, options in [
        (ValueError, "needs a Sampling with a top_k", {"sampling": Sampling(top_p=0.5)}),
        (TypeError, "stop must be a function", {"stop": ["\n"]}),
        (TypeError, "one item per prompt", {"metadata": {"answer": 1}}),
        (ValueError, "metadata has 2 items, for 1 prompts", {"metadata": [1, 2]}),
        (TypeError, r"metadata\[0\] holds a function", {"metadata": [lambda: None]}),
    ]:
        same_error(kind, pattern, lambda options=options: engine.generate([[1]], **options))
    if run.one_replica:
        same_error(ValueError, "options differ", lambda: engine.submit([[1]], max_new_tokens=1 + dist.get_rank()))
    assert not engine.busy()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from transformers import GenerationConfig

    path = tmp_path_factory.mktemp("engine")
    t.save_tiny(path, "qwen3_moe", eos_token_id=END_TOKENS[0])
    GenerationConfig(eos_token_id=END_TOKENS[1:]).save_pretrained(path)
    return str(path)


QUICK = ("one",)


@pytest.fixture(
    scope="module", params=[name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in SET_UPS]
)
def outcomes(request, folder):
    ranks, layout = SET_UPS[request.param]
    return checks.run(ranks, start, folder, layout)


@pytest.mark.parametrize("check", checks)
def test_engine(outcomes, check):
    outcomes.assert_passed(check)
