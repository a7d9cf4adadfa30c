"""The memory, arithmetic and collectives that a training call takes."""

import itertools

import pytest
import torch

from rlcore import LossPostProcessor, NLLLoss, Sampling, megatron_forward_backward
from tests import tiny as t
from tests.functional.training import BATCH, start
from tests.ranks import run_ranks
from tests.watch import Watch

LARGE_VOCAB = 40000
CHUNK_SIZE = 8


def check_temporaries(folder):
    model = start(folder, dtype=torch.bfloat16)

    def train(cutting, **options):
        t.zero_gradients(model)
        with Watch() as watch:
            metrics = megatron_forward_backward(model, BATCH, LossPostProcessor(NLLLoss(), **options), **cutting)
        return metrics | t.whole_gradients(model), watch

    cuttings = [{"micro_batch_size": 6}, {"max_tokens": 80}]
    for cutting, sampling, fused in itertools.product(cuttings, [None, Sampling(top_p=0.9)], [False, True]):
        whole, _ = train(cutting, sampling=sampling, fused_head=fused)
        chunked, watch = train(cutting, sampling=sampling, fused_head=fused, chunk_size=CHUNK_SIZE)
        assert watch.largest(torch.float32) <= CHUNK_SIZE * LARGE_VOCAB
        t.assert_matches(whole, chunked, tolerance=0.01)


def test_chunk_size_bounds_float32_temporaries_in_training(tiny):
    run_ranks(1, check_temporaries, tiny(vocab_size=LARGE_VOCAB, num_hidden_layers=1))


def measure_long_row(folder):
    model = start(folder, {"cp": 2})
    batch = t.make_batch([2000, *[4] * 200])
    del batch["advantages"], batch["token_mask"]
    sizes = []

    def loss(scores, batch, totals):
        sizes.append(scores.mask.numel())
        return NLLLoss()(scores, batch, totals)

    with Watch() as watch:
        megatron_forward_backward(model, batch, LossPostProcessor(loss), max_tokens=2800)
    return {
        "positions_in_the_loss": sum(sizes),
        "largest_temporary": watch.largest(torch.float32),
        "gathers": sum("allgather" in name for name, _ in watch.collectives),
    }


@pytest.fixture(scope="module")
def long_row(tiny):
    """Each CP rank's costs for one row of 2000 tokens among 200 rows of 4."""
    return run_ranks(2, measure_long_row, tiny(num_hidden_layers=1))


def test_the_loss_does_not_see_short_rows_padded_to_a_long_one(long_row):
    assert max(costs["positions_in_the_loss"] for costs in long_row) <= 2 * 2800


def test_no_temporary_outgrows_a_ranks_logits(long_row):
    assert max(costs["largest_temporary"] for costs in long_row) <= 1400 * t.VOCAB


def test_gathers_do_not_grow_with_the_rows(long_row):
    # Per microbatch, one for the layer's keys and values and one for the results; the rest agree on the batch
    # and on the outcome.
    assert [costs["gathers"] for costs in long_row] == [2 + 4] * 2


def count_multiply_adds(folder, scored_tokens):
    model, counts = start(folder), []
    for tokens in scored_tokens:
        mask = torch.arange(12)[None] >= 12 - tokens
        batch = {"input_ids": torch.ones(1, 12, dtype=torch.int64), "token_mask": mask}
        with Watch() as watch:
            megatron_forward_backward(model, batch, LossPostProcessor(NLLLoss()))
        counts.append(watch.multiply_adds)
    return counts


def test_masked_tokens_cost_nothing_in_the_head(tiny):
    ((none, one, four),) = run_ranks(1, count_multiply_adds, tiny(), [0, 1, 4])
    per_token = 3 * 32 * t.VOCAB  # a GEMM for the logits and two for the gradients
    assert (one - none, four - none) == (per_token, 4 * per_token)
