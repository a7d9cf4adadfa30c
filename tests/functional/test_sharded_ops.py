"""The ops over real tensor-parallel groups."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from rlcore import Sampling, VocabShard, linear_logprobs, token_logprobs, token_topk
from tests.op_cases import check_linear_case, check_token_case
from tests.ranks import run_ranks, same_error
from tests.watch import Watch


def check_properties(backend, count):
    for seed in range(1000, 1000 + count):
        check_token_case(seed, backend, dist.group.WORLD)
        check_linear_case(seed, backend, dist.group.WORLD)


@pytest.mark.parametrize(
    ("ranks", "backend", "count"), [(2, "native", 60), (3, "native", 40), (3, "torch", 20), (2, "triton", 6)]
)
def test_properties(ranks, backend, count):
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("the interpreter is off where there is a GPU")
    run_ranks(ranks, check_properties, backend, count)


def check_known_values():
    rank, shard = dist.get_rank(), VocabShard(dist.group.WORLD)
    for probabilities in ([0.5, 0.3, 0.15, 0.05], [0.5, 0.05, 0.15, 0.3]):  # survivors on one shard, and on both
        logits = torch.tensor([probabilities]).log().chunk(2, 1)[rank]
        for sampling in (Sampling(top_p=0.7), Sampling(top_k=2)):
            for scores in (
                token_logprobs(logits, torch.tensor([0]), shard=shard, sampling=sampling),
                linear_logprobs(torch.ones(1, 1), logits.T, torch.tensor([0]), shard=shard, sampling=sampling),
            ):
                assert scores.logprobs.item() == pytest.approx(-0.47, abs=1e-5)
                assert scores.untruncated_logprobs.item() == pytest.approx(math.log(0.5))

    padded = token_logprobs(torch.full((1, 4), -20.0), torch.tensor([4]), shard=VocabShard(dist.group.WORLD, 5))
    assert padded.logprobs.item() == pytest.approx(-1.60944, abs=1e-5)

    for reduce, gradient in ((True, 1.0), (False, 0.5)):
        hidden, weight = torch.zeros(1, 1, requires_grad=True), torch.tensor([[1.0 - 2 * rank]])
        linear_logprobs(hidden, weight, torch.tensor([0]), shard=shard, reduce_hidden_grad=reduce).logprobs.backward()
        assert hidden.grad.item() == gradient

    whole = torch.arange(14.0).view(2, 7).sin()
    uneven = VocabShard(dist.group.WORLD, start=2 * rank)
    assert_close(
        token_topk(whole.split([2, 5], 1)[rank], 6, shard=uneven).logprobs, whole.log_softmax(1).topk(6).values
    )
    assert_close(
        token_logprobs(whole, torch.tensor([0, 0])).logprobs, whole.log_softmax(1)[:, 0]
    )  # not the world group


def test_known_values():
    run_ranks(2, check_known_values)


def check_collectives():
    shard, targets = VocabShard(dist.group.WORLD), torch.arange(16)
    hidden, weight = torch.ones(16, 4, requires_grad=True), torch.randn(20000, 4, requires_grad=True)
    for sampling, rounds in ((None, 1), (Sampling(top_k=50), 2), (Sampling(top_p=0.95), 6)):
        for chunk_size in (None, 3):
            options = {"shard": shard, "sampling": sampling, "chunk_size": chunk_size, "entropy": True}
            for fused in (False, True):
                with Watch() as forward:
                    if fused:
                        scores = linear_logprobs(hidden, weight, targets, cache_bytes=0, **options)
                    else:
                        scores = token_logprobs(hidden @ weight.T, targets, **options)
                with Watch() as backward:
                    scores.entropy.sum().backward()
                assert (len(forward.collectives), len(backward.collectives)) == (rounds, int(fused))
                assert max(x.nbytes for _, tensors in forward.collectives for x in tensors) <= 16 * 2048


def test_collectives_are_few_and_small():
    run_ranks(2, check_collectives)


def check_disagreement():
    rank, shard, logits = dist.get_rank(), VocabShard(dist.group.WORLD), torch.zeros(2, 4)
    same_error(ValueError, "target 8", lambda: token_logprobs(logits, torch.tensor([0, 8]), shard=shard))
    same_error(ValueError, "different targets", lambda: token_logprobs(logits, torch.tensor([0, -rank]), shard=shard))
    mask, targets = torch.tensor([1, rank]), torch.tensor([0, 0])
    same_error(ValueError, "or masks", lambda: linear_logprobs(logits, torch.eye(4), targets, mask=mask, shard=shard))
    same_error(ValueError, "do not tile", lambda: token_logprobs(logits[:, rank:], targets, shard=shard))


def test_ranks_that_disagree_all_raise():
    run_ranks(2, check_disagreement)
