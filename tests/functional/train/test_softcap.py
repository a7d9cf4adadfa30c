"""A final soft cap in the post-processors and the sampler, against transformers' logits capped in float64."""

import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rlcore
from rlcore import LogprobsPostProcessor, LossPostProcessor, Sampling, megatron_forward_backward
from rlcore.ops import sample_tokens
from tests import tiny as t
from tests.checks import Checks
from tests.functional.training import BATCH, EXAMPLE, start
from tests.ranks import same_error
from tests.reference import distribution

CAP = 1.5
WARM, NUCLEUS = Sampling(0.8), Sampling(0.8, top_k=12, top_p=0.7)
OTHERS = torch.randint(t.VOCAB, (*BATCH["input_ids"].shape, 3), generator=torch.Generator().manual_seed(0))
KEPT = torch.cat([BATCH["input_ids"].clamp(min=0)[..., None], OTHERS], 2)


@pytest.mark.parametrize("sampling", [WARM, NUCLEUS, Sampling(top_p=0.6)], ids=["plain", "top_k", "top_p"])
def test_a_draw_inverts_the_capped_distribution(backend, sampling):
    logits, uniforms = 2 * torch.randn(6, 70), torch.rand(6, dtype=torch.float64)
    wanted = distribution(logits.double(), sampling, CAP)[1]
    for given, ids in ((uniforms, (wanted.exp().cumsum(1) < 1 - uniforms[:, None]).sum(1)), (None, logits.argmax(1))):
        drawn, logprobs = sample_tokens(logits, given, rlcore.VocabShard(), sampling, backend, softcap=CAP)
        assert torch.equal(drawn, ids)
        torch.testing.assert_close(logprobs, wanted.gather(1, ids[:, None])[:, 0].float())


def test_a_cap_is_positive():
    with pytest.raises(ValueError, match="softcap must be finite and above 0"):
        LogprobsPostProcessor(softcap=0)


def candidates_loss(scores, batch, totals):
    return -(scores.logprobs.sum() + 0.5 * scores.candidate_logprobs.sum()) / totals.tokens, {}


def expected(folder):
    model, mask = t.transformers_model(folder), t.scored(BATCH)
    with model.lm_head.register_forward_hook(lambda _, __, logits: CAP * torch.tanh(logits / CAP)):
        wanted = t.expected(folder, BATCH, sampling=WARM)
    for name, support in (("candidates", None), ("kept", KEPT)):
        model.zero_grad()
        logprobs = distribution(t.aligned_logits(model, BATCH), WARM, CAP, support)[1].gather(2, KEPT)[mask]
        loss = -(logprobs[:, 0].sum() + 0.5 * logprobs[:, 1:].sum()) / mask.sum()
        loss.backward()
        wanted[name] = {"loss": loss.item()}, t.hugging_face_gradients(model)
    return wanted


checks = Checks()


def set_up(folder, layout, wanted):
    return SimpleNamespace(model=start(folder, layout), folder=folder, wanted=wanted)


def assert_trains(model, batch, processor, metrics, gradients):
    t.zero_gradients(model)
    t.assert_matches(megatron_forward_backward(model, batch, processor, max_tokens=128), metrics)
    t.assert_matches(t.whole_gradients(model), gradients)


@checks.each(["fused", "unfused"])
def the_post_processors_cap(run, head):
    model, wanted, options = run.model, run.wanted, {"softcap": CAP, "sampling": WARM, "fused_head": head == "fused"}
    scorers = LogprobsPostProcessor(entropy=True, **options), rlcore.TopkLogitsPostProcessor(3, **options)
    logprobs, top = (megatron_forward_backward(model, BATCH, scorer, max_tokens=128) for scorer in scorers)
    t.assert_matches(logprobs | top, wanted["tokens"])
    trainer = LossPostProcessor(t.example_loss, entropy=True, **options)
    assert_trains(model, BATCH, trainer, wanted["metrics"], wanted["gradients"])
    for name, support in (("candidates", None), ("kept", "kept")):
        trainer = LossPostProcessor(candidates_loss, candidates="others", support=support, **options)
        assert_trains(model, BATCH | {"others": OTHERS, "kept": KEPT}, trainer, *wanted[name])


@checks.add
def the_sampler_agrees_with_the_trainer(run):
    options = {"sampling": NUCLEUS, "softcap": CAP}
    engine = rlcore.MegatronGeneration(run.model, max_new_tokens=4, record=["kept_ids"], **options)
    rollouts = engine.generate([[1, 2, 3], [4]], n=2)
    batch = rlcore.rollouts_to_batch(rollouts)
    for support in (None, "kept_ids"):
        scorer = LogprobsPostProcessor(support=support, **options)
        scores = megatron_forward_backward(run.model, batch, scorer, max_tokens=64)
        t.assert_matches({"logprobs": scores["logprobs"]}, {"logprobs": batch["sampler_logprobs"]})

    # Under top-p, the cap decides how many ids are kept.
    top = megatron_forward_backward(run.model, batch, rlcore.TopkLogitsPostProcessor(12), max_tokens=64)
    mask = batch["token_mask"].bool()
    kept = distribution(top["topk_logits"][mask].double(), NUCLEUS, CAP)[1].isfinite()
    recorded = itertools.chain.from_iterable(rollout.kept_ids for rollout in rollouts)
    for ids, is_kept, own in zip(top["topk_indices"][mask], kept, recorded, strict=True):
        assert set(ids[is_kept].tolist()) == set(map(int, own)) - {-1}


@checks.add
def ranks_must_agree_on_it(run):
    cap = CAP if dist.get_rank() else None
    scorer = LogprobsPostProcessor(softcap=cap)
    same_error(ValueError, "softcap is None on rank 0", lambda: megatron_forward_backward(run.model, BATCH, scorer))
    same_error(
        ValueError, "settings differ", lambda: rlcore.MegatronGeneration(run.model, max_new_tokens=1, softcap=cap)
    )


@checks.add
def an_output_layer_that_caps_is_neither_skipped_nor_repeated(run):
    from megatron.core.tensor_parallel import ColumnParallelLinear

    class CappingLayer(ColumnParallelLinear):
        def forward(self, *args, **kwargs):
            logits, bias = super().forward(*args, **kwargs)
            return CAP * torch.tanh(logits / CAP), bias

    model = rlcore.load_pretrained(run.folder)
    model[-1].config.final_logit_softcapping = CAP
    if model[-1].post_process:
        model[-1].output_layer.__class__ = CappingLayer
    scores = megatron_forward_backward(model, BATCH, LogprobsPostProcessor(sampling=WARM), max_tokens=128)
    t.assert_matches(scores, {"logprobs": run.wanted["tokens"]["logprobs"]})
    same_error(ValueError, "twice", lambda: megatron_forward_backward(model, BATCH, LogprobsPostProcessor(softcap=CAP)))
    same_error(ValueError, "twice", lambda: rlcore.MegatronGeneration(model, max_new_tokens=1, softcap=CAP))


@checks.add
def a_cap_that_nothing_applies_warns(run):
    core = run.model[-1].module
    with mock.patch.object(core.config, "final_logit_softcapping", 30.0, create=True):
        if core.post_process:
            with pytest.warns(UserWarning, match="pass softcap=30.0"):
                megatron_forward_backward(run.model, BATCH, EXAMPLE, max_tokens=128, forward_only=True)
        else:
            megatron_forward_backward(run.model, BATCH, EXAMPLE, max_tokens=128, forward_only=True)


@pytest.fixture(scope="module", params=["tp", pytest.param("pp", marks=pytest.mark.slow)])
def outcomes(tiny, request):
    folder = tiny("qwen2")
    return checks.run(2, set_up, folder, {request.param: 2}, expected(folder))


@pytest.mark.parametrize("check", checks)
def test_on_two_ranks(outcomes, check):
    outcomes.assert_passed(check)
