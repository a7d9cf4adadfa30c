"""Megatron's own stack of hybrid layers, on the stand-in for Transformer Engine's kernels."""

import os

import pytest

from tests import hybrid
from tests.hybrid import Case
from tests.ranks import run_ranks

pytestmark = pytest.mark.te

GROUPED = (("moe_grouped_gemm", True),)
CASES = {
    "moe-tp2-sp-ep2": Case("*E*E", "te", 2, (("tp", 2), ("ep", 2)), GROUPED),
    "pp2": Case("*-*|-" if hybrid.IS_NEW else "*-*-", "te", 2, (("pp", 2),)),
    "cp2": Case("*-*-", "te", 2, (("cp", 2),)),
}


@pytest.fixture(scope="module", autouse=True)
def stand_in():
    if "RLCORE_TEST_TE" not in os.environ:
        pytest.fail("run these tests with make test-te")


@hybrid.each_check(CASES)
def test_megatrons_hybrid_stack(tiny, label, name):
    hybrid.outcomes_of(CASES[label], tiny).assert_passed(name)


def test_megatrons_hybrid_stack_resumes_from_a_checkpoint_and_from_the_host(tiny, tmp_path):
    case = Case("*E*E", "te", settings=GROUPED)
    run_ranks(1, hybrid.resume, case, hybrid.checkpoint(tiny, case.pattern), str(tmp_path / "saved"))
