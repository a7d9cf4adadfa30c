"""What megatron_forward_backward takes, and that every rank raises the same error for what it does not."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import rlcore
from rlcore import LogprobsPostProcessor, megatron_forward_backward
from tests import tiny as t
from tests.checks import Checks
from tests.functional.training import BATCH, EXAMPLE, start
from tests.ranks import same_error

POLICY = rlcore.LossPostProcessor(rlcore.ClippedPolicyLoss(on_policy=True))

# Two replicas of two stages: ranks 0 and 2, and ranks 1 and 3.
checks = Checks()


def refused(model, kind, pattern, batch_of_rank_3=BATCH, processor=EXAMPLE, **options):
    batch = batch_of_rank_3 if dist.get_rank() == 3 else BATCH
    same_error(kind, pattern, lambda: megatron_forward_backward(model, batch, processor, **options))


def without(name):
    return {other: field for other, field in BATCH.items() if other != name}


def changed(name, index, value):
    field = BATCH[name].long().clone()
    field[index] = value
    return BATCH | {name: field}


def unwrapped(model):
    return [chunk.module for chunk in model]


@checks.add
def missing_ids_are_refused(model):
    refused(model, ValueError, "rank 3: the batch has no field 'input_ids'", without("input_ids"))


@checks.add
def a_refusal_before_any_pass_has_a_type_of_its_own(model):
    refused(model, rlcore.RefusedCallError, "rank 3: the batch has no field", without("input_ids"))
    malformed = rlcore.LossPostProcessor(lambda scores, batch, totals: (scores.logprobs, {}))
    with pytest.raises(TypeError, match="one element") as caught:
        megatron_forward_backward(model, BATCH, malformed)
    assert not isinstance(caught.value, rlcore.RefusedCallError)
    t.zero_gradients(model)


@checks.add
def float_ids_are_refused(model):
    batch = BATCH | {"input_ids": BATCH["input_ids"].float()}
    refused(model, TypeError, "rank 3: field 'input_ids' must hold integers", batch)


@checks.add
def an_id_outside_the_vocabulary_is_refused(model):
    batch = changed("input_ids", (2, 4), 101)
    refused(model, ValueError, "rank 3: field 'input_ids' has 101 at row 2, token 4", batch)


@checks.add
def a_length_past_the_width_is_refused(model):
    batch = changed("input_lengths", 1, 22)
    refused(model, ValueError, "rank 3: field 'input_lengths' has 22 at row 1", batch)


@checks.add
def a_mask_of_other_values_than_0_and_1_is_refused(model):
    batch = changed("token_mask", (5, 0), 2)
    refused(model, ValueError, "rank 3: field 'token_mask' has 2 at row 5", batch)


@checks.add
def a_mask_of_another_width_is_refused(model):
    batch = BATCH | {"token_mask": BATCH["token_mask"][:, 1:]}
    refused(model, ValueError, r"rank 3: field 'token_mask' must be \[6, 21\]", batch)


@checks.add
def a_field_with_too_few_rows_is_refused(model):
    batch = BATCH | {"advantages": BATCH["advantages"][1:]}
    refused(model, ValueError, "rank 3: field 'advantages' has 5 rows", batch)


@checks.add
def ids_that_differ_within_a_replica_are_refused(model):
    batch = changed("input_ids", (4, 1), 0)
    refused(model, ValueError, "ranks 1 and 3 .* field 'input_ids', row 4", batch)


@checks.add
def a_field_on_only_one_rank_of_a_replica_is_refused(model):
    batch = BATCH | {"extra": torch.zeros(6)}
    refused(model, ValueError, "ranks 1 and 3 .* only one has field 'extra'", batch)


@checks.add
def a_batch_without_a_field_of_the_loss_is_refused(model):
    refused(model, ValueError, "rank 3: the batch has no field 'advantages'", without("advantages"), POLICY)


@checks.add
def a_field_of_the_loss_with_another_shape_is_refused(model):
    batch = BATCH | {"advantages": torch.zeros(6, 20)}
    refused(model, ValueError, r"rank 3: field 'advantages' must be \[B\] or \[B, S\]", batch, POLICY)


@checks.add
def a_row_longer_than_max_tokens_is_refused_without_sharing(model):
    refused(model, ValueError, "rank 0: row 2 needs 20 tokens.*max_tokens=19", max_tokens=19, share_prefixes=False)


@checks.add
def a_micro_batch_size_that_differs_within_a_replica_is_refused(model):
    size = 2 if dist.get_rank() == 3 else 1
    refused(model, ValueError, "micro_batch_size is 1 on rank 1, but 2 on rank 3", micro_batch_size=size)


@checks.add
def forward_only_on_one_replica_is_refused(model):
    odd = dist.get_rank() % 2 == 1
    refused(model, ValueError, "forward_only is False on rank 0, but True on rank 1", forward_only=odd)


@checks.add
def a_loss_in_place_of_a_post_processor_is_refused(model):
    refused(model, TypeError, "post_processor must be", processor=t.example_loss)


@checks.add
def values_without_a_value_head_are_refused(model):
    refused(model, ValueError, "without a value head", processor=rlcore.ValuesPostProcessor())


@checks.add
def a_top_k_larger_than_the_vocabulary_is_refused(model):
    refused(model, ValueError, "k = 102", processor=rlcore.TopkLogitsPostProcessor(102))


@checks.add
def training_replicas_without_ddp_is_refused(model):
    refused(unwrapped(model), ValueError, "wrap_ddp")


@checks.add
def count_totals_refuses_a_bad_batch_too(model):
    batch = {} if dist.get_rank() == 3 else BATCH
    same_error(ValueError, "rank 3: .* no field", lambda: rlcore.count_totals([batch]))


@checks.add
def arrays_and_lists_score_like_tensors(model):
    arrays = {name: field.numpy() for name, field in BATCH.items()}
    arrays["input_ids"] = arrays["input_ids"].astype(np.int32)
    arrays["token_mask"] = arrays["token_mask"].astype(np.float16)
    arrays["notes"] = list("abcdef")
    scores = megatron_forward_backward(model, arrays, LogprobsPostProcessor())
    assert_close(scores, megatron_forward_backward(unwrapped(model), BATCH, LogprobsPostProcessor()))


@checks.add
def without_a_broadcast_only_the_last_stage_has_results(model):
    scores = megatron_forward_backward(model, BATCH, LogprobsPostProcessor(), broadcast_results=False)
    wanted = megatron_forward_backward(model, BATCH, LogprobsPostProcessor())
    assert_close(scores, wanted if dist.get_rank() >= 2 else {})


@pytest.fixture(scope="module")
def outcomes(tiny):
    return checks.run(4, start, tiny(), {"pp": 2})


@pytest.mark.parametrize("check", checks)
def test_on_two_replicas_of_two_stages(outcomes, check):
    outcomes.assert_passed(check)
