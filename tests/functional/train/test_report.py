"""What a call tells of its work: the report, the profiler's ranges and the log."""

import contextlib
import logging
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rlcore
from rlcore import LogprobsPostProcessor, megatron_forward_backward
from tests import tiny as t
from tests import trees
from tests.checks import Checks
from tests.functional.training import EXAMPLE, start, tokens_seen
from tests.ranks import same_error

SAMPLES = trees.groups(1, 8, 41, 5)
one_rank, pipeline = Checks(), Checks()


def set_up(folder, layout):
    def load(**settings):
        return rlcore.wrap_ddp(rlcore.load_pretrained(folder, **settings))

    return SimpleNamespace(model=start(folder, layout), load=load, cp=layout.get("cp", 1))


def report_of(model, batch=SAMPLES, processor=EXAMPLE, **options):
    return megatron_forward_backward(model, batch, processor, report=True, **options)["report"]


@one_rank.add
@pipeline.add
def the_report_counts_what_the_layers_see(run):
    cuttings = [{"micro_batch_size": 5}, {"max_tokens": 100, "share_prefixes": False}, {"max_tokens": 1000}]
    batches = trees.bushy_tree(0), SAMPLES
    for index, cutting in enumerate([*cuttings, {"max_tokens": 48}, {"max_tokens": 20}]):
        batch = batches[index % 2]
        for processor in (EXAMPLE, LogprobsPostProcessor()):
            with tokens_seen(run.model) as seen:
                report = report_of(run.model, batch, processor, **cutting)
            assert isinstance(report, rlcore.StepReport)
            assert (report.tokens, report.distinct_tokens) == (
                batch["input_lengths"].sum(),
                trees.count_distinct(batch),
            )
            assert (report.computed_tokens, report.largest_microbatch) == (sum(seen) * run.cp, max(seen) * run.cp)
            assert report.microbatches == len(seen)
            assert (report.carried_tokens > 0) == (index > 2)
            assert (report.why_not_shared is None) == (index > 1)
            assert report.why_not_fused is None


@one_rank.add
def there_is_no_report_unless_it_is_asked_for(run):
    assert "report" not in megatron_forward_backward(run.model, SAMPLES, EXAMPLE, max_tokens=100)
    same_error(
        TypeError, "report must be a bool", lambda: megatron_forward_backward(run.model, SAMPLES, EXAMPLE, report=1)
    )
    loss = rlcore.LossPostProcessor(lambda scores, *_: (scores.logprobs.sum(), {"report": 1}))
    same_error(ValueError, "metric 'report'", lambda: report_of(run.model, processor=loss))


@one_rank.add
def an_empty_batch_has_a_report(run):
    report = report_of(run.model, t.take(SAMPLES, slice(0)), max_tokens=100)
    assert (report.tokens, report.distinct_tokens, report.microbatches, report.why_not_shared) == (0, 0, 1, None)


@one_rank.add
def prefixes_that_cannot_be_carried_are_explained_only_where_they_are_repeated(run):
    with mock.patch.object(run.model[0].config, "fine_grained_activation_offloading", True):
        assert "under fine_grained" in report_of(run.model, max_tokens=45).why_not_shared
    assert report_of(run.model, [SAMPLES], max_tokens=100).why_not_shared is None
    halves = [t.take(SAMPLES, rows) for rows in (slice(4), slice(4, 8))]
    assert "ready-cut" in report_of(run.model, halves, max_tokens=100).why_not_shared


@one_rank.add
def keys_without_room_are_explained(run):
    model, costs = run.model, rlcore.batching.CostModel(microbatch=0, pair=0, carried=1.5)
    with mock.patch("rlcore.train._sharing.estimate_costs", return_value=costs):
        assert "more memory than max_tokens" in report_of(model, max_tokens=45).why_not_shared
        assert report_of(model, max_tokens=70).why_not_shared is None


@one_rank.add
def inference_mode_leaves_the_head_fused(run):
    with torch.inference_mode():
        assert report_of(run.model, processor=LogprobsPostProcessor()).why_not_fused is None
    assert report_of(run.model).why_not_fused is None


@pipeline.add
def every_stage_hears_the_reasons_of_the_others(run):
    core = run.model[0].module
    with contextlib.ExitStack() as stack:
        if core.post_process:
            stack.enter_context(core.output_layer.register_forward_hook(lambda *_: None))
        else:
            stack.enter_context(mock.patch.dict(core._modules, dropout=torch.nn.Dropout(0.1)))
        report = report_of(run.model, max_tokens=100)
    assert "Dropout" in report.why_not_shared and "hooks" in report.why_not_fused
    unfused = report_of(run.model, processor=LogprobsPostProcessor(fused_head=False))
    assert "fused_head" in unfused.why_not_fused


@pipeline.add
def ranks_that_disagree_on_the_report_are_refused(run):
    def call():
        megatron_forward_backward(run.model, SAMPLES, EXAMPLE, report=dist.get_rank() == 0)

    same_error(ValueError, "report is True on rank 0", call)


@one_rank.add
def the_profiler_shows_the_phases(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        megatron_forward_backward(run.model, SAMPLES, EXAMPLE, max_tokens=60)
    counts = {event.key: event.count for event in profile.key_averages() if event.key.startswith("rlcore.")}
    wanted = {"plan": 1, "schedule": 1, "first_pass": 1, "forward": 2, "post_processor": 3, "results": 1}
    assert counts == {f"rlcore.{name}": count for name, count in wanted.items()}


@one_rank.add
def the_log_says_once_why_much_was_not_shared(run):
    handler, model = logging.Handler(), run.load(attention_dropout=0.1)
    handler.emit = mock.Mock()
    with mock.patch.object(logging.getLogger("rlcore"), "handlers", [handler]):
        megatron_forward_backward(model, trees.groups(1, 8, 5, 41), EXAMPLE, max_tokens=100)  # little to share
        unscored_ends = t.make_batch([40] * 4) | {"token_mask": (torch.arange(40) < 9).expand(4, -1)}
        megatron_forward_backward(model, unscored_ends, LogprobsPostProcessor(), micro_batch_size=4)
        megatron_forward_backward(model, SAMPLES, EXAMPLE, max_tokens=100, share_prefixes=False)
        megatron_forward_backward(run.model, SAMPLES, EXAMPLE, max_tokens=45)
        assert not handler.emit.called
        for _ in range(2):
            megatron_forward_backward(model, SAMPLES, EXAMPLE, max_tokens=100)
    ((record,),) = (call.args for call in handler.emit.call_args_list)
    assert record.levelno == logging.WARNING
    assert "78%" in record.getMessage() and "attention_dropout" in record.getMessage()


@pytest.fixture(scope="module")
def outcomes(tiny):
    return one_rank.run(1, set_up, tiny(), {})


@pytest.mark.parametrize("check", one_rank)
def test_on_one_rank(outcomes, check):
    outcomes.assert_passed(check)


@pytest.fixture(scope="module")
def pipeline_outcomes(tiny):
    return pipeline.run(4, set_up, tiny(), {"pp": 2, "cp": 2})


@pytest.mark.parametrize("check", pipeline)
def test_on_a_pipeline(pipeline_outcomes, check):
    pipeline_outcomes.assert_passed(check)
