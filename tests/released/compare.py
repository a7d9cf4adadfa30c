"""Compares what rlcore gives today with what a release stored."""

import pytest
import torch


def assert_holds(current, stored, where=""):
    """They are equal, except that a dict may have gained keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert key in current, f"{where} has lost the key {key!r}"
            assert_holds(current[key], value, f"{where}[{key!r}]")
    elif isinstance(stored, list | tuple):
        assert len(current) == len(stored), f"{where} has {len(current)} items, not {len(stored)}"
        for index, pair in enumerate(zip(current, stored)):
            assert_holds(*pair, f"{where}[{index}]")
    elif isinstance(stored, torch.Tensor):
        assert current.dtype == stored.dtype and torch.equal(current, stored), f"{where} is {current}, not {stored}"
    else:
        wanted = pytest.approx(stored) if isinstance(stored, float) else stored
        assert current == wanted, f"{where} is {current!r}, not {stored!r}"


def assert_near(got, wanted):
    """For floats that another processor computed."""
    assert got == pytest.approx(wanted, abs=1e-4), f"{got} is not {wanted}"


def assert_same_rollouts(got, wanted):
    """In any order. Both are lists of `rollout_fields`."""
    assert len(got) == len(wanted) > 0
    by_id = {rollout["request_id"]: rollout for rollout in got}
    for rollout in wanted:
        found = by_id[rollout["request_id"]]
        assert found | {"logprobs": None} == rollout | {"logprobs": None}, f"{found} is not {rollout}"
        assert_near(found["logprobs"], rollout["logprobs"])
