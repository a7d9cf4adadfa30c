import io

import pytest
import torch
import torch.distributed as dist

import rlcore
from rlcore import MegatronGeneration, Sampling
from tests import tiny as t
from tests.ranks import run_ranks, same_error
from tests.watch import GpuRules, Watch

PROMPTS = [[5], [9, 2, 100, 41, 7, 7, 3], [60, 61, 62], list(range(70))]
STOPS = list(range(0, 101, 9))


def score(model, rollouts, sampling):
    rows = [torch.tensor(r.prompt_ids + r.token_ids) for r in rollouts] or [torch.zeros(1, dtype=torch.int64)]
    batch = {
        "input_ids": torch.nn.utils.rnn.pad_sequence(rows, batch_first=True),
        "input_lengths": list(map(len, rows)),
    }
    scores = rlcore.megatron_forward_backward(
        model, batch, rlcore.LogprobsPostProcessor(sampling=sampling), max_tokens=256
    )
    return [logprobs[len(r.prompt_ids) : len(row)] for logprobs, r, row in zip(scores["logprobs"], rollouts, rows)]


def assert_on_policy(model, rollouts, sampling):
    for rollout, logprobs in zip(rollouts, score(model, rollouts, sampling)):
        torch.testing.assert_close(rollout.logprobs, logprobs, atol=1e-4, rtol=0)


def check_layout(folder, layout, settings, greedy):
    from megatron.core import parallel_state

    rlcore.init_distributed(**layout)
    model = rlcore.load_pretrained(folder, **settings)
    prompts = [] if parallel_state.get_data_parallel_rank() else PROMPTS  # a second replica idles
    with GpuRules():
        rollouts = MegatronGeneration(
            model, max_new_tokens=10, stop_token_ids=STOPS, greedy=True, max_batch=3
        ).generate(prompts)
    assert [r.token_ids for r in rollouts] == greedy[: len(prompts)]
    assert [r.finish_reason for r in rollouts] == ["stop" if r.token_ids[-1] in STOPS else "length" for r in rollouts]
    drawn = []
    for sampling in (Sampling(0.5), Sampling(1.3, top_k=20, top_p=0.8)):
        rollouts = MegatronGeneration(
            model, sampling=sampling, max_new_tokens=6, stop_token_ids=STOPS, seed=3
        ).generate(prompts, n=3)
        assert [r.prompt_ids for r in rollouts] == [prompt for prompt in prompts for _ in range(3)]
        assert_on_policy(model, rollouts, sampling)
        drawn += [r.token_ids for r in rollouts]
    return drawn


@pytest.mark.parametrize(
    ("family", "layouts"),
    [
        ("llama", [(4, {"tp": 2, "pp": 2}, {}), (4, {"tp": 2, "cp": 2}, {"sequence_parallel": True})]),
        ("qwen3_moe", [(4, {"pp": 2, "vpp": 2, "ep": 2}, {}), (2, {"tp": 2}, {})]),
    ],
)
def test_greedy_equals_transformers_and_samples_equal_one_process(tiny, family, layouts):
    model = t.transformers_model(tiny(family))
    options = {"max_new_tokens": 10, "do_sample": False, "eos_token_id": STOPS, "pad_token_id": 0}
    greedy = [
        model.generate(torch.tensor([p]), attention_mask=torch.ones(1, len(p)), **options)[0, len(p) :].tolist()
        for p in PROMPTS
    ]
    (alone,) = run_ranks(1, check_layout, tiny(family), {}, {}, greedy)
    assert len(set(map(tuple, alone))) > 20 and len(set(map(len, alone))) > 2
    for ranks, layout, settings in layouts:
        assert run_ranks(ranks, check_layout, tiny(family), layout, settings, greedy)[0] == alone


def check_distribution(folder, sampling, probabilities):
    rlcore.init_distributed(tp=2)
    model = rlcore.load_pretrained(folder)
    engine = MegatronGeneration(model, sampling=sampling, max_new_tokens=1, max_batch=4000)
    with Watch() as many:
        counts = torch.bincount(
            torch.tensor([r.token_ids[0] for r in engine.generate(PROMPTS[1:2], n=4000)]), minlength=t.VOCAB
        )
    kept = probabilities > 0
    assert not counts[~kept].any()
    assert ((counts - 4000 * probabilities).square() / (4000 * probabilities))[
        kept
    ].sum() < 2.5 * kept.sum()  # chi-squared
    with Watch() as one:
        engine.generate(PROMPTS[1:2])
    assert many.multiply_adds - one.multiply_adds == 3999 * 32 * 51  # the samples share all but the head


def test_samples_follow_the_distribution_and_share_a_prefill(tiny):
    from tests.reference import distribution

    sampling, logits = Sampling(0.7, top_p=0.8), t.transformers_model(tiny())(torch.tensor(PROMPTS[1:2])).logits[0, -1]
    run_ranks(2, check_distribution, tiny(), sampling, distribution(logits.detach(), sampling)[1].exp())


def check_training_in_between(folder):
    rlcore.init_distributed()
    model = rlcore.wrap_ddp(rlcore.load_pretrained(folder), t.ddp_config(distributed=True, overlap=True))
    optimizer, batch = t.make_optimizer(model), t.make_batch([9, 12])
    t.train_step(model, optimizer, batch)
    fresh = MegatronGeneration(model, max_new_tokens=8)
    whole = fresh.generate(PROMPTS, n=2)
    assert_on_policy(model, whole, None)

    for mode in ("keep", "offload", "recompute"):
        engine = MegatronGeneration(model, max_new_tokens=8, kv_cache=mode, max_batch=5)
        ids = engine.submit(PROMPTS, n=2)
        assert engine.step() == engine.step() == []
        engine.sleep()
        engine.sleep()
        assert any(x.untyped_storage().nbytes() for x in engine._decoder.cache.layers.values()) == (mode == "keep")
        with pytest.raises(RuntimeError, match="wake"):
            engine.step()
        engine.wake(1)
        engine.step()
        engine.wake(1)
        assert engine._decoder.cache.layers
        saved = io.BytesIO()
        torch.save(engine.state_dict(), saved)
        fresh.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
        assert len(engine.generate([[1]])) == 1
        for resumed in (engine, fresh):
            finished = sorted(resumed.drain(), key=lambda r: r.request_id)
            assert [(r.request_id, r.token_ids) for r in finished] == [(i, r.token_ids) for i, r in zip(ids, whole)]
            assert finished[0].versions == [0, 0, 1, 1, 1, 1, 1, 1]

    for announce in ("sleep and wake", "wake", "nothing", "by hand"):
        engine = MegatronGeneration(model, max_new_tokens=6)
        engine.submit(PROMPTS)
        engine.step(), engine.step()
        if announce == "sleep and wake":
            engine.sleep()
        if announce == "by hand":
            model[0].load_state_dict({name: x if x is None else 1.1 * x for name, x in model[0].state_dict().items()})
            engine.wake()
        else:
            t.train_step(model, optimizer, batch)
        if "wake" in announce:
            rlcore.offload_before_refit(model, optimizer)
            engine.wake(1)
        finished = engine.step() + engine.drain()
        for rollout, logprobs in zip(finished, score(model, finished, None)):
            assert (rollout.logprobs - logprobs)[2:].abs().max() < 1e-4 < (rollout.logprobs - logprobs)[:2].abs().max()
        rlcore.prepare_for_training(model, optimizer)

    engine.sleep()
    rlcore.offload_after_refit(model, optimizer)
    with pytest.raises(RuntimeError, match="prepare_for_lp_inference"):
        engine.wake(2)


def test_requests_span_training_steps(tiny):
    run_ranks(2, check_training_in_between, tiny())


def check_refusals(folder):
    rlcore.init_distributed(pp=2)
    model, rank = rlcore.load_pretrained(folder), dist.get_rank()
    engine = MegatronGeneration(model, max_new_tokens=2)
    rlcore.check_colocated(engine)
    same_error(ValueError, "rank 1: prompt 1 is empty", lambda: engine.generate([[1], [] if rank else [1]]))
    same_error(ValueError, "id 101, outside", lambda: engine.generate([[101]]))
    same_error(TypeError, "list of token ids", lambda: engine.generate(["text"]))
    same_error(ValueError, "prompts differ", lambda: engine.generate([[rank]]))
    same_error(ValueError, "settings differ", lambda: MegatronGeneration(model, max_new_tokens=2, seed=rank))
    critic = rlcore.load_pretrained(folder, head="value")
    same_error(ValueError, "value head", lambda: MegatronGeneration(critic, max_new_tokens=2))
    assert engine.unfinished == 0 and len(engine.generate([[1]])) == 1
    model[0].decoder.layers[0].self_attention = torch.nn.GRU(1, 1)
    same_error(ValueError, "attention layer GRU", lambda: MegatronGeneration(model, max_new_tokens=2))
    model[0].config.window_size = (4, 0)
    same_error(ValueError, "window_size", lambda: MegatronGeneration(model, max_new_tokens=2))


def test_refusals(tiny):
    run_ranks(2, check_refusals, tiny())


def check_rotary_variants(folder):
    rlcore.init_distributed()
    for settings, width in (({"rotary_interleaved": True}, 4), ({"no_rope_freq": 2}, 2)):
        model = rlcore.load_pretrained(folder, **settings)
        model[0].rotary_pos_emb.inv_freq = model[0].rotary_pos_emb.inv_freq[:width]  # 2 rotates half of each head
        assert_on_policy(model, MegatronGeneration(model, max_new_tokens=4).generate(PROMPTS), None)


def test_rotary_variants_agree_with_megatrons_own(tiny):
    run_ranks(1, check_rotary_variants, tiny())
