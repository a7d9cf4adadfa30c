"""Whatever goes wrong on one rank of an engine, all that step with it raise the same error, and no request suffers."""

import contextlib
import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

import rlcore
from rlcore import MegatronGeneration
from rlcore._hashing import tensor_checksums
from tests import tiny as t
from tests.checks import Checks
from tests.ranks import same_error
from tests.watch import GpuRules, Watch

PROMPTS = [[5], [9, 2, 100, 41]]
NEW_TOKENS = 4
SET_UPS = {"pp2": ("qwen2", {"pp": 2}), "ep2": ("qwen3_moe", {"ep": 2})}
CALLS = {
    "step": lambda engine: engine.step(),
    "drain": lambda engine: engine.drain(),
    "generate": lambda engine: engine.generate([[1]]),
    "wake": lambda engine: engine.wake(),
}
checks = Checks()


def start(folder, layout):
    rlcore.init_distributed(**layout)
    model = rlcore.load_pretrained(folder)
    wanted = MegatronGeneration(model, max_new_tokens=NEW_TOKENS).generate(PROMPTS)
    return SimpleNamespace(model=model, folder=folder, wanted=wanted, one_replica="pp" in layout, rank=dist.get_rank())


def under_way(run):
    engine = MegatronGeneration(run.model, max_new_tokens=NEW_TOKENS)
    engine.submit(PROMPTS)
    assert engine.step() == engine.step() == []
    return engine


def assert_unharmed(run, engine):
    finished = sorted(engine.drain(), key=lambda rollout: rollout.request_id)
    assert [(r.request_id, r.token_ids) for r in finished] == [(r.request_id, r.token_ids) for r in run.wanted]
    assert engine.version == 0


def assert_refused(run, kind, pattern, call):
    engine = under_way(run)
    same_error(kind, pattern, lambda: call(engine))
    assert_unharmed(run, engine)


@checks.each(CALLS)
def one_rank_is_offloaded(run, call):
    engine = under_way(run)
    if run.rank == 1:
        rlcore.offload_after_refit(run.model)
    same_error(RuntimeError, "rank 1: .*prepare_for_lp_inference", lambda: CALLS[call](engine))
    rlcore.prepare_for_lp_inference(run.model)
    assert_unharmed(run, engine)


@checks.each(["step", "drain", "generate"])
def one_rank_is_asleep(run, call):
    engine = under_way(run)
    if run.rank == 1:
        engine.sleep()
    same_error(RuntimeError, "rank 1: the engine is asleep", lambda: CALLS[call](engine))
    engine.wake()
    assert_unharmed(run, engine)


@checks.add
def one_rank_has_a_wrong_argument(run):
    assert_refused(run, ValueError, "rank 1: version must be", lambda engine: engine.wake(-run.rank))
    assert_refused(run, TypeError, "rank 1: n must be", lambda engine: engine.generate([[1]], [1, 1.0][run.rank]))
    limit = 1 - run.rank
    same_error(ValueError, "rank 1: max_new_tokens", lambda: MegatronGeneration(run.model, max_new_tokens=limit))


@checks.add
def the_versions_differ(run):
    def load(engine):
        engine.load_state_dict(engine.state_dict() | {"version": run.rank})

    assert_refused(run, ValueError, "versions differ: 1 and 2", lambda engine: engine.wake(1 + run.rank))
    assert_refused(run, ValueError, "versions differ: 0 and 1", load)


@checks.add
def the_calls_differ(run):
    assert_refused(run, ValueError, "calls differ: step and drain", CALLS[["step", "drain"][run.rank]])


@checks.add
def equal_arguments_of_other_types_do_not_differ(run):
    sampling = rlcore.Sampling([1, 1.0][run.rank])
    engine = MegatronGeneration(run.model, max_new_tokens=[4, np.int64(4)][run.rank], sampling=sampling)
    engine.submit([PROMPTS, list(map(torch.tensor, PROMPTS))][run.rank])
    assert_unharmed(run, engine)


@checks.add
def one_rank_has_a_wrong_state(run):
    def load(engine, spoil):
        state = engine.state_dict()
        engine.load_state_dict(spoil(state) if run.rank else state)

    def with_a_foreign_id(state):
        state["queue"]["waiting"][0][0]["token_ids"][0] = t.VOCAB
        return state

    for kind, pattern, spoil in [
        (ValueError, "this rlcore reads state of format 1 or 2", lambda state: state | {"format": 3}),
        (ValueError, "the state lacks 'version'", lambda _: rlcore.ReplayBuffer().state_dict()),
        (TypeError, "state must be a Mapping", lambda _: None),
        (ValueError, "request 0 has the id 101", with_a_foreign_id),
    ]:
        assert_refused(run, kind, f"rank 1: {pattern}", lambda engine, spoil=spoil: load(engine, spoil))


@checks.add
def requests_may_differ_only_between_replicas(run):
    engine, other = under_way(run), under_way(run)
    state = engine.state_dict()
    state["queue"]["next_id"] += run.rank
    if run.one_replica:
        same_error(ValueError, "states differ", lambda: engine.load_state_dict(state))
        same_error(ValueError, "prompts differ", lambda: engine.submit([[1]], 1 + run.rank))
        other.submit([[1]])
        same_error(ValueError, "requests differ", [engine, other][run.rank].step)
    else:
        engine.load_state_dict(state)
        if run.rank == 1:
            other.submit([[1]])
        assert len(other.drain()) == len(PROMPTS) + run.rank
    assert_unharmed(run, engine)


@contextlib.contextmanager
def not_finite_on_rank_one(run):
    norm = run.model[0].decoder.final_layernorm
    hooks = [norm.register_forward_hook(lambda *call: call[-1] * torch.nan)] if run.rank == 1 else []
    yield
    for hook in hooks:
        hook.remove()


@checks.each(["step", "drain", "generate"])
def logits_that_are_not_finite_add_and_lose_no_request(run, call):
    engine = under_way(run)
    with not_finite_on_rank_one(run):
        same_error(RuntimeError, "not finite", lambda: CALLS[call](engine))
    assert engine.state_dict()["queue"]["next_id"] == engine.unfinished == len(PROMPTS)
    assert_unharmed(run, engine)


@checks.add
def an_interrupted_generate_keeps_what_finished_meanwhile(run):
    engine, passes = under_way(run), []

    def interrupt_the_third_pass():
        passes.append(None)
        if len(passes) == 3:
            raise KeyboardInterrupt

    # After the pass's last message on each stage, so that none is left in flight.
    runner = engine._stepper.runner
    run_pass = runner.run
    runner.run = lambda *args: (run_pass(*args), interrupt_the_third_pass())[0]
    with pytest.raises(KeyboardInterrupt):
        engine.generate([[1], [2]], n=2)
    assert engine.unfinished == 0
    assert_unharmed(run, engine)


@checks.add
def agreeing_costs_a_step_at_most_two_small_collectives(run):
    engine = under_way(run)
    with GpuRules() as rules:
        engine.step()
    reduced = [tensors[0].numel() for name, tensors in rules.watch.collectives if "allreduce" in name]
    assert reduced == ([6] if run.one_replica else [4, 2])


@checks.add
def numpy_integers_leave_a_state_that_loads(run):
    engine = MegatronGeneration(run.model, max_new_tokens=np.int64(NEW_TOKENS), max_batch=np.int32(8))
    engine.wake(np.int64(3))
    assert set(map(type, engine.submit(np.array([[1, 2]]), np.int64(2)))) == {int}
    engine.generate([torch.tensor([4])], np.uint8(200))
    engine.submit([[np.int16(7), torch.tensor(8)]])
    engine.step()
    file = io.BytesIO()
    torch.save(engine.state_dict(), file)
    other = MegatronGeneration(run.model, max_new_tokens=NEW_TOKENS)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert other.state_dict() == engine.state_dict()
    assert (other.version, other.unfinished) == (3, 1)


@checks.add
def a_new_version_drops_the_cache_even_if_the_weights_are_the_same(run):
    def work_of_a_step_after(version):
        engine = under_way(run)
        engine.wake(version)
        with Watch() as watch:
            engine.step()
        return watch.multiply_adds

    assert work_of_a_step_after(1) > 2 * work_of_a_step_after(0)


@checks.each([None, 1])
def halving_weights_on_one_rank_drops_every_cache(run, version):
    """Under expert parallelism, they are experts that serve the other replica too."""
    model = rlcore.load_pretrained(run.folder)
    engine = under_way(SimpleNamespace(model=model))
    for name, parameter in model[0].named_parameters():
        if run.rank == 1 and "linear_fc2" in name and (run.one_replica or "experts" in name):
            parameter.data /= 2
    fresh = MegatronGeneration(model, max_new_tokens=NEW_TOKENS)
    fresh.load_state_dict(engine.state_dict())
    engine.wake(version)
    for got, wanted in zip(engine.drain(), fresh.drain(), strict=True):
        assert got.token_ids == wanted.token_ids
        assert torch.equal(got.logprobs, wanted.logprobs)


@pytest.fixture(scope="module", params=SET_UPS)
def outcomes(request, tiny):
    family, layout = SET_UPS[request.param]
    return checks.run(2, start, tiny(family), layout)


@pytest.mark.parametrize("check", checks)
def test_two_ranks_that_step_together(outcomes, check):
    outcomes.assert_passed(check)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("offset", [0, 1, 2])
def test_simple_changes_do_not_fool_the_checksum(dtype, offset):
    torch.manual_seed(0)
    weight, buffer = torch.randn(512, 512).to(dtype), torch.empty(offset + 512 * 512, dtype=dtype)
    one_bit = weight.clone()
    one_bit.view(torch.int16)[-1, -1] ^= 1
    changed = [weight / 2, weight * 2, -weight, weight * torch.tensor([1, -1]).repeat(256), weight.abs(), one_bit]
    changed += [weight.T, weight.flip(0), weight.flip(1), weight.roll(256, 0), weight.roll(4, 1)]
    changed += [weight[[1, 0, *range(2, 512)]], torch.zeros_like(weight), torch.ones_like(weight)]

    def checksum(values):
        return tuple(tensor_checksums([buffer[offset:].copy_(values.flatten()), weight[:0]], weight.device))

    assert len(set(map(checksum, [weight, weight.clone(), *changed]))) == 1 + len(changed)
