"""Before the schedule starts, all ranks compare their input and agree on a plan, or all raise."""

from __future__ import annotations

from typing import Any, NamedTuple

from .._distributed import check_equal, gather_or_raise, group_size, own_rank, same_on_all_ranks
from .._megatron import (
    ModelView,
    adapters_are_off,
    experts_span_batches,
    microbatch_count,
    trainable_settings,
)
from ..batching import (
    Alignment,
    Fingerprint,
    MicrobatchLayout,
    Planner,
    Work,
    fingerprint,
    first_difference,
)
from ._savings import Savings, choose_work
from ._totals import Counts, count_rows, sum_counts
from ._validation import Arguments, CheckedInput, check_input

_FP8_MULTIPLE = 16
_CUDA_WIDTH_MULTIPLE = 64


class _Plan(NamedTuple):
    work: Work
    alignment: Alignment
    planner: Planner


class Step:
    """A call that all ranks have accepted, with the totals and the number of microbatches that they agreed on."""

    def __init__(
        self, view: ModelView, arguments: Arguments, checked: CheckedInput, plan: _Plan, replicas: list[_ReplicaReport]
    ) -> None:
        self.view, self.arguments = view, arguments
        self.traits, self.training, self.rows = checked.traits, checked.training, checked.rows
        self.holds_reduced_gradients, self.uses_runs = checked.holds_reduced_gradients, checked.savings.runs
        self.non_finite = checked.non_finite
        self.any_non_finite = any(replica.non_finite for replica in replicas)
        self.totals = arguments.totals or sum_counts(replica.counts for replica in replicas)
        self.count = microbatch_count(view, max(replica.fewest_microbatches for replica in replicas))
        self._plan = plan
        lockstep = group_size(view.pp) > 1 or experts_span_batches(view)
        self._members = plan.planner.cut(self.count, lockstep=lockstep)

    def layout(self, index: int) -> MicrobatchLayout:
        return MicrobatchLayout(
            self.rows,
            self._plan.work,
            self._members[index],
            packed=self.arguments.max_tokens is not None,
            alignment=self._plan.alignment,
            cp_group=self.view.cp,
            device=self.view.device,
        )


class _RankReport(NamedTuple):
    rank: int
    step_settings: dict[str, Any]  # must be the same on all ranks
    replica_settings: dict[str, Any]  # must be the same within a replica
    fingerprint: Fingerprint
    savings: Savings


class _ReplicaReport(NamedTuple):
    first_rank: int
    step_settings: dict[str, Any]
    fewest_microbatches: int
    counts: Counts
    non_finite: bool


def agree_on_step(view: ModelView, arguments: Arguments) -> Step:
    checked: CheckedInput
    plan: _Plan

    # 1. Each rank checks its own arguments.
    def check_rank() -> _RankReport:
        nonlocal checked
        checked = check_input(view, arguments)
        return _report(view, arguments, checked)

    # 2. The ranks of a replica compare their settings and batches, and each makes the same plan.
    def check_replica() -> _ReplicaReport:
        nonlocal plan
        reports = gather_or_raise(check_rank, view.replica)
        check_equal({report.rank: report.replica_settings for report in reports})
        check_equal({report.rank: report.step_settings for report in reports})
        if difference := first_difference({report.rank: report.fingerprint for report in reports}):
            raise same_on_all_ranks(ValueError(difference))
        first_rank = reports[0].rank
        try:
            plan = _make_plan(view, arguments, checked, [report.savings for report in reports])
        except (TypeError, ValueError) as error:
            raise same_on_all_ranks(type(error)(f"rank {first_rank}: {error}")) from None
        step_settings = {name: value for report in reports for name, value in report.step_settings.items()}
        counts, non_finite = count_rows(checked.rows), bool(checked.non_finite)
        return _ReplicaReport(first_rank, step_settings, plan.planner.fewest, counts, non_finite)

    # 3. The replicas compare their settings, add up their counts, and take the same number of microbatches.
    replicas = gather_or_raise(check_replica, [view.dp])
    check_equal({replica.first_rank: replica.step_settings for replica in replicas})
    return Step(view, arguments, checked, plan, replicas)


def _make_plan(view: ModelView, arguments: Arguments, checked: CheckedInput, savings: list[Savings]) -> _Plan:
    work = choose_work(checked.rows, savings, checked.traits, arguments.model_fields)
    alignment = _alignment(view)
    planner = Planner(
        work,
        alignment,
        micro_batch_size=arguments.micro_batch_size,
        max_tokens=arguments.max_tokens,
        rows_per_group=checked.traits.rows_per_group,
        cuts=checked.rows.cuts,
    )
    return _Plan(work, alignment, planner)


def _alignment(view: ModelView) -> Alignment:
    local_multiple = view.sequence_shards * (_FP8_MULTIPLE if view.config.fp8 else 1)
    # cuDNN builds a plan for each new width, which takes far longer than a few more columns.
    plans_per_width = view.device.type == "cuda" or view.has_module("TEDotProductAttention")
    return Alignment.of(group_size(view.cp), local_multiple, _CUDA_WIDTH_MULTIPLE if plans_per_width else 1)


def _report(view: ModelView, arguments: Arguments, checked: CheckedInput) -> _RankReport:
    traits = checked.traits
    step_settings = {
        "post_processor": traits.name,
        "forward_only": not checked.training,
        "sync_grads": bool(arguments.sync_grads),
        "totals": arguments.totals,
        "broadcast_results": bool(arguments.broadcast_results),
        "vocab_size": view.vocab_size,
        "softcap": traits.softcap,
    }
    if checked.training:
        step_settings |= trainable_settings(view)
    replica_settings: dict[str, Any] = {
        "micro_batch_size": arguments.micro_batch_size,
        "max_tokens": arguments.max_tokens,
        "share_prefixes": arguments.share_prefixes,
        "without_lora": adapters_are_off(view),
        "rows_per_group": traits.rows_per_group,
        "cuts": checked.rows.cuts,
        "model_fields": sorted(arguments.model_fields),
        "routes": None if checked.rows.routes is None else str(arguments.routes),
        "record_routes": arguments.record_routes,
        # These shape the head's collectives.
        "sampling": traits.sampling,
        "entropy": traits.entropy,
        "k": traits.k,
        "candidates": traits.candidates,
        "support": traits.support,
        "fused_head": traits.fused_head,
    }
    if view.is_last_stage:
        replica_settings["the loss"] = traits.loss_name
        replica_settings["untruncated"] = traits.untruncated
        replica_settings["logits_dtype"] = traits.logits_dtype or view.config.params_dtype
    has_peers = max(map(group_size, view.replica)) > 1
    with_lists = traits.reads_any_field or bool(arguments.model_fields)
    prints = fingerprint(checked.rows, with_lists=with_lists, routes=arguments.routes) if has_peers else {}
    return _RankReport(own_rank(), step_settings, replica_settings, prints, checked.savings)
