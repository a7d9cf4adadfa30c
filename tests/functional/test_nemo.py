"""NeMo RL's signatures, at TP2 x CP2 on a vocabulary of 20."""

import functools
from types import SimpleNamespace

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


def broadcast_from_the_second_stage():
    rlcore.init_distributed(pp=2)
    return nemo.broadcast_obj_from_pp_rank({"a": 0} if dist.get_rank() else None)


def test_an_object_comes_from_the_stage_that_has_it():
    assert run_ranks(2, broadcast_from_the_second_stage) == [{"a": 0}] * 2
