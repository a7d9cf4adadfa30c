"""The KL to a teacher through whole calls, against transformers in float64."""

import contextlib
import dataclasses
import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rlcore
from rlcore import FullDistillationLoss, LossPostProcessor, RefusedCallError, Sampling, megatron_forward_backward
from tests import tiny as t
from tests import trees
from tests.checks import Checks
from tests.functional.settings import OVERLAP, SP
from tests.functional.training import start
from tests.ranks import run_ranks, same_error
from tests.teachers import FIELD, expected, hidden_states, penalised, with_states
from tests.watch import GpuRules, Watch

BATCH = trees.bushy_tree(1, rows=8)
BATCH["advantages"][::2] = 0  # these rows have a gradient only through the KL
CAP, TEMPERATURE, COLD = 1.5, 0.7, 0.05
BIAS = torch.randn(t.VOCAB, generator=torch.Generator().manual_seed(0))
CANDIDATES = (BATCH["input_ids"].clamp(min=0)[..., None] + torch.tensor([0, 7, 55])) % t.VOCAB


def confident_student(student):
    """At a low temperature, against a teacher that leaves a fifth outside the student's top four."""
    logprobs, scored = (t.aligned_logits(student, BATCH) / COLD).log_softmax(-1), t.scored(BATCH)
    ordered, ids = logprobs.sort(descending=True)
    rest = ordered[..., 4:].logsumexp(-1)[scored]
    assert rest.min() < math.log(1e-9)
    loss = 0.2 * (5 * math.log(0.2) - ordered[..., :4].sum(-1)[scored] - rest).mean()
    student.zero_grad()
    loss.backward()
    top = {"topk_indices": ids[..., :4], "topk_logprobs": torch.full(ids[..., :4].shape, math.log(0.2))}
    return top, ({"loss": loss.item()}, t.hugging_face_gradients(student))


class Features:
    """Trains on some of the hidden states, beside the logprobs."""

    fused_head = True

    def token_outputs(self, output, microbatch):
        logprobs = output.logprobs(microbatch.targets, mask=microbatch.mask).logprobs
        return {"states": output.hidden_states[..., :4], "logprobs": logprobs}

    def loss(self, outputs, batch, totals):
        return (outputs["states"].square().sum() - outputs["logprobs"].sum()) / totals.tokens, {}


def features(student):
    scored, ids = t.scored(BATCH), BATCH["input_ids"].clamp(min=0)
    states = student.model(ids).last_hidden_state.roll(1, 1)[scored]
    loss = torch.nn.functional.cross_entropy(student.lm_head(states), ids[scored])
    loss = loss + states[:, :4].square().sum(1).mean()
    student.zero_grad()
    loss.backward()
    return {"loss": loss.item()}, t.hugging_face_gradients(student)


def expectations(student_folder, teacher_folder):
    student, teacher = map(t.transformers_model, (student_folder, teacher_folder))
    states, weight = hidden_states(teacher, BATCH), teacher.lm_head.weight.detach()
    # As from two teachers: rows that share a position now want different things of it.
    mixed = states * torch.tensor([1.0, -0.5]).repeat(len(states) // 2)[:, None, None]
    capped = CAP * torch.tanh((mixed @ weight.T + BIAS) / CAP)
    candidates = t.aligned_logits(teacher, BATCH).detach().log_softmax(-1).gather(2, CANDIDATES)
    return SimpleNamespace(
        states=states,
        weight=weight,
        mixed=mixed,
        confident=confident_student(student),
        features=features(student),
        candidates=candidates * t.scored(BATCH)[..., None],
        reverse=expected(student, states @ weight.T, BATCH, FullDistillationLoss()),
        forward=expected(student, capped, BATCH, FullDistillationLoss("forward"), "forward", TEMPERATURE),
        penalised=expected(student, states @ weight.T, BATCH, penalised),
    )


def set_up(student_folder, teacher_folder, layout, settings, wanted):
    from megatron.core import parallel_state

    model = start(student_folder, layout, **settings)
    teacher = rlcore.load_pretrained(teacher_folder, expert_model_parallel_size=1, **settings)
    rlcore.train._costs._MICROBATCH_ON_CPU = 0  # so that even these short prefixes are worth carrying
    width = math.ceil(t.VOCAB / layout.get("tp", 1))
    first = parallel_state.get_tensor_model_parallel_rank() * width
    rows = t.own_rows(len(BATCH["input_ids"]))
    return SimpleNamespace(
        model=model,
        teacher=teacher,
        weight=rlcore.head_weight(teacher),
        ids=slice(first, first + width),
        rows=rows,
        batch=with_states(teacher, t.take(BATCH, rows), max_tokens=24),
        wanted=wanted,
        folders=(student_folder, teacher_folder),
    )


def assert_trains(model, batch, processor, wanted, **cutting):
    t.zero_gradients(model)
    metrics = megatron_forward_backward(model, batch, processor, report=True, **cutting)
    report = metrics.pop("report")
    t.assert_matches(metrics, wanted[0])
    t.assert_matches(t.whole_gradients(model), wanted[1])
    return report


everywhere = Checks()


@everywhere.add
def the_teachers_states_and_head_are_transformers(run):
    t.assert_matches({"states": run.batch[FIELD]}, {"states": run.wanted.states[run.rows]})
    if run.teacher[-1].post_process:
        t.assert_matches({"weight": run.weight}, {"weight": run.wanted.weight[run.ids]})
    else:
        assert run.weight is None


@everywhere.add
def candidates_are_scored(run):
    batch, scorer = t.take(BATCH | {"ids": CANDIDATES}, run.rows), rlcore.LogprobsPostProcessor(candidates="ids")
    scores = megatron_forward_backward(run.teacher, batch, scorer, max_tokens=200)
    wanted = run.wanted.candidates[run.rows]
    t.assert_matches(scores, {"logprobs": wanted[..., 0], "candidate_logprobs": wanted})


@everywhere.add
def a_tree_shares_equal_states(run):
    processor = LossPostProcessor(FullDistillationLoss(), teacher_weight=run.weight)
    states = run.batch[FIELD].masked_fill(~t.scored(run.batch)[..., None], math.nan)
    with GpuRules():
        report = assert_trains(run.model, run.batch | {FIELD: states}, processor, run.wanted.reverse, max_tokens=400)
    assert report.computed_tokens < report.tokens


@everywhere.add
def a_tree_parts_at_different_states(run):
    options = {"teacher_bias": BIAS[run.ids], "teacher_softcap": CAP, "sampling": Sampling(TEMPERATURE, top_k=5)}
    processor = LossPostProcessor(FullDistillationLoss("forward"), teacher_weight=run.weight, **options)
    batch = run.batch | {FIELD: run.wanted.mixed[run.rows]}
    assert_trains(run.model, batch, processor, run.wanted.forward, max_tokens=400)


@everywhere.add
def a_penalty_goes_through_carried_prefixes(run):
    processor = LossPostProcessor(penalised, teacher_weight=run.weight)
    # From one tree. On some processors, states from two microbatches differ by rounding, and then rows part early.
    batch = with_states(run.teacher, t.take(BATCH, run.rows), max_tokens=400)
    report = assert_trains(run.model, batch, processor, run.wanted.penalised, max_tokens=24)
    # Only the odd rows make a tree over the budget. Of two replicas, the first has nothing to carry.
    assert bool(report.carried_tokens) == (1 in run.rows)


@everywhere.add
def left_padded_rows_go_into_plain_packs(run):
    width, lengths = BATCH["input_ids"].shape[1], BATCH["input_lengths"][run.rows]
    columns = (torch.arange(width) + lengths[:, None]) % width
    batch = {name: BATCH[name][run.rows].gather(1, columns) for name in ("input_ids", "token_mask", "advantages")}
    batch = with_states(run.teacher, batch | {"attention_mask": columns < lengths[:, None]}, micro_batch_size=8)
    processor = LossPostProcessor(penalised, teacher_weight=run.weight)
    assert_trains(run.model, batch, processor, run.wanted.penalised, max_tokens=400, share_prefixes=False)


@everywhere.add
def a_confident_student_keeps_its_top_k_gradient(run):
    top, wanted = run.wanted.confident
    processor = LossPostProcessor(rlcore.DistillationLoss(), sampling=Sampling(COLD))
    assert_trains(run.model, t.take(BATCH | top, run.rows), processor, wanted, max_tokens=400)


@everywhere.add
def a_loss_may_train_on_the_hidden_states(run):
    assert_trains(run.model, t.take(BATCH, run.rows), Features(), run.wanted.features, max_tokens=400)


@everywhere.add
def one_replica_may_have_all_rows(run):
    batch = BATCH | {FIELD: run.wanted.states} if run.rows[0] == 0 else {"input_ids": []}
    processor = LossPostProcessor(FullDistillationLoss(), teacher_weight=run.weight)
    assert_trains(run.model, batch, processor, run.wanted.reverse, micro_batch_size=8)


def refused(run, pattern, batch=None, loss_fn=None, kind=RefusedCallError, **options):
    processor = LossPostProcessor(loss_fn or FullDistillationLoss(), **{"teacher_weight": run.weight} | options)
    same_error(kind, pattern, lambda: megatron_forward_backward(run.model, batch or run.batch, processor))


@everywhere.add
def half_a_teacher_is_refused(run):
    refused(run, "needs scores.teacher_kl; pass teacher_weight", teacher_weight=None)
    refused(run, f"no field '{FIELD}'", t.take(BATCH, run.rows))
    refused(run, r"must hold floats \[B, S, 48\]", run.batch | {FIELD: run.batch[FIELD][..., :32]})
    refused(run, "cast it to 16 or 32", run.batch | {FIELD: run.batch[FIELD].to(torch.float8_e4m3fn)}, kind=TypeError)
    refused(run, "teacher_weight needs the fused head", fused_head=False)


@everywhere.add
def another_vocabulary_is_refused(run):
    """At TP2, 101 and 102 ids are padded to the same width."""
    with mock.patch.object(run.teacher[0], "unpadded_vocab_size", t.VOCAB - 1):
        weight = rlcore.head_weight(run.teacher)
    refused(run, "vocabulary of 100, but the model has 101", teacher_weight=weight)
    longer = torch.randn(t.VOCAB + 1, 48)[run.ids.start : run.ids.stop + (run.ids.stop == t.VOCAB)]
    refused(run, "another vocabulary, other padding or another tensor-parallel size", teacher_weight=longer)


two_shards = Checks(everywhere)


@two_shards.add
def a_weight_of_another_split_is_refused(run):
    from megatron.core.process_groups_config import ProcessGroupCollection

    refused(run, r"must be \[51, H\]", teacher_weight=run.wanted.weight.float())
    alone = ProcessGroupCollection.use_mpu_process_groups()
    alone.tp = alone.cp
    with mock.patch.object(run.teacher[0], "pg_collection", alone):
        weight = rlcore.head_weight(run.teacher)
    refused(run, "cut for rank 0 of tp=1, but this is rank 0 of tp=2", teacher_weight=weight)
    # Each rank has as many rows as it should, but the same ones.
    refused(run, "the same on ranks 0 and 1", teacher_weight=run.wanted.weight[: len(run.weight)].float())


@two_shards.add
def bad_teachers_are_refused(run):
    states = run.batch[FIELD].clone()
    row, token = t.scored(run.batch).nonzero()[3].tolist()
    states[row, token, 5] = -math.inf
    refused(run, f"has -inf at row {row}, token {token}", run.batch | {FIELD: states}, penalised)
    refused(run, "teacher_weight is on meta", teacher_weight=run.weight.to("meta"))
    refused(run, "not torch.float64", kind=TypeError, teacher_weight=run.weight.double())
    refused(run, "teacher_bias must be", teacher_bias=BIAS)
    refused(run, "would have no effect", loss_fn=rlcore.NLLLoss())
    refused(run, "kl_direction is reverse on rank 0", None, penalised, kl_direction=[None, "forward"][dist.get_rank()])
    refused(run, "pass kl_direction='forward'", None, lambda *a: FullDistillationLoss("forward")(*a), ValueError)
    with run.teacher[-1].output_layer.register_forward_hook(lambda *_: None):
        same_error(RefusedCallError, "HiddenStatesPostProcessor needs", lambda: with_states(run.teacher, BATCH))


@two_shards.add
def states_taken_with_other_masks_bring_a_warning(run):
    fewer = BATCH["token_mask"] & (torch.arange(BATCH["token_mask"].shape[1]) > 8)
    states = with_states(run.teacher, BATCH | {"token_mask": fewer}, max_tokens=400)[FIELD]
    processor = LossPostProcessor(FullDistillationLoss(), teacher_weight=run.weight)
    with pytest.warns(UserWarning, match="is 0 at a scored token"):
        megatron_forward_backward(run.model, BATCH | {FIELD: states}, processor, max_tokens=400, forward_only=True)


@two_shards.add
def a_value_head_cannot_teach(run):
    critic = rlcore.load_pretrained(run.folders[1], head="value")
    refused(run, "teacher_weight is a value head", teacher_weight=rlcore.head_weight(critic))
    same_error(RefusedCallError, "HiddenStatesPostProcessor needs", lambda: with_states(critic, BATCH))


@two_shards.add
def the_ranks_compare_the_states_of_scored_tokens(run):
    states = run.batch[FIELD].masked_fill(~t.scored(run.batch)[..., None], dist.get_rank())
    processor = LossPostProcessor(FullDistillationLoss(), teacher_weight=run.weight)
    megatron_forward_backward(run.model, run.batch | {FIELD: states}, processor, max_tokens=400, forward_only=True)
    row, token = t.scored(run.batch).nonzero()[-1].tolist()
    states[row, token, -1] *= (-1) ** dist.get_rank()
    refused(run, f"batches differ in field '{FIELD}', row {row}", run.batch | {FIELD: states})


@two_shards.add
def a_penalty_adds_only_the_teachers_product(run):
    def multiply_adds(loss_fn, **teacher):
        t.zero_gradients(run.model)
        with Watch() as watch:
            megatron_forward_backward(run.model, run.batch, LossPostProcessor(loss_fn, **teacher), micro_batch_size=8)
        return watch.multiply_adds

    extra = multiply_adds(penalised, teacher_weight=run.weight) - multiply_adds(rlcore.NLLLoss())
    assert extra == int(t.scored(run.batch).sum()) * run.weight.numel()


@two_shards.add
def a_head_that_turns_out_not_to_be_plain_is_refused(run):
    with mock.patch("rlcore._megatron.step._forward.can_defer_head", return_value=False):
        refused(run, "teacher_weight needs the fused head", kind=ValueError)


@two_shards.add
def the_weight_outlives_an_offload_and_gets_no_gradient(run):
    with torch.inference_mode():
        weight, batch = rlcore.head_weight(run.teacher), with_states(run.teacher, BATCH, max_tokens=400)
    view = run.teacher[-1].output_layer.weight.detach()[: len(weight)]
    rlcore.offload_after_refit(run.teacher, None)
    refused(run, "teacher_weight is offloaded", teacher_weight=view)
    processor = LossPostProcessor(FullDistillationLoss(), teacher_weight=weight.requires_grad_())
    assert_trains(run.model, batch, processor, run.wanted.reverse, max_tokens=400)
    assert weight.grad is None
    rlcore.prepare_for_lp_inference(run.teacher)


@two_shards.add
def the_states_are_not_copied_whole_or_widened(run):
    def loss_fn(scores, batch, totals):
        assert FIELD not in batch
        return penalised(scores, batch, totals)

    batch = trees.groups(1, 8, 30, 3)
    states = torch.ones(*batch["input_ids"].shape, 4096, dtype=torch.bfloat16)
    weight = torch.randn(t.VOCAB, 4096, generator=torch.Generator().manual_seed(0))[run.ids].bfloat16() / 64
    t.zero_gradients(run.model)
    with Watch() as watch:
        processor = LossPostProcessor(loss_fn, teacher_weight=weight)
        megatron_forward_backward(run.model, batch | {FIELD: states}, processor, max_tokens=400)
    assert watch.largest() < states.numel() / 2


@two_shards.add
def a_field_without_a_weight_is_the_losss_own(run):
    def loss_fn(scores, batch, totals):
        return scores.logprobs.sum(), {"width": rlcore.Max(batch[FIELD].shape[2]), "none": scores.teacher_kl is None}

    with pytest.warns(UserWarning, match="scores.teacher_kl will be None"):
        metrics = megatron_forward_backward(
            run.model, run.batch, LossPostProcessor(loss_fn), max_tokens=400, forward_only=True
        )
    assert metrics["width"] == 48 and metrics["none"]


# name: ranks, the student's family, layout, Megatron settings
LAYOUTS = {
    "tp2-cp2": (4, "qwen2", {"tp": 2, "cp": 2}, {}),
    "pp2-vpp2": (2, "llama", {"pp": 2, "vpp": 2}, {}),
    "moe-pp2-dp2-ep2": (4, "qwen3_moe", {"pp": 2, "ep": 2}, {}),
}


def run_checks(checks, tiny, ranks, family, layout, settings):
    """The teacher is wider than the student, and is tied unless the student is."""
    folders = tiny(family), tiny("qwen2" if family in ("llama", "qwen3") else "llama", hidden_size=48)
    return checks.run(ranks, set_up, *folders, layout, settings, expectations(*folders))


@pytest.fixture(scope="module")
def on_two_shards(tiny):
    return run_checks(two_shards, tiny, 2, "qwen3", {"tp": 2}, SP)


@pytest.mark.parametrize("check", two_shards)
def test_at_tp2_with_sp(on_two_shards, check):
    on_two_shards.assert_passed(check)


@pytest.fixture(scope="module", params=LAYOUTS)
def on_a_layout(tiny, request):
    return run_checks(everywhere, tiny, *LAYOUTS[request.param])


@pytest.mark.slow
@pytest.mark.parametrize("check", everywhere)
def test_on_other_layouts(on_a_layout, check):
    on_a_layout.assert_passed(check)


def own_teachers(folder):
    """A model's KL to itself is 0 only if the states and the weight are of the same moment."""
    model = start(folder, ddp=OVERLAP)
    optimizer, batch = t.make_optimizer(model), t.take(BATCH, t.own_rows(len(BATCH["input_ids"])))

    def kl(model, weight, context=None):
        with context or contextlib.nullcontext():
            read = with_states(model, batch, max_tokens=400)
        processor = LossPostProcessor(FullDistillationLoss(), teacher_weight=weight)
        return megatron_forward_backward(model, read, processor, max_tokens=400, forward_only=True)["loss"]

    before = rlcore.head_weight(model)
    t.train_step(model, optimizer, batch, max_tokens=400)
    assert abs(kl(model, rlcore.head_weight(model))) < 1e-6 and kl(model, before) > 1e-4

    adapted = rlcore.load_pretrained(folder)
    rlcore.add_lora(adapted, rank=2, alpha=8)
    adapted, weight = rlcore.wrap_ddp(adapted), rlcore.head_weight(adapted)
    assert abs(kl(adapted, weight, rlcore.without_lora(adapted))) < 1e-6
    t.train_step(adapted, t.make_optimizer(adapted), batch, max_tokens=400)
    assert kl(adapted, weight, rlcore.without_lora(adapted)) > 1e-4


@pytest.mark.slow
def test_a_model_in_training_and_the_base_of_an_adapter_can_teach(tiny):
    run_ranks(2, own_teachers, tiny("llama"))


def test_a_direction_that_contradicts_the_loss_is_refused():
    with pytest.raises(ValueError, match="kl_direction is 'forward', but the loss's is 'reverse'"):
        LossPostProcessor(FullDistillationLoss(), kl_direction="forward")


def test_a_subclass_may_have_a_teacher_weight_of_its_own():
    @dataclasses.dataclass
    class Mixed(LossPostProcessor):
        teacher_weight: float = 0.5
        kl_direction: str = "mixed"

    assert Mixed(rlcore.NLLLoss()).teacher_weight == 0.5
    with pytest.raises(TypeError, match="teacher_weight must be a Tensor"):
        LossPostProcessor(rlcore.NLLLoss(), teacher_weight=0.5)
