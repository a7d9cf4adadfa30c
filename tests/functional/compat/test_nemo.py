"""NeMo RL's signatures, at TP2 x CP2 on a vocabulary of 20."""

import functools
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import rlcore
from rlcore.compat import nemo
from tests import reference
from tests.checks import Checks
from tests.ranks import run_ranks
from tests.tiny import zigzag
from tests.watch import GpuRules, Watch

# name: NeMo's top_k and top_p, and what they mean. Its temperature is never applied.
TRUNCATIONS = {
    "none": (None, 1.0, rlcore.Sampling()),
    "top_p_and_a_negative_top_k": (-1, 0.8, rlcore.Sampling(top_p=0.8)),
    "top_k_of_zero": (0, 1.0, rlcore.Sampling()),
    "top_k_and_top_p": (12, 0.9, rlcore.Sampling(top_k=12, top_p=0.9)),
}
PACKED_LENGTHS = [4, 8]
checks = Checks()


def start():
    from megatron.core import parallel_state

    rlcore.init_distributed(tp=2, cp=2)
    torch.manual_seed(0)
    tp = parallel_state.get_tensor_model_parallel_group()
    cp = parallel_state.get_context_parallel_group()
    return SimpleNamespace(tp=tp, cp=cp, start=10 * tp.rank(), end=10 * tp.rank() + 10)


def options_and_sampling(rank, truncation):
    top_k, top_p, sampling = TRUNCATIONS[truncation]
    params = SimpleNamespace(top_k=top_k, top_p=top_p, temperature=0.1)
    return {"cp_group": rank.cp, "chunk_size": 3, "sampling_params": params}, sampling


def assert_same_values_and_gradients(rank, logits, own_tokens, ours, plain):
    """`ours` takes this rank's tokens and columns of the logits, and `plain` all of them."""

    def shard(whole):
        return own_tokens(whole)[..., rank.start : rank.end]

    local = shard(logits).clone().requires_grad_()
    exact = logits.double().requires_grad_()
    got, wanted = ours(local), plain(exact)
    assert_close(got, wanted.float())

    upstream = [torch.randn(got.shape)]
    (gradient,) = reference.gradients([got / rank.cp.size()], upstream, local)
    (wanted_gradient,) = reference.gradients([wanted], upstream, exact)
    assert_close(gradient, shard(wanted_gradient).float())


@checks.each(TRUNCATIONS)
def padded_logprobs_match(rank, truncation):
    options, sampling = options_and_sampling(rank, truncation)
    target = torch.randint(20, (2, 10))

    def ours(local):
        return nemo.from_parallel_logits_to_logprobs(local, target, rank.start, rank.end, rank.tp, **options)

    def plain(logits):
        logprobs, _, _ = reference.scores(logits[:, :9], target[:, 1:, None], sampling=sampling)
        return logprobs[..., 0]

    own_tokens = functools.partial(zigzag, rank=rank.cp.rank(), dim=1)
    assert_same_values_and_gradients(rank, torch.randn(2, 12, 20), own_tokens, ours, plain)


def check_packed(rank, truncation, pre_rolled):
    options, sampling = options_and_sampling(rank, truncation)
    packed, edges = torch.randint(20, (1, 12)), torch.tensor([0, 4, 12])

    def own_tokens(whole):
        return torch.cat([zigzag(part, rank.cp.rank(), 1) for part in whole.split(PACKED_LENGTHS, 1)], 1)

    def ours(local):
        target = own_tokens(packed.roll(-1)) if pre_rolled else packed
        arguments = local, target, edges, 10, rank.start, rank.end, rank.tp
        return nemo.from_parallel_logits_to_logprobs_packed_sequences(
            *arguments, target_is_pre_rolled=pre_rolled, **options
        )

    def plain(logits):
        logprobs, _, _ = reference.scores(logits[0], packed.roll(-1).T, sampling=sampling)
        rows = [row[:-1] for row in logprobs[:, 0].split(PACKED_LENGTHS)]
        return torch.stack([torch.nn.functional.pad(row, (0, 9 - len(row))) for row in rows])

    assert_same_values_and_gradients(rank, torch.randn(1, 12, 20), own_tokens, ours, plain)


@checks.each(TRUNCATIONS)
def packed_logprobs_match(rank, truncation):
    check_packed(rank, truncation, pre_rolled=False)


@checks.each(TRUNCATIONS)
def packed_logprobs_of_pre_rolled_targets_match(rank, truncation):
    check_packed(rank, truncation, pre_rolled=True)


LAYOUTS = ["tp_and_cp", "tp", "cp", "whole"]


def check_layout(rank, layout, ours, plain):
    """`ours` takes this rank's part of logits for 10 tokens and the groups, and `plain` all. Both give a list."""
    groups = {}
    if "tp" in layout:
        groups |= {"vocab_parallel_rank": rank.tp.rank(), "vocab_parallel_group": rank.tp}
    if "cp" in layout:
        groups |= {"context_parallel_group": rank.cp}

    def shard(whole):
        whole = zigzag(whole, rank.cp.rank(), 1) if "cp" in layout else whole
        return whole[..., rank.start : rank.end] if "tp" in layout else whole

    logits = torch.randn(2, 12 if "cp" in layout else 10, 20)
    local, exact = shard(logits).clone().requires_grad_(), logits.double().requires_grad_()
    with GpuRules():
        got = ours(local, **groups)
    wanted = plain(exact[:, :9])
    assert_close(got, [x.float() for x in wanted])

    upstream = [torch.randn(x.shape) for x in got]
    (gradient,) = reference.gradients([x / (2 if "cp" in layout else 1) for x in got], upstream, local)
    assert_close(gradient, shard(reference.gradients(wanted, upstream, exact)[0]).float())


def check_next_token_logprobs(rank, layout, truncation):
    options, sampling = options_and_sampling(rank, truncation)
    del options["cp_group"]
    ids = torch.randint(20, (2, 10))

    def ours(local, **groups):
        return [nemo.get_next_token_logprobs_from_logits(ids, local, **groups, **options)]

    def plain(logits):
        logprobs, _, _ = reference.scores(logits, ids[:, 1:, None], sampling=sampling)
        return [logprobs[..., 0]]

    check_layout(rank, layout, ours, plain)


@checks.each(LAYOUTS)
def next_token_logprobs_match(rank, layout):
    for truncation in TRUNCATIONS:
        check_next_token_logprobs(rank, layout, truncation)


@checks.each(["native", "torch"])
def next_token_logprobs_make_no_float32_copy(rank, backend):
    logits, ids = torch.randn(2, 32, 4000).bfloat16().requires_grad_(), torch.randint(4000, (2, 32))
    sharded = {"vocab_parallel_rank": rank.tp.rank(), "vocab_parallel_group": rank.tp}
    truncated = {"sampling_params": SimpleNamespace(top_k=50, top_p=0.9)}
    on_backend = functools.partial(rlcore.token_logprobs, backend=backend)
    for options in ({}, sharded, sharded | truncated):
        with mock.patch.object(nemo, "token_logprobs", on_backend), Watch() as watch:
            nemo.get_next_token_logprobs_from_logits(ids, logits, chunk_size=4, **options).sum().backward()
        assert watch.largest(torch.float32) <= 4 * 4001  # a chunk, with the spare column of the torch back end


def check_distillation(rank, layout, zero_outside_topk, calculate_entropy):
    top_logits, top_ids = torch.randn(2, 10, 20).topk(3)
    has_entropy = zero_outside_topk and calculate_entropy

    def ours(local, **groups):
        student, teacher, third = nemo.get_distillation_topk_logprobs_from_logits(
            local, top_logits, top_ids, zero_outside_topk, calculate_entropy, **groups
        )
        assert_close(teacher, top_logits[:, :9].double().log_softmax(2).float())
        assert (third is not None) == has_entropy
        return [student, third] if has_entropy else [student]

    def plain(logits):
        if not zero_outside_topk:
            return [logits.gather(2, top_ids[:, :9]).log_softmax(2)]
        logprobs = logits.log_softmax(2)
        student = logprobs.gather(2, top_ids[:, :9])
        return [student, (logprobs.exp() * logprobs).sum(2)] if has_entropy else [student]

    check_layout(rank, layout, ours, plain)


@checks.each(LAYOUTS)
def distillation_logprobs_match(rank, layout):
    for flags in itertools.product([False, True], repeat=2):
        check_distillation(rank, layout, *flags)


@checks.each([0, 1, 2, -1])
def the_gather_undoes_the_slice_and_sums_gradients(rank, dim):
    whole, upstream = torch.randn(4, 8, 12), torch.randn(2, 4, 8, 12)
    own = nemo._get_tokens_on_this_cp_rank(whole, rank.cp.rank(), 2, dim).requires_grad_()
    assert torch.equal(own, zigzag(whole, rank.cp.rank(), dim))
    with GpuRules():
        gathered = nemo.allgather_cp_sharded_tensor(own, rank.cp, dim)
        gathered.backward(upstream[rank.cp.rank()])
    assert torch.equal(gathered, whole)
    assert_close(own.grad, zigzag(upstream.sum(0), rank.cp.rank(), dim))


@checks.add
def ids_can_be_gathered(rank):
    ids = torch.arange(16).view(2, 8)
    assert torch.equal(nemo.allgather_cp_sharded_tensor(zigzag(ids, rank.cp.rank(), 1), rank.cp), ids)


@checks.add
def dtensor_logits_are_refused_by_name(rank):
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    logits = DTensor.from_local(torch.randn(2, 4, 10), DeviceMesh.from_group(rank.tp, "cpu"), [Shard(2)])
    with pytest.raises(TypeError, match="next_token_logits is a DTensor"):
        nemo.get_next_token_logprobs_from_logits(torch.randint(20, (2, 4)), logits)
    with pytest.raises(TypeError, match="student_logits is a DTensor"):
        nemo.get_distillation_topk_logprobs_from_logits(logits, *torch.randn(2, 4, 20).topk(3), True, True)


@checks.add
def inference_only_keeps_no_graph(rank):
    local, target = torch.randn(2, 10, 10, requires_grad=True), torch.randint(20, (2, 10))
    logprobs = nemo.from_parallel_logits_to_logprobs(local, target, rank.start, rank.end, rank.tp, inference_only=True)
    assert not logprobs.requires_grad


@checks.add
def top_k_is_clamped_to_the_vocabulary(rank):
    whole = torch.randn(2, 10, 20)
    local = whole[..., rank.start : rank.end].requires_grad_()
    top = nemo.distributed_vocab_topk(local, 99, rank.tp, vocab_start_index=rank.start, vocab_end_index=rank.end)
    assert_close(top, tuple(whole.topk(20)))


@checks.add
def with_one_stage_a_broadcast_may_be_none(rank):
    assert nemo.broadcast_obj_from_pp_rank(None) is None


@pytest.fixture(scope="module")
def outcomes():
    return checks.run(4, start)


@pytest.mark.parametrize("check", checks)
def test_on_sharded_logits(outcomes, check):
    outcomes.assert_passed(check)


def test_the_slice_of_three_ranks_and_of_one():
    ids = torch.arange(12)[None]
    slices = [nemo._get_tokens_on_this_cp_rank(ids, rank, 3)[0].tolist() for rank in range(3)]
    assert slices == [[0, 1, 10, 11], [2, 3, 8, 9], [4, 5, 6, 7]]
    assert nemo._get_tokens_on_this_cp_rank(ids[:, :5], 0, 1).tolist() == [[0, 1, 2, 3, 4]]


@pytest.mark.parametrize(("length", "rank", "pattern"), [(10, 0, "multiple of 4"), (8, -1, "cp_rank")])
def test_a_slice_that_would_lose_tokens_is_refused(length, rank, pattern):
    with pytest.raises(ValueError, match=pattern):
        nemo._get_tokens_on_this_cp_rank(torch.zeros(1, length), rank, 2)


@pytest.mark.parametrize(("length", "k", "pattern"), [(4, 0, "k > 0"), (5, 2, "teacher_topk_indices has 5")])
def test_a_teacher_that_does_not_fit_is_refused(length, k, pattern):
    top = torch.randn(1, length, 8).topk(k)
    with pytest.raises(ValueError, match=pattern):
        nemo.get_distillation_topk_logprobs_from_logits(torch.randn(1, 4, 8), *top, True, False)


def broadcast_from_the_second_stage():
    rlcore.init_distributed(pp=2)
    return nemo.broadcast_obj_from_pp_rank({"a": 0} if dist.get_rank() else None)


def test_an_object_comes_from_the_stage_that_has_it():
    assert run_ranks(2, broadcast_from_the_second_stage) == [{"a": 0}] * 2
