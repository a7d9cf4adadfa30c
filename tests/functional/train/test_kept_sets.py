"""Kept sets through whole calls, against transformers in float64 with a dense mask."""

import contextlib
import math
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import rlcore
from rlcore import LogprobsPostProcessor, LossPostProcessor, Sampling, megatron_forward_backward
from tests import tiny as t
from tests import trees
from tests.checks import Checks
from tests.functional.settings import SP
from tests.functional.training import count, start
from tests.ranks import run_ranks, same_error
from tests.watch import GpuRules, Watch

SAMPLING = Sampling(0.7, top_k=2)  # only the temperature may act
KEPT = {"support": "kept", "sampling": SAMPLING}
POLICY = rlcore.ClippedPolicyLoss(on_policy=True, entropy_coef=0.1)
PENALISED = rlcore.ClippedPolicyLoss(on_policy=True, kl_coef=0.3, importance_cap=2.0)
LOSSES = {"policy": POLICY, "penalised": PENALISED, "distillation": rlcore.DistillationLoss("mixed")}


def with_sets(batch):
    """Sets follow from the token, except in some places. They have holes and repeats, and rubbish where masked."""
    generator = torch.Generator().manual_seed(0)
    ids, mask = batch["input_ids"].clamp(min=0), t.scored(batch)
    kept = (ids[..., None] + torch.tensor([30, 0, 1, 55, 30, 80])) % t.VOCAB
    kept[..., 2][ids % 3 == 0] = -1
    kept[..., 3][torch.rand(ids.shape, generator=generator) < 0.25] = -1
    return batch | {
        "kept": kept.masked_fill(~mask[..., None], -7).int(),
        "topk_indices": (ids[..., None] + torch.tensor([1, 2, 30])) % t.VOCAB,
        "topk_logprobs": -1.5 - torch.rand(*ids.shape, 3, generator=generator),
        "reference_logprobs": -4 - torch.rand(ids.shape, generator=generator),
        "sampler_logprobs": -1 - torch.rand(ids.shape, generator=generator),
    }


def expected(folder, batch):
    model, mask = t.transformers_model(folder), t.scored(batch)
    logits = t.aligned_logits(model, batch) / SAMPLING.temperature
    in_set = (batch["kept"][..., None] == torch.arange(t.VOCAB)).any(2) | ~mask[..., None]
    logprobs = logits.masked_fill(~in_set, -math.inf).log_softmax(-1)
    targets = batch["input_ids"].clamp(min=0)[..., None]
    tokens = {
        "logprobs": logprobs.gather(2, targets)[..., 0] * mask,
        "untruncated_logprobs": logits.log_softmax(-1).gather(2, targets)[..., 0] * mask,
        "entropy": -(logprobs.exp() * logprobs.masked_fill(~in_set, 0)).sum(-1) * mask,
    }
    candidates = logprobs.gather(2, batch["topk_indices"]) * mask[..., None]
    totals = rlcore.Totals(int(mask.sum()), int(mask.any(1).sum()))
    wanted = {"tokens": {name: value.detach() for name, value in tokens.items()}}
    for name, loss_fn in LOSSES.items():
        left_out = "untruncated_logprobs" if loss_fn is POLICY else "entropy"
        given = tokens | {left_out: None, "candidate_logprobs": candidates}
        loss, metrics = loss_fn(rlcore.Scores(mask, **given, support="kept"), batch, totals)
        model.zero_grad()
        loss.backward(retain_graph=True)
        metrics = {key: t.metric_value(value) for key, value in (metrics | {"loss": loss}).items()}
        wanted[name] = metrics, t.hugging_face_gradients(model)
    return wanted


def compare(model, batch, wanted, losses, fused, split=None, **cutting):
    rows = t.own_rows(len(batch["input_ids"]), split)
    own, options = t.take(batch, rows), KEPT | {"fused_head": fused}
    scorer = LogprobsPostProcessor(entropy=True, untruncated=True, **options)
    t.assert_matches(megatron_forward_backward(model, own, scorer, **cutting), t.take(wanted["tokens"], rows))
    for name in losses:
        t.zero_gradients(model)
        metrics = megatron_forward_backward(model, own, LossPostProcessor(LOSSES[name], **options), **cutting)
        t.assert_matches(metrics, wanted[name][0])
        t.assert_matches(t.whole_gradients(model), wanted[name][1])


def check_layout(folder, layout, settings, batch, wanted, wide):
    model = start(folder, layout, **settings)
    # The second replica, if there is one, runs fillers.
    split = [list(range(9)), [9]] if model[0].dp_group.size() == 2 else None
    cuttings = [{"max_tokens": 64}, {"max_tokens": 64, "share_prefixes": False}, {"micro_batch_size": 5}]
    for index, (cutting, name) in enumerate(zip(cuttings, LOSSES)):
        for fused in (True, False) if wide else (index < 2,):
            with contextlib.nullcontext() if index or not wide else GpuRules():
                compare(model, batch, wanted, LOSSES if wide else [name], fused, split, **cutting)


# name: ranks, family, layout, Megatron settings
QUICK = {
    "tp2-sp-cp2": (4, "qwen3", {"tp": 2, "cp": 2}, SP),
    "moe-pp2-ep2": (4, "qwen3_moe", {"pp": 2, "ep": 2}, {}),
}
WIDE = {
    "one": (1, "llama", {}, {}),
    "tp2": (2, "qwen2", {"tp": 2}, {}),
    "pp2": (2, "llama", {"pp": 2}, {}),
    "cp2": (2, "llama", {"cp": 2}, {}),
    "dp2": (2, "qwen2", {}, {}),
    "moe-ep2": (2, "qwen3_moe", {"ep": 2}, {}),
}
BATCH = with_sets(trees.random_tree(4))


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in WIDE)])
def test_kept_sets_on_each_layout(tiny, name):
    ranks, family, *settings = (QUICK | WIDE)[name]
    run_ranks(ranks, check_layout, tiny(family), *settings, BATCH, expected(tiny(family), BATCH), name in WIDE)


one_rank, two_stages = Checks(), Checks()


def set_up(folder, layout, wanted):
    return SimpleNamespace(model=start(folder, layout), wanted=wanted)


def score(run, batch, **options):
    return megatron_forward_backward(run.model, batch, LogprobsPostProcessor(**KEPT | options), max_tokens=200)


def padded_left(batch):
    shifts = (batch["input_ids"].shape[1] - batch["input_lengths"]).tolist()
    return {
        name: torch.stack([row.roll(shift, 0) for row, shift in zip(value, shifts)]) if value.ndim > 1 else value
        for name, value in (batch | {"attention_mask": batch["input_ids"] >= 0}).items()
    }


@one_rank.add
def a_token_that_the_trainers_top_p_drops_is_scored(run):
    nucleus, mask = Sampling(0.7, top_p=0.5), t.scored(BATCH)
    assert score(run, BATCH, support=None, sampling=nucleus)["logprobs"][mask].isneginf().any()
    t.assert_matches(score(run, BATCH, sampling=nucleus), {"logprobs": run.wanted["tokens"]["logprobs"]})


@one_rank.add
def left_padding_and_any_integer_dtype(run):
    batch = padded_left(BATCH | run.wanted["tokens"])
    filled = batch["kept"].where(batch["kept"] >= 0, batch["input_ids"].clamp(min=0)[..., None])
    forms = [batch["kept"].to(torch.int8), batch["kept"].tolist(), filled.byte(), filled.numpy().astype("uint16")]
    for kept in forms:
        t.assert_matches(score(run, batch | {"kept": kept}), {"logprobs": batch["logprobs"]})


@one_rank.add
def ready_cut_microbatches_may_differ_in_k(run):
    parts = [t.take(BATCH, slice(5)), t.take(BATCH, slice(5, 10))]
    parts[1]["kept"] = parts[1]["kept"].repeat(1, 1, 2)
    t.assert_matches(score(run, parts), {"logprobs": run.wanted["tokens"]["logprobs"]})
    assert rlcore.count_totals(parts) == rlcore.count_totals(BATCH)


@one_rank.add
def no_rows(run):
    for batch in ({"input_ids": []}, {"input_ids": BATCH["input_ids"][:0], "kept": []}, []):
        assert megatron_forward_backward(run.model, batch, LossPostProcessor(PENALISED, **KEPT)) == {"loss": 0.0}


@one_rank.add
def a_token_outside_its_set_warns_and_adds_nothing(run):
    row, column = t.scored(BATCH).nonzero()[0]
    batch = BATCH | {"kept": BATCH["kept"].clone()}
    batch["kept"][row, column, 1] = -1
    t.zero_gradients(run.model)
    with pytest.warns(UserWarning, match="not in its own kept set"):
        metrics = megatron_forward_backward(run.model, batch, LossPostProcessor(PENALISED, **KEPT))
    assert metrics["unreachable_tokens"] == 1 and all(map(math.isfinite, metrics.values()))
    assert all(gradient.isfinite().all() for gradient in t.whole_gradients(run.model).values())


@one_rank.add
def only_scored_sets_part_rows(run):
    scorer = LogprobsPostProcessor(**KEPT)
    same = BATCH | {"kept": BATCH["kept"][..., :3]}
    assert count(run.model, same, scorer) == [trees.count_distinct(BATCH)] < count(run.model, BATCH, scorer)


@one_rank.add
def untruncated_logprobs_come_on_request(run):
    def loss(scores, batch, totals):
        return scores.logprobs.sum(), {"has": rlcore.Min(float(scores.untruncated_logprobs is not None))}

    def metrics(loss_fn, **options):
        processor = LossPostProcessor(loss_fn, **KEPT | options)
        return megatron_forward_backward(run.model, BATCH, processor, max_tokens=200, forward_only=True)

    assert not metrics(loss)["has"] and metrics(loss, untruncated=True)["has"] and metrics(loss, support=None)["has"]
    loss.untruncated = True
    assert metrics(loss)["has"]
    assert "kl" not in metrics(POLICY)
    assert metrics(POLICY, untruncated=True)["kl"] == pytest.approx(run.wanted["penalised"][0]["kl"], abs=1e-4)


@one_rank.add
def an_undeclared_kl_penalty_under_top_k_gets_its_gradient(run):
    results = []
    for loss in (PENALISED, lambda *arguments: PENALISED(*arguments)):
        t.zero_gradients(run.model)
        megatron_forward_backward(
            run.model, BATCH, LossPostProcessor(loss, sampling=Sampling(top_k=50)), max_tokens=200
        )
        results.append({name: value.clone() for name, value in t.whole_gradients(run.model).items()})
    t.assert_matches(*results, tolerance=1e-5)


class VocabularyGemms(Watch):
    """Counts the products in which a matrix has the vocabulary as a side."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        before = self.multiply_adds
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if self.multiply_adds > before:
            self.count += any(t.VOCAB in x.shape for x in args if isinstance(x, torch.Tensor) and not x.is_sparse)
        return result


@one_rank.add
def under_top_k_only_a_kl_penalty_makes_backward_dense(run):
    batch = with_sets(trees.groups(1, 4, 4, 5))
    # Each token is the likeliest or near it, so that it has a gradient.
    for column in range(4, 9):
        top = megatron_forward_backward(run.model, batch, rlcore.TopkLogitsPostProcessor(2), micro_batch_size=4)
        batch["input_ids"][:, column] = top["topk_indices"][range(4), column, [0, 1, 0, 1]]

    def gemms(loss, **options):
        with VocabularyGemms() as watch:
            processor = LossPostProcessor(loss, sampling=Sampling(top_k=2))
            metrics = megatron_forward_backward(run.model, batch, processor, max_tokens=200, **options)
        assert not metrics["unreachable_tokens"]
        return watch.count

    assert 0 < gemms(POLICY, forward_only=True) == gemms(POLICY) < gemms(PENALISED)


def refused(run, kind, pattern, batch=BATCH, **options):
    """Only the last stage is given what is wrong."""
    batch, options = (batch, options) if dist.get_rank() else (BATCH, {})
    same_error(kind, pattern, lambda: score(run, batch, **options))


@two_stages.add
def malformed_fields(run):
    kept = BATCH["kept"]
    refused(run, ValueError, "no field 'kept'", {name: value for name, value in BATCH.items() if name != "kept"})
    for wrong in (kept[..., 0], kept[:, 1:], kept[..., None]):
        refused(run, ValueError, r"'kept' must be \[B, S, K\]", BATCH | {"kept": wrong})
    refused(run, TypeError, "'kept' must hold integers", BATCH | {"kept": kept.float()})
    refused(run, TypeError, "pad_kept_ids", BATCH | {"kept": [[[1], [2, 3]]] * 10})
    refused(run, ValueError, "is empty", BATCH | {"kept": kept[..., :0]})
    with pytest.raises(TypeError, match="name of a field"):
        LogprobsPostProcessor(support=kept)


@two_stages.add
def bad_sets_are_named_in_the_callers_columns(run):
    batch = padded_left(with_sets(trees.batch_of([[1] * 6, [2] * 4], [[1] * 6, [1] * 4])))
    for value, reason in [(-1, "is empty"), (-2, "nor the padding"), (t.VOCAB, "vocabulary of 101")]:
        batch["kept"][1, 4] = value
        refused(run, ValueError, f"has {value} at row 1, token 4, .*{reason}", batch)


@two_stages.add
def stages_that_disagree_on_support(run):
    refused(run, ValueError, "support", support=None)


@two_stages.add
def a_hidden_kl_penalty_names_the_remedy(run):
    processor = LossPostProcessor(lambda *arguments: PENALISED(*arguments), **KEPT)
    same_error(ValueError, "untruncated=True", lambda: megatron_forward_backward(run.model, BATCH, processor))


def check_disagreement(folder):
    refused(set_up(folder, {"tp": 2}, None), ValueError, "untruncated", untruncated=True)


def test_tensor_parallel_ranks_that_disagree_on_untruncated(tiny):
    run_ranks(2, check_disagreement, tiny("llama"))


@pytest.fixture(scope="module")
def outcomes(tiny):
    return one_rank.run(1, set_up, tiny("llama"), {}, expected(tiny("llama"), BATCH))


@pytest.fixture(scope="module")
def refusals(tiny):
    return two_stages.run(2, set_up, tiny("llama"), {"pp": 2}, None)


@pytest.mark.parametrize("check", one_rank)
def test_on_one_rank(outcomes, check):
    outcomes.assert_passed(check)


@pytest.mark.parametrize("check", two_stages)
def test_refusals(refusals, check):
    refusals.assert_passed(check)
