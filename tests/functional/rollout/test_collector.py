"""`RolloutCollector` on real engines, whose replicas finish at different times."""

import io
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallelConfig

import rlcore
from rlcore import MegatronGeneration, RolloutCollector
from rlcore._checks import warn_once
from tests import tiny as t
from tests.checks import Checks
from tests.ranks import same_error
from tests.released.samples import rollout_fields

SET_UPS = {"ep2": ("qwen3_moe", {"ep": 2}), "overlap": ("llama", {}), "tp2": ("llama", {"tp": 2})}
SIZES = {"groups": 2, "samples": 3}
checks = Checks()


class ReleasedEngine:
    """Another engine: it has the methods of the first release's protocol, and nothing else."""

    def __init__(self, engine):
        self.generate = lambda prompts, n=1: engine.generate(prompts, n)
        self.submit = lambda prompts, n=1: engine.submit(prompts, n)
        self.step, self.drain, self.sleep, self.wake = engine.step, engine.drain, engine.sleep, engine.wake


def set_up(folder, name):
    from megatron.core import parallel_state

    rlcore.init_distributed(**SET_UPS[name][1])
    overlap = dict.fromkeys(["use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather"], True)
    settings = overlap if name == "overlap" else {}
    model = rlcore.wrap_ddp(rlcore.load_pretrained(folder), DistributedDataParallelConfig(**settings))
    replica = parallel_state.get_data_parallel_rank()

    def engine(**options):
        """The second replica takes longer."""
        return MegatronGeneration(model, max_new_tokens=2 + 3 * replica, stop_token_ids=range(25), **options)

    def draw(count):
        return {"prompt_ids": [count, 50 + replica], "metadata": {"count": count}}

    return SimpleNamespace(model=model, engine=engine, draw=draw, replica=replica, name=name)


def counts(rollouts):
    """Of a batch's prompts, after checking that its groups are whole and have their metadata."""
    firsts = [rollout.prompt_ids[0] for rollout in rollouts]
    assert [rollout.metadata for rollout in rollouts] == [{"count": count} for count in firsts]
    assert firsts == [count for count in firsts[::3] for _ in range(3)]
    return sorted(firsts[::3])


def saved(value):
    file = io.BytesIO()
    torch.save(value.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@checks.each(["own", "released"])
def synchronous_batches_are_what_generate_gives(state, kind):
    engine, plain = state.engine(), state.engine()
    options = {} if kind == "own" else {"group": dist.group.WORLD}
    collector = RolloutCollector(engine if kind == "own" else ReleasedEngine(engine), state.draw, **SIZES, **options)
    for version in range(2):
        rollouts = collector.take(version)
        assert counts(rollouts) == [2 * version, 2 * version + 1]
        wanted = plain.generate([state.draw(count)["prompt_ids"] for count in counts(rollouts)], 3)
        by_id = sorted(rollouts, key=lambda rollout: rollout.request_id)
        assert [rollout.token_ids for rollout in by_id] == [rollout.token_ids for rollout in wanted]
        collector.pause(in_flight=False)
        engine.wake(version + 1)


@checks.add
def batches_train_as_they_were_sampled_and_a_replica_may_have_none(state):
    sampling = rlcore.Sampling(top_k=60)
    engine = state.engine(sampling=sampling, record=["kept_ids"])
    collector = RolloutCollector(engine, state.draw, **SIZES, max_age=1)
    loss = rlcore.LossPostProcessor(rlcore.ClippedPolicyLoss(), support="kept_ids")
    for version in range(2):
        rollouts = collector.take(version)
        collector.pause()
        batch = rlcore.rollouts_to_batch([] if version and state.replica else rollouts)
        batch |= {"old_logprobs": batch["sampler_logprobs"], "advantages": torch.ones(len(batch["input_ids"]))}
        for chunk in state.model:
            chunk.zero_grad_buffer()
        metrics = rlcore.megatron_forward_backward(state.model, batch, loss)
        assert metrics["loss"] == pytest.approx(-1, abs=1e-4)
        assert (metrics["ratio_min"], metrics["ratio_max"]) == pytest.approx((1, 1), abs=1e-4)
        engine.wake(version + 1)


@checks.add
def the_engines_turns_and_aborted_rollouts_make_a_batch(state):
    record = ["kept_ids", "routed_experts"] if state.name == "ep2" else ["kept_ids"]
    engine = state.engine(sampling=rlcore.Sampling(top_k=5), record=record, reuse_prefixes=True)
    (first,) = engine.generate([[30, 31]])
    (second,) = engine.generate([first.prompt_ids + first.token_ids + [40]])
    engine.abort(engine.submit([[32, 33]]))
    batch = rlcore.rollouts_to_batch([[first, second], *engine.drain()])

    scorer = rlcore.LogprobsPostProcessor(support="kept_ids")
    scores = rlcore.megatron_forward_backward(state.model, batch, scorer)
    assert batch["token_mask"].sum(1).tolist() == [len(first.token_ids) + len(second.token_ids), 0]
    torch.testing.assert_close(scores["logprobs"], batch["sampler_logprobs"], atol=1e-4, rtol=0)
    if "routed_experts" in record:
        assert torch.equal(batch["routed_experts"][0, :-1], second.routed_experts)


@checks.add
def a_saved_collector_goes_on_alike(state):
    engines = state.engine(max_batch=4), state.engine(max_batch=4)
    first, second = (RolloutCollector(engine, state.draw, **SIZES, max_age=2) for engine in engines)
    first.take(0)
    first.pause()
    second.load_state_dict(saved(first))
    engines[1].load_state_dict(saved(engines[0]))
    batches = []
    for engine, collector in zip(engines, (first, second)):
        engine.wake(1)
        collector.add(engine.drain())  # the order in which requests finish may differ after loading
        batches.append(sorted(collector.take(1) + collector.take(1), key=lambda rollout: rollout.request_id))
    assert counts(batches[0]) == counts(batches[1])
    for got, wanted in zip(*(map(rollout_fields, batch) for batch in batches), strict=True):
        assert got == wanted | {"logprobs": pytest.approx(wanted["logprobs"], abs=1e-4)}

    other = RolloutCollector(engines[0], state.draw, groups=2, samples=2)
    before = saved(other)
    first.take(1)
    for bad, message in [(saved(first), "samples is 2"), (before | {"format": 2}, "format"), ({}, "lacks")]:
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(bad)
    assert saved(other) == before


@checks.add
def aborted_and_foreign_rollouts_are_not_lost(state):
    engine = state.engine()
    (foreign,) = engine.submit([[99]], max_new_tokens=1)

    def submit(prompts, n):
        ids = engine.submit(prompts, n)
        engine.abort({0: ids, 1: ids[:1]}.get(prompts[0][0], []))
        return ids

    aborting = ReleasedEngine(engine)
    aborting.submit = submit
    collector = RolloutCollector(aborting, state.draw, **SIZES, group=dist.group.WORLD)
    warn_once.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        rollouts = collector.take(0)
    assert counts(rollouts) == [1, 2]
    assert [rollout.prompt_ids[0] for rollout in rollouts if rollout.finish_reason == "abort"] == [1]
    assert sum("RolloutCollector" in str(warning.message) for warning in caught) == 2

    loaded = RolloutCollector(engine, state.draw, **SIZES)
    loaded.load_state_dict(saved(collector))
    for each in (collector, loaded):
        assert (each.aborted, [rollout.request_id for rollout in each.unclaimed]) == (1, [foreign])


@checks.each(["raises", "bad_prompt", "bad_dict"])
def a_bad_draw_on_one_rank_raises_on_all_and_can_be_mended(state, fault):
    faults = {"raises": lambda: [][0], "bad_prompt": lambda: [t.VOCAB], "bad_dict": lambda: {"prompt": [1]}}
    broken = dist.get_rank() == 1

    def draw(count):
        return faults[fault]() if broken and count == 1 else state.draw(count)

    collector = RolloutCollector(state.engine(), draw, **SIZES)
    same_error((RuntimeError, ValueError), "rank 1: .*(IndexError|vocabulary|prompt_ids)", lambda: collector.take(0))
    broken = False
    assert counts(collector.take(0)) == [0, 1]


@checks.add
def a_forgotten_wake_is_an_error_and_no_endless_loop(state):
    collector = RolloutCollector(state.engine(), state.draw, **SIZES)
    same_error(RuntimeError, r"call wake\(1\)", lambda: collector.take(1))


@checks.add
def requests_taken_from_the_engine_are_missed_until_they_are_added(state):
    engine = state.engine(max_batch=3)
    collector = RolloutCollector(engine, state.draw, groups=1, samples=3, max_age=9)
    collector.take(0)
    taken = engine.drain()
    collector.buffer.take(len(collector.buffer), 0)
    same_error(RuntimeError, "no longer has request", lambda: [collector.take(0) for _ in range(20)])
    collector.add(taken)
    assert len(counts(collector.take(0))) == 1
    assert not collector.unclaimed


@checks.add
def another_engine_needs_no_other_rank(state):
    engine = ReleasedEngine(state.engine())
    engine.wake(0)
    if state.name == "overlap" and dist.get_rank() == 0:  # here replicas step alone until they train
        assert counts(RolloutCollector(engine, state.draw, **SIZES).take(0)) == [0, 1]
    engine.can_share_devices = False
    with pytest.raises(TypeError, match="cannot share devices"):
        RolloutCollector(engine, state.draw, **SIZES).pause()


@pytest.fixture(scope="module", params=["ep2", "overlap", pytest.param("tp2", marks=pytest.mark.slow)])
def outcomes(request, tiny):
    return checks.run(2, set_up, tiny(SET_UPS[request.param][0]), request.param)


@pytest.mark.parametrize("name", checks)
def test_the_collector(outcomes, name):
    outcomes.assert_passed(name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"engine": object()}, "engine must be a Generation"),
        ({"draw": [[1]]}, "draw must be a function"),
        ({"groups": 0}, "groups must be at least 1"),
        ({"samples": 1.5}, "samples must be an integer"),
        ({"max_age": -1}, "max_age must be at least 0"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    engine = SimpleNamespace(**dict.fromkeys(["generate", "submit", "step", "drain", "sleep", "wake"], print))
    with pytest.raises((TypeError, ValueError), match=message):
        RolloutCollector(**{"engine": engine, "draw": print, **SIZES} | arguments)
