"""The ops over real tensor-parallel groups."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from rlcore import Sampling, VocabShard, linear_kl, linear_logprobs, token_logprobs, token_topk
from rlcore.ops import sample_tokens
from tests import reference
from tests.kl_cases import check_kl_case, check_rest_case
from tests.op_cases import as_if_on_cuda, check_linear_case, check_token_case
from tests.ranks import run_ranks, same_error
from tests.watch import Watch


def check_properties(backend, count):
    for seed in range(1000, 1000 + count):
        check_token_case(seed, backend, dist.group.WORLD)
        check_linear_case(seed, backend, dist.group.WORLD)
    for seed in range(1000, 1000 + count // 2):
        check_kl_case(seed, backend, dist.group.WORLD)
        check_rest_case(seed, backend, dist.group.WORLD)


@pytest.mark.parametrize(
    ("ranks", "backend", "count"),
    [(2, "native", 60), (3, "native", 40), (3, "torch", 20), pytest.param(2, "triton", 6, marks=pytest.mark.slow)],
)
def test_properties(ranks, backend, count):
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("the interpreter is off where there is a GPU")
    run_ranks(ranks, check_properties, backend, count)


def on_two_ranks(check, *args):
    run_ranks(2, call_with_shard, check, *args)


def call_with_shard(check, *args):
    check(dist.get_rank(), VocabShard(dist.group.WORLD), *args)


def check_truncation(rank, shard):
    target = torch.tensor([0])
    # The kept tokens lie on one shard, then on both.
    for probabilities in ([0.5, 0.3, 0.15, 0.05], [0.5, 0.05, 0.15, 0.3]):
        logits = torch.tensor([probabilities]).log().chunk(2, 1)[rank]
        for sampling in (Sampling(top_p=0.7), Sampling(top_k=2)):
            for scores in (
                token_logprobs(logits, target, shard=shard, sampling=sampling),
                linear_logprobs(torch.ones(1, 1), logits.T, target, shard=shard, sampling=sampling),
            ):
                assert scores.logprobs.item() == pytest.approx(-0.47, abs=1e-5)
                assert scores.untruncated_logprobs.item() == pytest.approx(math.log(0.5))


def test_truncation_spans_the_shards():
    on_two_ranks(check_truncation)


def check_padding(rank, shard):
    padded = VocabShard(shard.group, vocab_size=5)
    scores = token_logprobs(torch.full((1, 4), -20.0), torch.tensor([4]), shard=padded)
    assert scores.logprobs.item() == pytest.approx(-1.60944, abs=1e-5)


def test_padding_has_no_probability():
    on_two_ranks(check_padding)


def check_hidden_gradient(rank, shard):
    weight, target = torch.tensor([[1.0 - 2 * rank]]), torch.tensor([0])
    for reduce, gradient in ((True, 1.0), (False, 0.5)):
        hidden = torch.zeros(1, 1, requires_grad=True)
        scores = linear_logprobs(hidden, weight, target, shard=shard, reduce_hidden_grad=reduce)
        scores.logprobs.backward()
        assert hidden.grad.item() == gradient


def test_the_hidden_gradient_is_summed_unless_declined():
    on_two_ranks(check_hidden_gradient)


def check_uneven_shards(rank, shard):
    whole = torch.arange(14.0).view(2, 7).sin()
    uneven = VocabShard(shard.group, start=2 * rank)
    top = token_topk(whole.split([2, 5], 1)[rank], 6, shard=uneven)
    assert_close(top.logprobs, whole.log_softmax(1).topk(6).values)


def test_shards_may_differ_in_width():
    on_two_ranks(check_uneven_shards)


def check_unsharded(rank, shard):
    whole = torch.arange(14.0).view(2, 7).sin()
    scores = token_logprobs(whole, torch.tensor([0, 0]))
    assert_close(scores.logprobs, whole.log_softmax(1)[:, 0])


def test_no_shard_does_not_mean_the_world_group():
    on_two_ranks(check_unsharded)


def check_collectives(rank, shard, sampling, rounds):
    hidden = torch.ones(16, 4, requires_grad=True)
    weight = torch.randn(20000, 4, requires_grad=True)
    targets = torch.arange(16)
    for chunk_size, fused in itertools.product((None, 3), (False, True)):
        options = {"shard": shard, "sampling": sampling, "chunk_size": chunk_size, "entropy": True}
        with Watch() as forward:
            if fused:
                scores = linear_logprobs(hidden, weight, targets, cache_bytes=0, **options)
            else:
                scores = token_logprobs(hidden @ weight.T, targets, **options)
        with Watch() as backward:
            scores.entropy.sum().backward()
        assert len(forward.collectives) == rounds
        assert len(backward.collectives) == int(fused)
        assert max(x.nbytes for _, tensors in forward.collectives for x in tensors) <= 16 * 2048


@pytest.mark.parametrize(
    ("sampling", "rounds"),
    [(None, 1), (Sampling(top_k=50), 1), (Sampling(top_k=50, top_p=0.9), 1), (Sampling(top_p=0.95), 6)],
)
def test_collectives_are_few_and_small(sampling, rounds):
    on_two_ranks(check_collectives, sampling, rounds)


def make_mistake(rank, shard, mistake):
    """Scores two tokens. All mistakes but "widths" concern only the second."""
    logits, targets = torch.zeros(2, 4), torch.tensor([0, 0])
    if mistake == "masks":
        return linear_logprobs(logits, torch.eye(4), targets, mask=torch.tensor([1, rank]), shard=shard)
    if mistake == "widths":
        return token_logprobs(logits[:, rank:], targets, shard=shard)
    if mistake in ("support", "empty", "kept id"):
        support = torch.tensor([[0, 1], {"support": [0, 1 + rank], "empty": [-1, -1], "kept id": [0, 8]}[mistake]])
        return linear_logprobs(logits, torch.eye(4), targets, support=support, shard=shard)
    targets[1] = {"range": 8, "targets": -rank}[mistake]
    return token_logprobs(logits, targets, shard=shard)


def check_same_error(rank, shard, mistake, pattern):
    same_error(ValueError, pattern, lambda: make_mistake(rank, shard, mistake))


@pytest.mark.parametrize(
    ("mistake", "pattern"),
    [
        ("range", "target 8"),
        ("targets", "different targets"),
        ("masks", "or masks"),
        ("widths", "do not tile"),
    ],
)
def test_ranks_that_disagree_all_raise(mistake, pattern):
    on_two_ranks(check_same_error, mistake, pattern)


def check_support(rank, shard):
    for mistake, pattern in (("support", "support or masks"), ("empty", "token 1 is empty"), ("kept id", "id 8")):
        check_same_error(rank, shard, mistake, pattern)
        with as_if_on_cuda():
            assert make_mistake(rank, shard, mistake).logprobs.isnan().tolist() == [False, True]

    hidden, weight = torch.ones(16, 4, requires_grad=True), torch.randn(100, 4, requires_grad=True)
    for untruncated in (False, True):
        options = {"support": torch.arange(0, 200, 10).expand(16, -1), "untruncated": untruncated, "entropy": True}
        with Watch() as forward:
            scores = linear_logprobs(hidden, weight, torch.arange(16) * 10, shard=shard, **options)
        with Watch() as backward:
            scores.logprobs.sum().backward()
        assert len(forward.collectives) == len(backward.collectives) == 1


def test_support_takes_one_collective_and_all_ranks_refuse_a_bad_one():
    on_two_ranks(check_support)


def check_teacher(rank, shard):
    hidden, weight = torch.ones(16, 4, requires_grad=True), torch.randn(5000, 4, requires_grad=True)
    teacher = {"teacher_hidden": torch.ones(16, 6), "teacher_weight": torch.randn(5000, 6), "shard": shard}
    for score in (
        lambda: linear_kl(hidden, weight, **teacher),
        lambda: linear_logprobs(hidden, weight, torch.arange(16), entropy=True, **teacher).teacher_kl,
    ):
        with Watch() as forward:
            kl = score()
        with Watch() as backward:
            kl.sum().backward()
        assert len(forward.collectives) == len(backward.collectives) == 1

    def with_different_masks():
        return linear_kl(hidden, weight, mask=torch.arange(16) >= rank, **teacher)

    same_error(ValueError, "masks", with_different_masks)
    with as_if_on_cuda():
        first, *others = with_different_masks().tolist()
    assert first == 0 if rank == 1 else math.isnan(first)
    assert_close(torch.tensor(others), kl[1:])


def test_a_teacher_takes_one_collective_and_masks_must_agree():
    on_two_ranks(check_teacher)


def check_ties_and_draws(rank, shard):
    torch.manual_seed(0)
    whole = torch.randint(-3, 3, (6, 600)).float()  # some hundred logits tie for the first place
    whole[1, :300] -= 1
    whole[2, 7] = whole[2, 400] = 8
    own, uniforms = whole.chunk(2, 1)[rank], torch.rand(6, dtype=torch.float64)
    for sampling in (None, Sampling(top_k=3), Sampling(top_k=120, top_p=0.9), Sampling(top_p=0.6)):
        wanted = reference.distribution(whole.double(), sampling)[1]
        for backend in ("native", "torch") if torch.cuda.is_available() else ("native", "torch", "triton"):
            ids, logprobs = sample_tokens(own, uniforms, shard, sampling, backend)
            assert torch.equal(ids, torch.searchsorted(wanted.exp().cumsum(1), 1 - uniforms[:, None])[:, 0])
            assert_close(logprobs, wanted.gather(1, ids[:, None])[:, 0].float())


def test_ties_and_draws_span_the_shards():
    on_two_ranks(check_ties_and_draws)


def check_nan_instead_of_error(rank, shard):
    for mistake in ("range", "targets", "masks"):
        with as_if_on_cuda():
            first, second = make_mistake(rank, shard, mistake).logprobs.tolist()
        assert first == pytest.approx(-math.log(8))
        masked_here = mistake == "masks" and rank == 0
        assert second == 0 if masked_here else math.isnan(second), mistake


def test_ranks_that_disagree_score_nan_as_if_on_cuda():
    on_two_ranks(check_nan_instead_of_error)


def check_properties_on_gpus():
    with torch.device("cuda"):
        check_properties("triton", 40)


@pytest.mark.gpu
def test_properties_over_nccl():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    run_ranks(2, check_properties_on_gpus, backend="nccl", timeout=280)
