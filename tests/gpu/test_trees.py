"""Prefix trees through Transformer Engine's layers, with rlcore's attention in place of its own."""

import contextlib
from unittest import mock

import pytest
import torch

import rlcore
from rlcore._attention import _varlen, why_runs_are_slow
from tests import tiny as t
from tests import trees
from tests.flash import flash_on_cpu
from tests.functional.settings import RECOMPUTE
from tests.gpu.cases import LOSS, TREE, Case, assert_as_accurate, cases, every_case, on_host, own_batch, references

CARRIED = trees.bushy_tree(3, rows=14)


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


def check_carried(run, checkpoint, case, **overrides):
    results = references(checkpoint(case.family), CARRIED)
    exact, rounded = (x["gradients"] | {"logprobs": x["tokens"]["logprobs"]} for x in results)
    for actual in run(case, carried_logprobs_and_gradients, overrides):
        assert_as_accurate(actual, exact, rounded)


def carried_logprobs_and_gradients(load, overrides):
    """By default, and with rows that are longer than the budget."""
    model, options = rlcore.wrap_ddp(load(**overrides)), {"max_tokens": 16, "report": True}
    scores = rlcore.megatron_forward_backward(model, CARRIED, rlcore.LogprobsPostProcessor(), **options)
    metrics = rlcore.megatron_forward_backward(model, own_batch(CARRIED), LOSS, **options)
    assert scores.pop("report").carried_tokens > 0 and metrics["report"].carried_tokens > 0
    return on_host(t.whole_gradients(model) | scores)


@cases("dense", "dense-tp2-sp", "dense-pp2", "moe-ep2")
def test_carried_prefixes_are_as_accurate_as_transformers(run, checkpoint, case):
    check_carried(run, checkpoint, case)


@cases("dense-pp2")
def test_so_are_carried_prefixes_under_recompute(run, checkpoint, case):
    check_carried(run, checkpoint, case, **RECOMPUTE)


def through_flash_attention(load):
    on_cpu = torch.distributed.get_backend() == "gloo"
    with (
        flash_on_cpu() if on_cpu else contextlib.nullcontext(),
        mock.patch.object(_varlen, "flash_backward", wraps=_varlen.flash_backward) as backward,
    ):
        results = carried_logprobs_and_gradients(load, RECOMPUTE)
    assert backward.called
    return results


def test_so_are_windows_and_sinks_in_the_varlen_call(run, checkpoint):
    results = references(checkpoint("gpt_oss"), CARRIED)
    exact, rounded = (x["gradients"] | {"logprobs": x["tokens"]["logprobs"]} for x in results)
    (actual,) = run(Case("gpt_oss"), through_flash_attention)
    assert_as_accurate(actual, exact, rounded)


def both_kinds():
    """Four samples that are mostly their prompt, and four that share two tokens."""
    parts = trees.groups(1, 4, 41, 9), trees.groups(1, 4, 3, 47, seed=1)
    parts[1]["input_ids"][:, 0] = 1
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def attention_by_setting(load):
    """For each setting, the computed tokens, the calls of Transformer Engine's attention, and why it did not share."""
    model = rlcore.wrap_ddp(load())
    attention = model[0].module.module.decoder.layers[0].self_attention
    kernel, found = type(attention.core_attention), {}

    def counting(self, *args, **options):
        calls.append(self is attention.core_attention)
        return forward(self, *args, **options)

    forward, counting.__module__ = kernel.forward, kernel.__module__
    for name, setting in {"default": None, "true": True, "false": False, "hooked": None}.items():
        calls = []
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(kernel, "forward", counting))
            if name == "hooked":
                stack.enter_context(attention.register_forward_pre_hook(lambda *_: None))
            options = {"max_tokens": 100, "share_prefixes": setting, "report": True}
            report = rlcore.megatron_forward_backward(model, both_kinds(), LOSS, **options)["report"]
        found[name] = report.computed_tokens, sum(calls), report.why_not_shared
    return found


@cases("dense")
@pytest.mark.needs_te
def test_the_default_takes_over_the_microbatches_where_that_pays(run, case):
    (found,) = run(case, attention_by_setting)
    assert found["default"][:2] == (40 + 4 * 9 + 4 * 49, 2) and "is faster" in found["default"][2]
    assert found["true"][1] == 0 and found["true"][0] < found["default"][0]
    assert found["false"][:2] == found["hooked"][:2] == (8 * 49, 4)
    assert "a hook" in found["hooked"][2]


def reasons(load):
    def reason(model, batch, max_tokens, **options):
        result = rlcore.megatron_forward_backward(model, batch, LOSS, max_tokens=max_tokens, report=True, **options)
        return result["report"].why_not_shared

    model, samples = rlcore.wrap_ddp(load()), trees.groups(1, 4, 41, 9)
    assert reason(model, t.make_batch([120, 9]), 32) is None
    assert "ready-cut" in reason(model, [t.take(samples, [row]) for row in range(4)], 50)
    with mock.patch.object(model[0].config, "deterministic_mode", True):
        assert "deterministic_mode" in reason(model, samples, 200)

    def without_flash_attention(_, dtype, head_size):
        assert (dtype, head_size) == (torch.bfloat16, model[0].config.kv_channels)
        return why_runs_are_slow(torch.device("meta"), dtype, head_size)

    with mock.patch("rlcore.train._sharing.why_runs_are_slow", without_flash_attention):
        assert "a call for each run" in reason(model, samples, 200)
        assert reason(model, samples, 200, share_prefixes=True) is None


@cases("dense")
@pytest.mark.needs_te
def test_the_report_blames_the_attention_only_where_it_is_the_cause(run, case):
    run(case, reasons)


def gradients_of_both_kinds(load):
    model = rlcore.wrap_ddp(load(**RECOMPUTE))
    rlcore.megatron_forward_backward(model, both_kinds(), LOSS, max_tokens=100)
    return on_host(t.whole_gradients(model))


@cases("dense-pp2")
def test_microbatches_of_both_kinds_are_recomputed_with_their_own_attention(run, checkpoint, case):
    exact, rounded = (x["gradients"] for x in references(checkpoint(case.family), both_kinds()))
    for actual in run(case, gradients_of_both_kinds):
        assert_as_accurate(actual, exact, rounded)
