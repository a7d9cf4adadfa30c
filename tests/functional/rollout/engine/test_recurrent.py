"""Generation with a gated delta net, against transformers."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import rlcore
from rlcore import MegatronGeneration
from tests import tiny as t
from tests.checks import Checks
from tests.ranks import same_error
from tests.watch import GpuRules

LONG = list(range(70))
PROMPTS = [[5], [9, 2, 100, 41, 7, 7, 3], LONG, list(range(50, 83))]
# name: ranks, family, layout. Under PP, the first stage has only recurrent layers, and under VPP the first rank of
# Qwen3-Next has none.
SET_UPS = {
    "one": (1, "qwen3_5_moe_text", {}),
    "tp2-sp": (2, "qwen3_5_moe_text", {"tp": 2}),
    "pp2": (2, "qwen3_5_text", {"pp": 2}),
    "pp2-vpp2": (2, "qwen3_next", {"pp": 2, "vpp": 2}),
    "cp2": (2, "qwen3_5_text", {"cp": 2}),
    "ep2": (2, "qwen3_5_moe_text", {"ep": 2}),
}
QUICK = ("one",)
checks = Checks()


def start(folder, layout):
    from megatron.core import parallel_state

    rlcore.init_distributed(**layout)
    model = rlcore.load_pretrained(folder)
    probe = MegatronGeneration(model, max_new_tokens=1, reuse_prefixes=True)
    probe.generate([[1]])
    cache, largest = probe._stepper.runner.cache, probe._ranks.most
    assert probe.usage.cache_bytes == cache.state_bytes + cache._page_bytes
    return SimpleNamespace(
        model=model,
        folder=folder,
        reference=t.transformers_model(folder),
        record=["routed_experts"] if model[0].config.num_moe_experts else [],
        replica=parallel_state.get_data_parallel_rank(),
        state_bytes=largest(cache.state_bytes),
        page_bytes=largest(cache._page_bytes),
    )


def engine_for(run, **options):
    return MegatronGeneration(run.model, **{"max_new_tokens": 4, "record": run.record} | options)


def finish(engine):
    return sorted(engine.drain(), key=lambda rollout: rollout.request_id)


def in_transformers(model, rollouts, **options):
    """The logprobs of all generated tokens, and the model's output."""
    rows = [torch.tensor(rollout.prompt_ids + rollout.token_ids) for rollout in rollouts]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    with torch.no_grad():
        output = model(ids, **options)
    logprobs = output.logits[:, :-1].double().log_softmax(2).gather(2, ids[:, 1:, None])[..., 0]
    own = [logprobs[i, len(rollout.prompt_ids) - 1 : len(rows[i]) - 1] for i, rollout in enumerate(rollouts)]
    return torch.cat(own), output


def sampled(rollouts):
    return torch.cat([rollout.logprobs for rollout in rollouts]).double()


def assert_on_policy(run, rollouts, **options):
    wanted, output = in_transformers(run.reference, rollouts, **options)
    assert_close(sampled(rollouts), wanted, atol=1e-4, rtol=0)
    return output


def assert_same(got, wanted):
    assert [rollout.token_ids for rollout in got] == [rollout.token_ids for rollout in wanted] != []
    for ours, theirs in zip(got, wanted):
        assert_close(ours.logprobs, theirs.logprobs, atol=1e-4, rtol=0)
        assert_close(ours.routed_experts, theirs.routed_experts)


def computing(engine, prompts, **options):
    """The rollouts, and how many tokens they took."""
    before = engine.usage.computed_tokens
    return engine.generate(prompts, **options), engine.usage.computed_tokens - before


@checks.add
def samples_share_their_prompt_and_equal_transformers(run):
    with GpuRules():
        rollouts, computed = computing(engine_for(run), PROMPTS, n=3)
    assert computed == sum(map(len, PROMPTS)) + 12 * 3
    output = assert_on_policy(run, rollouts, output_router_logits=bool(run.record))
    if run.record:
        experts = torch.stack(output.router_logits, 1).topk(2).indices.sort().values.unflatten(0, (12, -1))
        for rollout, wanted in zip(rollouts, experts):
            assert torch.equal(rollout.routed_experts.sort().values.long(), wanted[: len(rollout.routed_experts)])


@checks.add
def a_replica_may_have_no_prompts(run):
    rollouts = engine_for(run, max_new_tokens=2).generate([] if run.replica else PROMPTS[:2])
    assert len(rollouts) == (0 if run.replica else 2)
    if rollouts:
        assert_on_policy(run, rollouts)


@checks.add
def preemption_and_chunked_prefills_change_no_token(run):
    prompts = [LONG[:30], LONG[20:65]]
    wanted = engine_for(run, max_new_tokens=8).generate(prompts, n=3)
    engine = engine_for(run, max_new_tokens=8)
    with (
        mock.patch("rlcore.rollout.engine._scheduler.PREFILL_TOKENS", 16),
        mock.patch("rlcore.rollout.engine._cache.KVCache.pages_within", lambda *_: 5),
    ):
        assert_same(engine.generate(prompts, n=3), wanted)
    assert engine.usage.set_backs > 0 == engine.usage.cache_bytes


@checks.add
def states_and_snapshots_stay_within_cache_bytes(run):
    budget = 3 * run.state_bytes + 3 * run.page_bytes
    engine = engine_for(run, cache_bytes=budget, reuse_prefixes=True, max_new_tokens=2)
    engine.submit([LONG[:20], LONG[:20], LONG[3:23]], n=3)
    finished = []
    while engine.busy():
        finished += engine.step()
        assert 0 < engine.usage.cache_bytes <= budget
    assert len(finished) == 9
    assert_on_policy(run, finished)
    pattern = f"less than one sequence's recurrent state, which takes {run.state_bytes} bytes"
    same_error(ValueError, pattern, lambda: engine_for(run, cache_bytes=run.state_bytes - 1))


@checks.add
def reuse_starts_from_the_nearest_state(run):
    engine = engine_for(run, reuse_prefixes=True, max_new_tokens=2)
    first = engine.generate([LONG], n=2)
    turns, computed = computing(engine, [rollout.prompt_ids + rollout.token_ids + [3, 4] for rollout in first], n=2)
    assert computed == 2 * (1 + 2) + 4
    again, computed = computing(engine, [LONG])
    assert computed == 70 - 64 + 1
    # No state lies within these 40 tokens, so the first computes them again. The others start from its second page.
    branches, computed = computing(engine, [[*LONG[:40], own] for own in (1, 2, 3)])
    assert computed == 41 + 2 * (41 - 32) + 3
    assert_on_policy(run, turns + again + branches)


@checks.each(["recompute", "keep", "offload"])
def a_pause_changes_no_token(run, mode):
    engine = engine_for(run, kv_cache=mode)
    engine.submit([LONG], n=3)
    engine.step()
    engine.step()
    engine.abort([1])
    state, before = engine.state_dict(), engine.usage.computed_tokens
    engine.sleep()
    held = sum(tensor.untyped_storage().nbytes() for tensor in engine._stepper.runner.cache._tensors())
    assert (held > 0) == (mode == "keep")
    engine.wake(1)
    rollouts = finish(engine)
    assert engine.usage.computed_tokens - before == 2 * 2 + (64 + 2 * 7 if mode == "recompute" else 0)
    assert [len(rollout.token_ids) for rollout in rollouts] == [4, 2, 4]
    assert_on_policy(run, rollouts)
    engine.load_state_dict(state)
    assert_same(finish(engine), rollouts)


@checks.each(["recompute", "keep"])
def states_of_old_weights_are_never_found(run, mode):
    weights = [x.data for chunk in run.model for name, x in chunk.named_parameters() if "in_proj.weight" in name]
    engine = engine_for(run, reuse_prefixes=True, kv_cache=mode, max_new_tokens=2)
    for weight in weights:
        weight /= 2
    (first,) = engine.generate([LONG])
    engine.submit([LONG], max_new_tokens=4)  # it is still running when the weights change
    engine.step()
    for weight in weights:
        weight *= 2
    assert_on_policy(run, engine.generate([LONG, LONG + first.token_ids]))


@checks.add
def the_cache_outlasts_a_call_under_autocast(run):
    engine = engine_for(run, reuse_prefixes=True, max_new_tokens=2)
    with torch.autocast("cpu", torch.bfloat16):
        engine.generate([LONG[:20]])
    assert_on_policy(run, engine.generate([LONG[30:50]]))


@checks.add
def bfloat16_is_as_accurate_as_in_transformers(run):
    model = rlcore.load_pretrained(run.folder, dtype=torch.bfloat16)
    rollouts = MegatronGeneration(model, max_new_tokens=6).generate(PROMPTS, n=4)
    exact, _ = in_transformers(run.reference, rollouts)
    plain, _ = in_transformers(t.transformers_model(run.folder, torch.bfloat16), rollouts)
    # Rounding sends a few tokens to other experts, in either.
    assert (sampled(rollouts) - exact).abs().quantile(0.75) < 2 * (plain - exact).abs().quantile(0.75)


@pytest.fixture(
    scope="module", params=[name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in SET_UPS]
)
def outcomes(request, tiny):
    ranks, family, layout = SET_UPS[request.param]
    return checks.run(ranks, start, tiny(family), layout)


@pytest.mark.parametrize("check", checks)
def test_recurrent(outcomes, check):
    outcomes.assert_passed(check)
