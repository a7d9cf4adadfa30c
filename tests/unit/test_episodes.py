"""`rollouts_to_batch`, against batches written out by hand."""

import dataclasses

import numpy as np
import pytest
import torch

from rlcore import Rollout, rollouts_to_batch


def turn(prompt, tokens, **recorded):
    logprobs = -torch.tensor(tokens, dtype=torch.float32) / 8
    return Rollout(0, prompt, tokens, logprobs, [0] * len(tokens), "stop" if tokens else "abort", **recorded)


def routes(*experts):
    """One layer, and one expert for each position."""
    return torch.tensor(experts, dtype=torch.int16).view(-1, 1, 1)


def as_lists(batch):
    return {name: field.tolist() for name, field in batch.items()}


FIRST = turn([1, 2], [3], kept_ids=torch.tensor([[3, 9]]), routed_experts=routes(10, -1))
SECOND = turn(
    [1, 2, 3, 4], [5, 6], kept_ids=torch.tensor([[5, -1, -1], [6, 7, 8]]), routed_experts=routes(*range(20, 25))
)
SINGLE = turn([7], [8], kept_ids=torch.tensor([[8]]), routed_experts=routes(30))
NO_SET = [-1, -1, -1]
WANTED = {
    "input_ids": [[1, 2, 3, 4, 5, 6], [7, 8, 0, 0, 0, 0]],
    "input_lengths": [6, 2],
    "token_mask": [[0, 0, 1, 0, 1, 1], [0, 1, 0, 0, 0, 0]],
    "sampler_logprobs": [[0, 0, -3 / 8, 0, -5 / 8, -6 / 8], [0, -1, 0, 0, 0, 0]],
    "kept_ids": [[NO_SET, NO_SET, [3, 9, -1], NO_SET, [5, -1, -1], [6, 7, 8]], [NO_SET, [8, -1, -1], *[NO_SET] * 4]],
    "routed_experts": [routes(10, 21, 22, 23, 24, -1).tolist(), routes(30, -1, -1, -1, -1, -1).tolist()],
}
DTYPES = [torch.int64, torch.int64, torch.bool, torch.float32, torch.int32, torch.int16]


def test_an_episode_is_one_row_with_the_earliest_routes():
    batch = rollouts_to_batch([[FIRST, SECOND], SINGLE])
    assert as_lists(batch) == WANTED
    assert [field.dtype for field in batch.values()] == DTYPES


def test_routes_may_include_the_last_token():
    def with_last(rollout):
        return dataclasses.replace(rollout, routed_experts=torch.cat([rollout.routed_experts, routes(99)]))

    assert as_lists(rollouts_to_batch([[with_last(FIRST), with_last(SECOND)], with_last(SINGLE)])) == WANTED


def test_generators_work_at_both_levels():
    assert as_lists(rollouts_to_batch(iter([iter([FIRST, SECOND]), (SINGLE,)]))) == WANTED


FORMS = {
    "lists": (lambda ids: ids, torch.Tensor.tolist),
    "numpy": (lambda ids: np.array(ids, np.uint64), lambda logprobs: logprobs.double().numpy()),
    "torch": (lambda ids: torch.tensor(ids, dtype=torch.uint16), lambda logprobs: logprobs.bfloat16().requires_grad_()),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_engines_types_give_the_same_batch(form):
    integers, floats = FORMS[form]
    other = Rollout(
        0,
        integers([1, 2, 3, 4]),
        integers([5, 6]),
        floats(SECOND.logprobs),
        [0, 0],
        "stop",
        kept_ids=[integers([5]), integers([6, 7, 8])],
        routed_experts=integers(SECOND.routed_experts.tolist()),
    )
    batch = rollouts_to_batch([[FIRST, other], SINGLE])
    assert as_lists(batch) == WANTED
    assert [field.dtype for field in batch.values()] == DTYPES


def test_no_episodes_give_no_rows():
    shapes = {name: list(field.shape) for name, field in rollouts_to_batch([]).items()}
    assert shapes == {"input_ids": [0, 0], "input_lengths": [0], "token_mask": [0, 0], "sampler_logprobs": [0, 0]}


@pytest.mark.parametrize(
    "recorded",
    [
        {},
        {"kept_ids": [], "routed_experts": []},
        {"kept_ids": torch.zeros(0, 0, dtype=torch.int32), "routed_experts": routes()},
        {"routed_experts": torch.zeros(0, 0, 0, dtype=torch.int16)},
        {"routed_experts": routes(-1)},
    ],
)
def test_a_rollout_aborted_before_any_token_is_a_row_with_nothing_scored(recorded):
    batch = rollouts_to_batch([turn([4, 5], [], **recorded), SINGLE])
    assert batch["input_ids"].tolist() == [[4, 5], [7, 8]]
    assert batch["token_mask"].tolist() == [[0, 0], [0, 1]]
    assert batch["kept_ids"].tolist() == [[[-1], [-1]], [[-1], [8]]]
    assert batch["routed_experts"].flatten(1).tolist() == [[-1, -1], [30, -1]]


def changed(**fields):
    return [dataclasses.replace(SINGLE, **fields)]


REFUSALS = {
    "episode 1, turn 1 does not extend .* token 1 of its prompt is 9, and was 2.*chat template.*its own episode": [
        turn([1], [2]),
        [turn([1, 2], [3]), turn([1, 9, 3], [4])],
    ],
    "episode 0, turn 1 does not extend .* ends before token 2, which was 3": [[turn([1, 2], [3]), turn([1, 2], [3])]],
    "episode 0 has kept_ids, but episode 1 has none": [SINGLE, *changed(kept_ids=None)],
    "episode 1 has routed_experts, but episode 0 has none": [*changed(routed_experts=None), SINGLE],
    r"\[1, 1\] in episode 0, but \[1, 2\] in episode 1": [SINGLE, *changed(routed_experts=[[[1, 2]]])],
    r"episode 0: routed_experts must be \[1, layers, k\]": changed(routed_experts=routes(1, 2, 3)),
    "routed_experts has 65535": changed(routed_experts=np.full((1, 1, 1), 65535, np.uint16)),
    "kept_ids has 2 sets for 1 tokens": changed(kept_ids=[[1], [2]]),
    r"logprobs must be \[1\]": changed(logprobs=[0.0, 0.0]),
    "logprobs must hold numbers": changed(logprobs=None),
    "token_ids must hold integers": changed(token_ids=[8.0]),
    "must have one dimension": changed(prompt_ids=[[7]]),
    "episode 0 has no turn": [[]],
    "episode 0, turn 0 must be a Rollout, not list": [[[SINGLE]]],
    "episode 0 must be a Rollout or a list": [None],
    "episodes must be a list": SINGLE,
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_episodes_are_refused_by_name(message):
    with pytest.raises((TypeError, ValueError), match=message):
        rollouts_to_batch(REFUSALS[message])
