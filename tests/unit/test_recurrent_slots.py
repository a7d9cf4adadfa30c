"""A gated delta net over a cache of states, against a loop over tokens in float64."""

import math
import random
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from rlcore._recurrence import Leg, RecurrentStates, SlotRuns, _step, recur_in_slots
from tests.delta_rule import convolution_and_rule

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in Triton's interpreter

KEY_HEADS, GROUP, KEY_SIZE, VALUE_SIZE, WIDTH, SLOTS = 2, 2, 6, 36, 4, 7
HEADS, CHANNELS = KEY_HEADS * GROUP, 2 * KEY_SIZE + GROUP * VALUE_SIZE


def check_pass(legs, order, padding=0, dtype=torch.float32, tolerance=1e-5, device="cpu"):
    """`order` is that of the legs' tokens."""
    torch.manual_seed(0)
    places = [sum(legs[other].length for other in order[: order.index(own)]) for own in range(len(legs))]
    tokens = sum(leg.length for leg in legs) + padding
    inputs, filters = torch.randn(tokens, KEY_HEADS, CHANNELS), torch.randn(KEY_HEADS, CHANNELS, WIDTH) / 2
    arguments = [inputs.to(dtype), -torch.rand(tokens, HEADS) / 4, torch.rand(tokens, HEADS), filters.to(dtype)]
    tails = torch.randn(SLOTS, WIDTH - 1, KEY_HEADS * CHANNELS).to(dtype)
    matrices = torch.randn(SLOTS, HEADS, KEY_SIZE, VALUE_SIZE)
    for slot in set(range(SLOTS)) - {leg.source for leg in legs}:
        tails[slot], matrices[slot] = math.nan, math.nan

    *exact, filters = (x.double() for x in arguments)
    states, wanted = list(zip(tails.double(), matrices.double())), torch.zeros(tokens, HEADS, VALUE_SIZE).double()
    for leg, first in zip(legs, places):
        state = map(torch.zeros_like, states[0]) if leg.source is None else states[leg.source]
        own = slice(first, first + leg.length)
        wanted[own], *states[leg.target] = convolution_and_rule(*(x[own] for x in exact), filters, KEY_SIZE, *state)

    cache, runs = RecurrentStates(tails.to(device), matrices.to(device)), SlotRuns(legs, places, torch.device(device))
    output = recur_in_slots(*(x.to(device) for x in arguments), cache, runs)
    assert output.dtype == dtype
    for ours, theirs in zip([output, *cache], [wanted, *map(torch.stack, zip(*states))]):
        assert_close(ours.cpu().double(), theirs, atol=tolerance, rtol=0, equal_nan=True)
    return runs


@pytest.mark.parametrize("seed", range(30))
def test_a_pass_equals_its_legs_one_after_another(seed):
    draw = random.Random(seed)
    legs = [
        Leg(draw.choice([1, 1, 1, 2, 19]), draw.choice([None, *range(SLOTS)]), draw.randrange(SLOTS))
        for _ in range(draw.choice([1, 3, 8]))
    ]
    check_pass(legs, draw.sample(range(len(legs)), len(legs)), padding=seed % 2)


# Sequences that go on where they are, and samples that leave their prompt's slot.
STEPS = [Leg(1, 0, 0), Leg(1, 1, 1), Leg(1, 2, 2), Leg(1, 3, 5), Leg(1, 3, 6), Leg(1, 3, 3)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
def test_single_tokens_need_no_prefill(monkeypatch, dtype, tolerance, device):
    monkeypatch.setattr(_step, "_BLOCK_BYTES", 2 * HEADS * KEY_SIZE * VALUE_SIZE * 4)
    assert check_pass(STEPS, range(len(STEPS)), 0, dtype, tolerance, device).prefill is None


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3)])
def test_the_triton_kernel_in_the_interpreter(dtype, tolerance):
    if torch.cuda.is_available():
        pytest.skip("the interpreter is off where there is a GPU")
    with mock.patch.object(_step, "_has_kernel", lambda _: True):
        check_pass(STEPS[2:], range(4), 1, dtype, tolerance)


def test_a_pass_of_padding_alone_changes_nothing():
    check_pass([], [], padding=2)
