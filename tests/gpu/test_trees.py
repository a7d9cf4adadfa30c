"""Prefix trees through Transformer Engine's layers, with rlcore's attention in place of its own."""

import rlcore
from tests import tiny as t
from tests import trees
from tests.functional.settings import RECOMPUTE
from tests.functional.training import count
from tests.gpu.cases import LOSS, TREE, assert_as_accurate, cases, every_case, on_host, own_batch, references


def logprobs_and_gradients(load, overrides):
    model, options = rlcore.wrap_ddp(load(**overrides)), {"max_tokens": 48, "share_prefixes": True}
    scores = rlcore.megatron_forward_backward(model, TREE, rlcore.LogprobsPostProcessor(), **options)
    rlcore.megatron_forward_backward(model, own_batch(TREE), LOSS, **options)
    return on_host(t.whole_gradients(model) | scores)


def check_trees(run, checkpoint, case, **overrides):
    results = references(checkpoint(case.family), TREE)
    exact, rounded = (x["gradients"] | {"logprobs": x["tokens"]["logprobs"]} for x in results)
    for actual in run(case, logprobs_and_gradients, overrides):
        assert_as_accurate(actual, exact, rounded)


@every_case
def test_trees_are_as_accurate_as_transformers(run, checkpoint, case):
    check_trees(run, checkpoint, case)


@cases("dense-pp2")
def test_so_are_trees_under_recompute(run, checkpoint, case):
    check_trees(run, checkpoint, case, **RECOMPUTE)


def tokens_by_setting(load):
    model = rlcore.wrap_ddp(load())
    return [count(model, TREE, LOSS, share_prefixes=setting) for setting in (True, None)]


@cases("dense")
def test_only_true_takes_over_and_only_for_its_call(run, case):
    assert run(case, tokens_by_setting) == [[[trees.count_distinct(TREE)], [sum(map(len, trees.positions_of(TREE)))]]]
