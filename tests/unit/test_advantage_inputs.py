"""What `group_advantages`, `gae` and `whiten` take and refuse."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from rlcore import gae, group_advantages, whiten

REWARDS, VALUES, MASK = [1, 0, 0, 1], [[1, 2], [0, 3], [5, 1], [2, 2]], [[1, 1], [0, 1], [1, 0], [1, 1]]
FORMS = {
    "list": list,
    "tuple": tuple,
    "integer_array": np.array,
    "float32_array": lambda data: np.array(data, np.float32),
    "array_with_negative_strides": lambda data: np.array(data[::-1])[::-1],
    "object_array": lambda data: np.array(data, object),
    "list_of_arrays": lambda data: list(np.array(data)),
    "list_of_tensors": lambda data: list(torch.tensor(data, dtype=torch.float32, requires_grad=True)),
}
CALLS = {
    "group_advantages": lambda form: group_advantages(form(REWARDS), 2),
    "groups_as_rows": lambda form: group_advantages(form(VALUES), mask=form(MASK)),
    "gae": lambda form: gae(form(REWARDS), form(VALUES), form(MASK)),
    "gae_with_token_rewards": lambda form: gae(form(VALUES), form(VALUES), form(MASK)),
    "whiten": lambda form: whiten(form(VALUES), form(MASK)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("call", CALLS)
def test_lists_and_arrays_give_what_tensors_do(call, form):
    assert_close(CALLS[call](FORMS[form]), CALLS[call](torch.tensor))


def test_a_list_keeps_differences_that_float32_would_lose():
    assert group_advantages([1e9 + 1, 1e9 - 1], normalize=False).tolist() == [1, -1]


def test_a_float64_array_gives_float64():
    assert group_advantages(np.array([1.0, 0.0])).dtype == torch.float64


def test_a_rank_with_no_rows():
    assert group_advantages([], 4, mask=[]).shape == whiten([], []).shape == (0,)
    assert [x.shape for x in gae([], torch.zeros(0, 5), [])] == [(0, 5)] * 2
    assert [x.shape for x in gae([], [], [])] == [(0, 0)] * 2


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, None])
class TestAValueThatIsNotFinite:
    def test_it_is_refused_by_its_row(self, bad):
        rewards, values = [1, 0, 0.5, bad], [[1, 2], [0, 3], [bad, 1], [2, 2]]
        shown = "nan" if bad is None else bad
        calls = {
            f"rewards has {shown} at row 3;": [lambda: group_advantages(rewards, 2), lambda: gae(rewards, VALUES)],
            f"rewards has {shown} at row 2, column 0;": [lambda: group_advantages(values), lambda: gae(values, VALUES)],
            f"values has {shown} at row 2, column 0;": [lambda: gae(REWARDS, values), lambda: whiten(values, MASK)],
        }
        for message, failing in calls.items():
            for call in failing:
                with pytest.raises(ValueError, match=message):
                    call()

    def test_it_is_allowed_where_masked(self, bad):
        advantages = group_advantages([1, 0, 0.5, bad], mask=[True, True, True, False], normalize=False)
        assert advantages.tolist() == [0.5, -0.5, 0, 0]
        advantages, _ = gae([1, bad], [[0.25, bad], [bad, bad]], [[1, 0], [0, 0]])
        assert advantages.tolist() == [[0.75, 0], [0, 0]]
        assert whiten([1, bad, 3, 2], [1, 0, 1, 1]).tolist() == pytest.approx([-1, 0, 1, 0])


@pytest.mark.parametrize("rewards", [[[1, 0], [1]], ["right", "wrong"], {"reward": 1}, 1.0, None, iter([1, 0])])
def test_what_is_no_table_of_numbers_is_named(rewards):
    with pytest.raises(TypeError, match="rewards must be a tensor, an array or a rectangular list of numbers"):
        group_advantages(rewards)
