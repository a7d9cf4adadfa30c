"""Many tests report through `Checks`, so it must not lose a failure."""

import pytest
import torch.distributed as dist

from tests.checks import Checks


def passes(_):
    dist.barrier()


def fails_on_rank_one(_):
    if dist.get_rank() == 1:
        raise ArithmeticError("on purpose")
    dist.barrier()


def test_a_failure_on_one_rank_is_that_checks_alone():
    checks = Checks(before=passes, failing=fails_on_rank_one, after=passes)
    outcomes = checks.run(2, dist.get_rank)
    outcomes.assert_passed("before")
    outcomes.assert_passed("after")
    with pytest.raises(pytest.fail.Exception, match="on purpose"):
        outcomes.assert_passed("failing")


def test_a_failure_of_the_set_up_is_reported():
    with pytest.raises(pytest.fail.Exception, match=r"(?s)outside the checks.*on purpose"):
        Checks(check=passes).run(2, fails_on_rank_one, None)
