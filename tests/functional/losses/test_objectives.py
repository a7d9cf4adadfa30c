"""Critics, preferences, teachers and truncated policies train on several ranks as they do in transformers."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import rlcore
from rlcore import LogprobsPostProcessor, LossPostProcessor, megatron_forward_backward
from tests import tiny as t
from tests.checks import Checks
from tests.functional.training import BATCH, start
from tests.ranks import run_ranks, same_error

MASK = t.scored(BATCH)


def loss_and_gradients(model, loss):
    """For a model of transformers."""
    model.zero_grad()
    loss.backward(retain_graph=True)
    return t.hugging_face_gradients(model) | {"loss": loss.detach()}


def assert_trains(model, batch, processor, wanted, **cutting):
    t.zero_gradients(model)
    metrics = megatron_forward_backward(model, batch, processor, **cutting)
    t.assert_matches(t.whole_gradients(model) | {"loss": metrics["loss"]}, wanted)
    return metrics


critics = Checks()
WITH_RETURNS = BATCH | {"returns": BATCH["advantages"]}


def save_critic(folder, path):
    rlcore.init_distributed()
    rlcore.save_pretrained(rlcore.load_pretrained(folder, head="value"), path)


def start_critic(folder, layout, wanted):
    model = start(folder, layout, head="value", sequence_parallel=True)
    return SimpleNamespace(model=model, wanted=wanted)


@critics.add
def values_match(run):
    values = megatron_forward_backward(run.model, WITH_RETURNS, rlcore.ValuesPostProcessor(), max_tokens=40)
    t.assert_matches(values, run.wanted["scoring"])


@critics.add
def the_loss_and_its_gradients_match(run):
    processor = rlcore.ValueLossPostProcessor(rlcore.ClippedValueLoss(None))
    assert_trains(run.model, WITH_RETURNS, processor, run.wanted["training"], micro_batch_size=4)


@pytest.fixture(scope="module")
def critic_in_transformers(tiny, tmp_path_factory):
    from transformers import AutoModelForTokenClassification

    path = tmp_path_factory.mktemp("critic")
    run_ranks(1, save_critic, tiny(), path)
    critic = AutoModelForTokenClassification.from_pretrained(path, dtype=torch.float64).eval()
    values = t.aligned_logits(critic, BATCH)[..., 0] * MASK
    loss = (values - WITH_RETURNS["returns"])[MASK].square().mean() / 2
    return {"scoring": {"values": values.detach()}, "training": loss_and_gradients(critic, loss)}


@pytest.fixture(scope="module", params=[{"tp": 2, "cp": 2}, {"tp": 2, "pp": 2}], ids=["tp2-cp2", "tp2-pp2"])
def critic_outcomes(request, tiny, critic_in_transformers):
    return critics.run(4, start_critic, tiny(), request.param, critic_in_transformers)


@pytest.mark.parametrize("check", critics)
def test_a_value_head(critic_outcomes, check):
    critic_outcomes.assert_passed(check)


students = Checks()
LARGER_VOCAB = 140
CORRECTED = rlcore.ReinforceLoss(
    correction=rlcore.SamplerCorrection(level="sequence", truncate=(0.5, 2), mask_sequences=(0.7, 1.5)),
    fixed_length=32,
    kl_coef=0.1,
    unbiased_kl=True,
)


def start_student(folder, teacher_folder, larger_folder, wanted):
    model = start(folder, {"tp": 2, "cp": 2}, sequence_parallel=True)
    teacher = rlcore.load_pretrained(teacher_folder)
    batch = BATCH | megatron_forward_backward(teacher, BATCH, rlcore.TopkLogitsPostProcessor(3))
    batch["reference_logprobs"] = megatron_forward_backward(teacher, BATCH, LogprobsPostProcessor())["logprobs"]
    larger = megatron_forward_backward(rlcore.load_pretrained(larger_folder), BATCH, rlcore.TopkLogitsPostProcessor(6))
    return SimpleNamespace(model=model, batch=batch, from_larger_teacher=BATCH | larger, wanted=wanted)


@students.each(["fused", "unfused"])
def dpo_matches(run, head):
    processor = LossPostProcessor(rlcore.DPOLoss(), fused_head=head == "fused")
    assert_trains(run.model, run.batch, processor, run.wanted["dpo"], max_tokens=40)


@students.each(["fused", "unfused"])
def distillation_matches(run, head):
    processor = LossPostProcessor(rlcore.DistillationLoss(renormalize=True), fused_head=head == "fused")
    assert_trains(run.model, run.batch, processor, run.wanted["distillation"], max_tokens=40)


@students.each(["fused", "unfused"])
def distillation_from_a_larger_vocabulary_matches(run, head):
    loss = rlcore.DistillationLoss("mixed", teacher_vocab_size=LARGER_VOCAB)
    processor = LossPostProcessor(loss, fused_head=head == "fused")
    metrics = assert_trains(run.model, run.from_larger_teacher, processor, run.wanted["larger"], max_tokens=40)
    assert 0 < metrics["unreachable_teacher_mass"] == pytest.approx(run.wanted["lacking_mass"], abs=1e-6)


@students.each([None, t.VOCAB + 9])
def ids_beyond_the_declared_vocabulary_are_refused(run, size):
    processor = LossPostProcessor(rlcore.DistillationLoss(teacher_vocab_size=size))
    pattern = f"'topk_indices' has .* outside the vocabulary of {size or t.VOCAB}.*teacher_vocab_size"
    same_error(ValueError, pattern, lambda: megatron_forward_backward(run.model, run.from_larger_teacher, processor))


@students.add
def a_corrected_policy_loss_with_a_kl_penalty_matches(run):
    batch = run.batch | {"sampler_logprobs": run.batch["reference_logprobs"]}
    assert_trains(run.model, batch, LossPostProcessor(CORRECTED), run.wanted["corrected"], max_tokens=40)


def distillation_from_a_larger_vocabulary(all_logprobs, teacher):
    """Half of each direction on the ids that both models have and on the rest; and the teacher's mass on the others."""
    total = lacking_mass = 0
    for logprobs, ids, top in zip(all_logprobs[MASK], teacher["topk_indices"][MASK], teacher["topk_logprobs"][MASK]):
        shared = ids < t.VOCAB
        p, q = (torch.cat([x, 1 - x.sum(0, keepdim=True)]) for x in (top[shared].exp(), logprobs[ids[shared]].exp()))
        total = total + ((p * (p / q).log()).sum() + (q * (q / p).log()).sum()) / 2
        lacking_mass += top[~shared].exp().sum().item()
    return total / MASK.sum(), lacking_mass / MASK.sum().item()


def dpo_loss(all_logprobs, teacher):
    assert MASK.any(1).all()  # so every pair counts
    logprobs = all_logprobs.gather(2, BATCH["input_ids"].clamp(min=0)[..., None])[..., 0]
    rewards = (logprobs * MASK - teacher["logprobs"]).sum(1)
    return -torch.sigmoid(0.1 * (rewards[::2] - rewards[1::2])).log().mean()


def distillation_loss(all_logprobs, teacher):
    student = all_logprobs.gather(2, teacher["topk_indices"])[MASK].log_softmax(1)
    return torch.nn.functional.kl_div(student, teacher["topk_logits"][MASK].softmax(1), reduction="batchmean")


@pytest.fixture(scope="module")
def student_outcomes(tiny):
    model = t.transformers_model(tiny())
    teacher = t.expected(tiny("qwen2"), BATCH)["tokens"]
    all_logprobs = t.aligned_logits(model, BATCH).log_softmax(2)
    wanted = {
        "dpo": loss_and_gradients(model, dpo_loss(all_logprobs, teacher)),
        "distillation": loss_and_gradients(model, distillation_loss(all_logprobs, teacher)),
    }
    larger = tiny("qwen2", vocab_size=LARGER_VOCAB)
    top = t.expected(larger, BATCH, k=6)["tokens"]
    loss, wanted["lacking_mass"] = distillation_from_a_larger_vocabulary(all_logprobs, top)
    wanted["larger"] = loss_and_gradients(model, loss)
    batch = BATCH | dict.fromkeys(["sampler_logprobs", "reference_logprobs"], teacher["logprobs"])
    corrected = t.expected(tiny(), batch, CORRECTED)
    wanted["corrected"] = corrected["gradients"] | {"loss": corrected["metrics"]["loss"]}
    return students.run(4, start_student, tiny(), tiny("qwen2"), larger, wanted)


@pytest.mark.parametrize("check", students)
def test_losses_against_a_second_model(student_outcomes, check):
    student_outcomes.assert_passed(check)


truncation = Checks()
TRUNCATED = rlcore.Sampling(0.8, top_k=60, top_p=0.9)
POLICY_LOSS = rlcore.ClippedPolicyLoss(on_policy=True, entropy_coef=0.1)


def score_and_train_truncated(folder, wanted):
    model = start(folder, {"tp": 2})
    scores = megatron_forward_backward(model, BATCH, LogprobsPostProcessor(sampling=TRUNCATED, entropy=True))
    processor = LossPostProcessor(POLICY_LOSS, sampling=TRUNCATED)
    metrics = megatron_forward_backward(model, BATCH, processor, max_tokens=40)
    return SimpleNamespace(model=model, scores=scores, metrics=metrics, wanted=wanted)


@truncation.add
def logprobs_and_entropy_match(run):
    scores = {name: x for name, x in run.scores.items() if name != "untruncated_logprobs"}
    t.assert_matches(scores, {name: run.wanted["tokens"][name] for name in ("logprobs", "entropy")})


@truncation.add
def untruncated_logprobs_stay_finite(run):
    assert run.scores["untruncated_logprobs"].isfinite().all()


@truncation.add
def tokens_outside_the_kept_set_are_counted(run):
    assert run.metrics["unreachable_tokens"] == run.scores["logprobs"].isneginf().sum() > 0


@truncation.add
def metrics_and_gradients_match(run):
    t.assert_matches(run.metrics, run.wanted["metrics"])
    t.assert_matches(t.whole_gradients(run.model), run.wanted["gradients"])


@pytest.fixture(scope="module")
def truncation_outcomes(tiny):
    return truncation.run(2, score_and_train_truncated, tiny(), t.expected(tiny(), BATCH, POLICY_LOSS, TRUNCATED))


@pytest.mark.parametrize("check", truncation)
def test_truncated_sampling(truncation_outcomes, check):
    truncation_outcomes.assert_passed(check)


whitening = Checks()
# name: what rank 1 alone passes, and the error on all ranks
BAD_WHITENING = {
    "nan": ({"values": [1, torch.nan]}, ValueError, "rank 1: values has nan at row 1"),
    "mask": ({"mask": [1]}, ValueError, "rank 1: mask must be"),
    "ragged": ({"values": [[1], [1, 2]]}, TypeError, "rank 1: values must be"),
    "eps": ({"eps": None}, TypeError, "rank 1: "),
}


@whitening.each(BAD_WHITENING)
def a_refusal_arrives_on_all_ranks(rank, case):
    bad, kind, pattern = BAD_WHITENING[case]
    arguments = {"values": [1.0, 2.0]} | (bad if rank == 1 else {})
    same_error(kind, pattern, lambda: rlcore.whiten(**arguments, group=dist.group.WORLD))


@whitening.add
def statistics_are_over_all_ranks(rank):
    values = torch.tensor([[1.0, 2, 3], [4, torch.nan, 0], [9, 9, 9]])
    mask = torch.tensor([[1, 1, 1], [1, 0, 0], [0, 0, 0]])
    wanted = [[-1.162, -0.387, 0.387], [1.162, 0, 0], [0, 0, 0]]
    whitened = rlcore.whiten(values[rank], mask[rank], group=dist.group.WORLD)
    assert whitened.tolist() == pytest.approx(wanted[rank], abs=1e-3)


@whitening.add
def a_rank_may_have_an_empty_list(rank):
    whitened = rlcore.whiten([[1, 3], [], [2]][rank], group=dist.group.WORLD)
    assert whitened.tolist() == pytest.approx([[-1, 1], [], [0]][rank])


@pytest.fixture(scope="module")
def whitening_outcomes():
    return whitening.run(3, dist.get_rank)


@pytest.mark.parametrize("check", whitening)
def test_whitening_over_a_group(whitening_outcomes, check):
    whitening_outcomes.assert_passed(check)
