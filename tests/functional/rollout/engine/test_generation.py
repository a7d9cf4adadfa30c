"""MegatronGeneration against transformers, and against the logprobs that training computes."""

import gc
import io
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rlcore
from rlcore import MegatronGeneration, Sampling
from tests import reference
from tests import tiny as t
from tests.checks import Checks
from tests.ranks import run_ranks, same_error
from tests.watch import GpuRules, Watch

PROMPTS = [[5], [9, 2, 100, 41, 7, 7, 3], [60, 61, 62], list(range(70))]
STOPS = list(range(0, 101, 9))


def score(model, rollouts, sampling=None):
    """Training's logprobs for each rollout's tokens. A replica with no rollouts still takes part."""
    rows = [torch.tensor(r.prompt_ids + r.token_ids) for r in rollouts] or [torch.zeros(1, dtype=torch.int64)]
    batch = {
        "input_ids": torch.nn.utils.rnn.pad_sequence(rows, batch_first=True),
        "input_lengths": list(map(len, rows)),
    }
    processor = rlcore.LogprobsPostProcessor(sampling=sampling)
    logprobs = rlcore.megatron_forward_backward(model, batch, processor, max_tokens=256)["logprobs"]
    return [logprobs[index, len(r.prompt_ids) : len(rows[index])] for index, r in enumerate(rollouts)]


def assert_on_policy(rollouts, scores, count):
    assert len(rollouts) == count > 0
    for rollout, logprobs in zip(rollouts, scores, strict=True):
        assert rollout.token_ids
        torch.testing.assert_close(rollout.logprobs, logprobs, atol=1e-4, rtol=0)


# name: ranks, family, layout, Megatron settings
LAYOUTS = {
    "llama": (1, "llama", {}, {}),
    "llama-tp2-pp2": (4, "llama", {"tp": 2, "pp": 2}, {}),
    "llama-tp2-cp2-sp": (4, "llama", {"tp": 2, "cp": 2}, {"sequence_parallel": True}),
    "qwen3_moe": (1, "qwen3_moe", {}, {}),
    "qwen3_moe-pp2-vpp2-ep2": (4, "qwen3_moe", {"pp": 2, "vpp": 2, "ep": 2}, {}),
    "qwen3_moe-tp2": (2, "qwen3_moe", {"tp": 2}, {}),
}
SAMPLINGS = [Sampling(0.5), Sampling(1.3, top_k=20, top_p=0.8)]
SAMPLES = 3


def generate_on_layout(folder, layout, settings):
    from megatron.core import parallel_state

    rlcore.init_distributed(**layout)
    model = rlcore.load_pretrained(folder, **settings)
    idle = parallel_state.get_data_parallel_rank() > 0
    prompts = [] if idle else PROMPTS
    with GpuRules():
        engine = MegatronGeneration(model, max_new_tokens=10, stop_token_ids=STOPS, greedy=True, max_batch=3)
        greedy = engine.generate(prompts)
    sampled, scores = [], []
    for sampling in SAMPLINGS:
        engine = MegatronGeneration(model, sampling=sampling, max_new_tokens=6, stop_token_ids=STOPS, seed=3)
        rollouts = engine.generate(prompts, n=SAMPLES)
        sampled += rollouts
        scores += score(model, rollouts, sampling)
    return SimpleNamespace(idle=idle, greedy=greedy, sampled=sampled, scores=scores)


@pytest.fixture(scope="module")
def generated(tiny):
    """Returns what the ranks of a layout's first replica generated, or those of the second, which has no prompts."""
    results = {}

    def by_ranks(name, idle=False):
        if name not in results:
            ranks, family, layout, settings = LAYOUTS[name]
            results[name] = run_ranks(ranks, generate_on_layout, tiny(family), layout, settings)
        chosen = [rank for rank in results[name] if rank.idle == idle]
        assert chosen
        return chosen

    return by_ranks


def tokens(rollouts):
    return [rollout.token_ids for rollout in rollouts]


def greedy_in_transformers(folder, prompt):
    ids = torch.tensor([prompt])
    options = {"max_new_tokens": 10, "do_sample": False, "eos_token_id": STOPS, "pad_token_id": 0}
    whole = t.transformers_model(folder).generate(ids, attention_mask=torch.ones_like(ids), **options)
    return whole[0, len(prompt) :].tolist()


@pytest.mark.parametrize("name", LAYOUTS)
def test_greedy_tokens_equal_transformers(tiny, generated, name):
    _, family, _, _ = LAYOUTS[name]
    wanted = [greedy_in_transformers(tiny(family), prompt) for prompt in PROMPTS]
    for rank in generated(name):
        assert tokens(rank.greedy) == wanted


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_finish_reason_says_whether_a_stop_token_came(generated, name):
    for rank in generated(name):
        assert len(rank.greedy) == len(PROMPTS)
        for rollout in rank.greedy:
            assert rollout.finish_reason == ("stop" if rollout.token_ids[-1] in STOPS else "length")


@pytest.mark.parametrize("name", LAYOUTS)
def test_samples_come_in_prompt_order(generated, name):
    wanted = [prompt for prompt in PROMPTS for _ in range(SAMPLES)] * len(SAMPLINGS)
    for rank in generated(name):
        assert [rollout.prompt_ids for rollout in rank.sampled] == wanted


@pytest.mark.parametrize("name", LAYOUTS)
def test_samples_have_the_logprobs_of_training(generated, name):
    for rank in generated(name):
        assert_on_policy(rank.sampled, rank.scores, len(PROMPTS) * SAMPLES * len(SAMPLINGS))


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_samples_differ_in_tokens_and_length(generated, name):
    (alone,) = generated(name)
    assert len(set(map(tuple, tokens(alone.sampled)))) > 20
    assert len(set(map(len, tokens(alone.sampled)))) > 2


@pytest.mark.parametrize("name", [name for name, (ranks, *_) in LAYOUTS.items() if ranks > 1])
def test_samples_equal_those_of_one_process(generated, name):
    _, family, _, _ = LAYOUTS[name]
    (alone,) = generated(family)
    for rank in generated(name):
        assert tokens(rank.sampled) == tokens(alone.sampled) != []


def test_a_replica_without_prompts_gets_no_rollouts(generated):
    for rank in generated("qwen3_moe-pp2-vpp2-ep2", idle=True):
        assert rank.greedy == rank.sampled == []


NUCLEUS = Sampling(0.7, top_p=0.8)
DRAWS = 4000


def draw_first_tokens(folder):
    rlcore.init_distributed(tp=2)
    model = rlcore.load_pretrained(folder)
    engine = MegatronGeneration(model, sampling=NUCLEUS, max_new_tokens=1, max_batch=DRAWS)
    with Watch() as many:
        rollouts = engine.generate([PROMPTS[1]], n=DRAWS)
    with Watch() as one:
        engine.generate([PROMPTS[1]])
    first_tokens = torch.tensor([rollout.token_ids[0] for rollout in rollouts])
    counts = torch.bincount(first_tokens, minlength=t.VOCAB)
    return SimpleNamespace(counts=counts, extra_multiply_adds=many.multiply_adds - one.multiply_adds)


@pytest.fixture(scope="module")
def draws(tiny):
    return run_ranks(2, draw_first_tokens, tiny())


def test_samples_follow_the_distribution(tiny, draws):
    logits = t.transformers_model(tiny())(torch.tensor([PROMPTS[1]])).logits[0, -1]
    _, logprobs, _, _ = reference.distribution(logits.detach(), NUCLEUS)
    expected = DRAWS * logprobs.exp()
    kept = expected > 0
    for rank in draws:
        assert rank.counts[kept].sum() == rank.counts.sum() == DRAWS
        chi_squared = ((rank.counts - expected).square() / expected)[kept].sum()
        assert chi_squared < 2.5 * kept.sum()


def test_samples_of_one_prompt_share_all_but_the_head(draws):
    head = 32 * 51
    assert [rank.extra_multiply_adds for rank in draws] == [(DRAWS - 1) * head] * 2


pauses = Checks()
CACHE_MODES = ["keep", "offload", "recompute"]


def start_training(folder):
    """Leaves the first step's weights ungathered."""
    rlcore.init_distributed()
    model = rlcore.wrap_ddp(rlcore.load_pretrained(folder), t.ddp_config(distributed=True, overlap=True))
    run = SimpleNamespace(model=model, optimizer=t.make_optimizer(model))
    train(run)
    return run


def train(run):
    t.train_step(run.model, run.optimizer, t.make_batch([9, 12]))


def half_done(model, kv_cache):
    """An engine with eight requests, of which the first four have two tokens. Also returns their ids."""
    engine = MegatronGeneration(model, max_new_tokens=8, kv_cache=kv_cache, max_batch=5)
    ids = engine.submit(PROMPTS, n=2)
    assert len(ids) == 2 * len(PROMPTS)
    assert engine.step() == engine.step() == []
    return engine, ids


def interrupted(model, kv_cache):
    """Like `half_done`, then paused and one token further at version 1. A second sleep or wake changes nothing."""
    engine, ids = half_done(model, kv_cache)
    engine.sleep()
    engine.sleep()
    engine.wake(1)
    engine.step()
    engine.wake(1)
    return engine, ids


def assert_finishes_as_if_uninterrupted(model, engine, ids):
    finished = sorted(engine.drain(), key=lambda rollout: rollout.request_id)
    assert [rollout.request_id for rollout in finished] == ids
    uninterrupted = MegatronGeneration(model, max_new_tokens=8).generate(PROMPTS, n=2)
    assert tokens(finished) == tokens(uninterrupted)
    assert finished[0].versions == [0, 0, 1, 1, 1, 1, 1, 1]


def live_tensors():
    gc.collect()
    return [x for x in gc.get_objects() if type(x) is torch.Tensor]


@pauses.add
def a_new_engine_draws_from_the_newest_weights(run):
    train(run)
    rollouts = MegatronGeneration(run.model, max_new_tokens=8).generate(PROMPTS, n=2)
    assert_on_policy(rollouts, score(run.model, rollouts), 2 * len(PROMPTS))


@pauses.each(CACHE_MODES)
def the_cache_holds_memory_during_sleep_only_if_kept(run, mode):
    half_done(run.model, mode)  # so that tables which outlive an engine exist already
    earlier = {id(x): x for x in live_tensors()}
    engine, _ = half_done(run.model, mode)
    cache = [weakref.ref(x) for x in live_tensors() if id(x) not in earlier and x.is_floating_point()]

    def held_bytes():
        return sum(x().untyped_storage().nbytes() for x in cache if x() is not None)

    assert held_bytes() > 0
    engine.sleep()
    engine.sleep()
    assert (held_bytes() > 0) == (mode == "keep")


@pauses.each(CACHE_MODES)
def a_sleeping_engine_refuses_to_step(run, mode):
    engine, _ = half_done(run.model, mode)
    engine.sleep()
    with pytest.raises(RuntimeError, match="wake"):
        engine.step()


@pauses.each(CACHE_MODES)
def waking_an_engine_that_is_awake_keeps_its_cache(run, mode):
    engine, _ = interrupted(run.model, mode)
    with Watch() as after_the_wake:
        engine.step()
    with Watch() as later:
        engine.step()
    assert after_the_wake.multiply_adds == later.multiply_adds > 0  # neither has a prefill


@pauses.each(CACHE_MODES)
def a_pause_and_other_requests_change_no_token(run, mode):
    engine, ids = interrupted(run.model, mode)
    assert len(engine.generate([[1]])) == 1
    assert_finishes_as_if_uninterrupted(run.model, engine, ids)


@pauses.each(CACHE_MODES)
def another_engine_goes_on_from_the_state(run, mode):
    engine, ids = interrupted(run.model, mode)
    saved = io.BytesIO()
    torch.save(engine.state_dict(), saved)
    other = MegatronGeneration(run.model, max_new_tokens=8)
    other.generate(PROMPTS)
    other.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    assert_finishes_as_if_uninterrupted(run.model, other, ids)


def two_tokens_in(model):
    engine = MegatronGeneration(model, max_new_tokens=6)
    engine.submit(PROMPTS)
    assert engine.step() == engine.step() == []
    return engine


def assert_goes_on_with_new_weights(model, engine):
    finished = engine.step() + engine.drain()
    assert len(finished) == len(PROMPTS)
    for rollout, logprobs in zip(finished, score(model, finished), strict=True):
        errors = (rollout.logprobs - logprobs).abs()
        assert errors[2:].max() < 1e-4 < errors[:2].max()


@pauses.each(["sleep_and_wake", "wake_alone"])
def requests_span_a_training_step(run, calls):
    engine = two_tokens_in(run.model)
    if calls == "sleep_and_wake":
        engine.sleep()
    train(run)
    rlcore.offload_before_refit(run.model, run.optimizer)
    engine.wake(1)
    assert_goes_on_with_new_weights(run.model, engine)
    rlcore.prepare_for_training(run.model, run.optimizer)


@pauses.add
def an_unannounced_training_step_is_noticed(run):
    engine = two_tokens_in(run.model)
    train(run)
    assert_goes_on_with_new_weights(run.model, engine)


@pauses.add
def a_wake_notices_weights_that_were_changed_by_hand(run):
    engine = two_tokens_in(run.model)
    (chunk,) = run.model
    chunk.load_state_dict({name: x if x is None else 1.1 * x for name, x in chunk.state_dict().items()})
    engine.wake()
    assert_goes_on_with_new_weights(run.model, engine)


@pauses.add
def waking_with_offloaded_weights_is_refused(run):
    engine = MegatronGeneration(run.model, max_new_tokens=6)
    engine.sleep()
    rlcore.offload_after_refit(run.model, run.optimizer)
    with pytest.raises(RuntimeError, match="prepare_for_lp_inference"):
        engine.wake(2)
    rlcore.prepare_for_training(run.model, run.optimizer)


@pytest.fixture(scope="module")
def pause_outcomes(tiny):
    return pauses.run(2, start_training, tiny())


@pytest.mark.parametrize("check", pauses)
def test_between_training_steps(pause_outcomes, check):
    pause_outcomes.assert_passed(check)


arguments = Checks()


def start_pipeline(folder):
    rlcore.init_distributed(pp=2)
    return SimpleNamespace(folder=folder, model=rlcore.load_pretrained(folder))


def assert_prompts_refused(model, kind, pattern, prompts):
    """The engine queues none of them, and still works."""
    engine = MegatronGeneration(model, max_new_tokens=2)
    same_error(kind, pattern, lambda: engine.generate(prompts))
    assert engine.unfinished == 0
    assert len(engine.generate([[1]])) == 1


def assert_engine_refused(model, pattern, **options):
    same_error(ValueError, pattern, lambda: MegatronGeneration(model, max_new_tokens=2, **options))


@arguments.add
def the_engine_can_share_devices(run):
    rlcore.check_colocated(MegatronGeneration(run.model, max_new_tokens=2))


@arguments.add
def an_empty_prompt_on_one_rank_is_refused(run):
    prompts = [[1], [] if dist.get_rank() else [1]]
    assert_prompts_refused(run.model, ValueError, "rank 1: prompt 1 is empty", prompts)


@arguments.add
def an_id_outside_the_vocabulary_is_refused(run):
    assert_prompts_refused(run.model, ValueError, "id 101, outside", [[101]])


@arguments.add
def text_is_refused(run):
    assert_prompts_refused(run.model, TypeError, "list of token ids", ["text"])


@arguments.add
def prompts_that_differ_within_a_replica_are_refused(run):
    assert_prompts_refused(run.model, ValueError, "prompts differ", [[dist.get_rank()]])


@arguments.add
def settings_that_differ_within_a_replica_are_refused(run):
    assert_engine_refused(run.model, "settings differ", seed=dist.get_rank())


@arguments.add
def a_value_head_is_refused(run):
    assert_engine_refused(rlcore.load_pretrained(run.folder, head="value"), "value head")


@arguments.add
def an_unknown_attention_layer_is_refused(run):
    model = rlcore.load_pretrained(run.folder)
    model[0].decoder.layers[0].self_attention = torch.nn.GRU(1, 1)
    assert_engine_refused(model, "attention layer GRU")


@arguments.add
def a_sliding_window_is_refused(run):
    with mock.patch.object(run.model[0].config, "window_size", (4, 4)):
        assert_engine_refused(run.model, "window_size")


@pytest.fixture(scope="module")
def argument_outcomes(tiny):
    return arguments.run(2, start_pipeline, tiny())


@pytest.mark.parametrize("check", arguments)
def test_arguments(argument_outcomes, check):
    argument_outcomes.assert_passed(check)


def check_rotary_variant(folder, settings, frequencies):
    rlcore.init_distributed()
    model = rlcore.load_pretrained(folder, **settings)
    rotary = model[0].rotary_pos_emb
    rotary.inv_freq = rotary.inv_freq[:frequencies]
    rollouts = MegatronGeneration(model, max_new_tokens=4).generate(PROMPTS)
    assert_on_policy(rollouts, score(model, rollouts), len(PROMPTS))


@pytest.mark.parametrize(
    ("settings", "frequencies"),
    [({"rotary_interleaved": True}, 4), ({"no_rope_freq": 2}, 2)],
    ids=["interleaved", "half_of_each_head_in_every_other_layer"],
)
def test_rotary_variants_agree_with_megatrons_own(tiny, settings, frequencies):
    run_ranks(1, check_rotary_variant, tiny(), settings, frequencies)
