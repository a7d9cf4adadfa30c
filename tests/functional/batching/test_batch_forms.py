"""Batches as tokenizers and other frameworks make them."""

import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import rlcore
from rlcore import LogprobsPostProcessor, LossPostProcessor, megatron_forward_backward
from tests import tiny as t
from tests.checks import Checks
from tests.functional.training import BATCH, EXAMPLE, start
from tests.ranks import same_error

LENGTHS = BATCH["input_lengths"]
ATTENDED = (torch.arange(21) < LENGTHS[:, None]).long()
RIGHT_PADDED = {name: field for name, field in BATCH.items() if name != "input_lengths"} | {"attention_mask": ATTENDED}
PADDINGS = {"right": 0 * LENGTHS, "left": 21 - LENGTHS, "both": (21 - LENGTHS) // 2}
NLL = LossPostProcessor(rlcore.NLLLoss())
IDS = BATCH["input_ids"].clamp(min=0)

# Two replicas of two CP ranks.
checks = Checks()


def start_replicas(folder, wanted):
    return SimpleNamespace(model=start(folder, {"cp": 2}), wanted=wanted, own=t.own_rows(6))


def moved(fields, padding):
    return {name: torch.stack([row.roll(int(n), 0) for row, n in zip(x, padding)]) for name, x in fields.items()}


def assert_trains_as_wanted(run, batch, **cutting):
    t.zero_gradients(run.model)
    t.assert_matches(megatron_forward_backward(run.model, batch, EXAMPLE, **cutting), run.wanted["metrics"])
    t.assert_matches(t.whole_gradients(run.model), run.wanted["gradients"])


def warnings_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
        call()
    return [str(warning.message) for warning in caught if "rlcore" in warning.filename]


@checks.each(PADDINGS)
def padded_rows_score_in_the_callers_columns(run, side):
    batch = t.take(moved(RIGHT_PADDED, PADDINGS[side]), run.own)
    wanted = t.take(moved(run.wanted["tokens"], PADDINGS[side]), run.own)
    for cutting in ({"max_tokens": 64}, {"micro_batch_size": 2}):
        scores = megatron_forward_backward(run.model, batch, LogprobsPostProcessor(entropy=True), **cutting)
        scores |= megatron_forward_backward(run.model, batch, rlcore.TopkLogitsPostProcessor(3), **cutting)
        t.assert_matches(scores, wanted)


@checks.each(PADDINGS)
def the_loss_sees_padded_rows_aligned(run, side):
    batch = moved(RIGHT_PADDED, PADDINGS[side]) | {"input_lengths": LENGTHS}
    assert_trains_as_wanted(run, t.take(batch, run.own), max_tokens=64)


@checks.add
def ready_cut_left_padded_microbatches_train_alike(run):
    left = moved(RIGHT_PADDED, PADDINGS["left"])
    parts = [{name: x[row, -LENGTHS[row] - 1 :][None] for name, x in left.items()} for row in run.own]
    assert_trains_as_wanted(run, [*parts, {"input_ids": []}])


@checks.each(["with_a_mask", "without"])
def rows_without_padding_train_alike(run, form):
    fields = {name: x for name, x in RIGHT_PADDED.items() if name != "attention_mask" or form == "with_a_mask"}
    batch = {name: [x[row, : LENGTHS[row]].tolist() for row in run.own] for name, x in fields.items()}
    assert_trains_as_wanted(run, batch, max_tokens=64)


@checks.add
def empty_lists_are_a_replica_without_rows(run):
    batch = BATCH if dist.get_rank() < 2 else {name: [] for name in BATCH}
    assert_trains_as_wanted(run, batch, max_tokens=64)
    assert len(megatron_forward_backward(run.model, batch, LogprobsPostProcessor())["logprobs"]) == len(
        batch["input_ids"]
    )


def refused(run, pattern, batch):
    batch = batch if dist.get_rank() == 3 else BATCH
    same_error(ValueError, f"rank 3: {pattern}", lambda: megatron_forward_backward(run.model, batch, EXAMPLE))


@checks.add
def a_hole_in_the_attention_mask_is_refused(run):
    holed = ATTENDED.clone()
    holed[2, 7] = 0
    refused(run, "field 'attention_mask' has 0 at row 2, token 7", RIGHT_PADDED | {"attention_mask": holed})


@checks.add
def lengths_that_contradict_the_attention_mask_are_refused(run):
    refused(run, "field 'input_lengths' has 12 at row 0.*attention_mask", RIGHT_PADDED | {"input_lengths": LENGTHS - 1})


@checks.add
def an_error_names_the_callers_column(run):
    batch = moved(RIGHT_PADDED, PADDINGS["left"])
    batch["input_ids"][1, 18] = t.VOCAB
    refused(run, "field 'input_ids' has 101 at row 1, token 18", batch)


@checks.add
def positions_that_start_again_are_refused(run):
    positions = (torch.arange(21) % 9).expand(6, 21)
    refused(run, "field 'position_ids' has 0 at row 0, token 9", BATCH | {"position_ids": positions})


@checks.add
def positions_may_be_anything_in_the_padding(run):
    left = moved(RIGHT_PADDED, PADDINGS["both"])
    left["position_ids"] = (left["attention_mask"].cumsum(1) - 1).masked_fill(left["attention_mask"] == 0, 1)
    assert warnings_of(lambda: assert_trains_as_wanted(run, t.take(left, run.own))) == []


@checks.add
def positions_with_gaps_get_a_warning(run):
    batch = BATCH | {"position_ids": 2 * torch.arange(21).expand(6, 21)}
    (message,) = warnings_of(lambda: megatron_forward_backward(run.model, batch, NLL, max_tokens=128))
    assert "position_ids" in message


@checks.each(["loss_mask", "response_mask", "labels"])
def another_frameworks_mask_gets_one_warning_unless_declared(run, name):
    def declaring(scores, batch, totals):
        return rlcore.NLLLoss()(scores, batch, totals)

    declaring.required_fields = [name]
    batch = {"input_ids": IDS[:1], name: ATTENDED[:1]}
    assert warnings_of(lambda: megatron_forward_backward(run.model, batch, LossPostProcessor(declaring))) == []
    assert warnings_of(lambda: megatron_forward_backward(run.model, batch | {"token_mask": ATTENDED[:1]}, NLL)) == []
    (message,) = warnings_of(lambda: megatron_forward_backward(run.model, batch, NLL))
    assert name in message and "token_mask" in message


@checks.add
def per_token_lists_move_with_their_rows(run):
    def loss(scores, batch, totals):
        assert batch["words"] == [["a", "b", "-"]]
        return rlcore.NLLLoss()(scores, batch, totals)

    batch = {"input_ids": [[0, 4, 6]], "attention_mask": [[0, 1, 1]], "words": [["-", "a", "b"]], "shifted": [[0, 9]]}
    (message,) = warnings_of(lambda: megatron_forward_backward(run.model, batch, LossPostProcessor(loss)))
    assert "'shifted' is one column short" in message


@checks.add
def an_attention_mask_that_nothing_reads_gets_a_warning(run):
    batch = {"input_ids": IDS[:1], "attention_mask": ATTENDED[:1, None, None]}
    (message,) = warnings_of(lambda: megatron_forward_backward(run.model, batch, NLL))
    assert "'attention_mask' is ignored" in message


@pytest.fixture(scope="module")
def outcomes(tiny):
    return checks.run(4, start_replicas, tiny(), t.expected(tiny(), BATCH))


@pytest.mark.parametrize("check", checks)
def test_on_two_replicas(outcomes, check):
    outcomes.assert_passed(check)
