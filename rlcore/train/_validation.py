"""Everything before the schedule starts: all ranks check their input and agree on a plan, or all raise."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._checks import check_type
from .._distributed import check_equal, gather_or_raise, group_size, own_rank, same_on_all_ranks
from .._megatron import (
    ModelView,
    can_defer_head,
    check_model_fields,
    check_reducible,
    check_settings,
    holds_reduced_gradients,
    microbatch_count,
    trainable_settings,
)
from ..batching import (
    Alignment,
    Batch,
    Fingerprint,
    MicrobatchLayout,
    Planner,
    Rows,
    check_fields,
    check_ids,
    check_positions,
    find_non_finite,
    fingerprint,
    first_difference,
    read_batch,
    warn_of_foreign_masks,
)
from ..losses import Totals
from ._output import NEEDS_FUSED_HEAD
from ._processors import TopkLogitsPostProcessor
from ._totals import Counts, count_rows, sum_counts
from ._traits import ProcessorTraits, read_processor

_FP8_MULTIPLE = 16
_CUDA_WIDTH_MULTIPLE = 64


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """Those of `megatron_forward_backward`, not yet checked."""

    batch: Batch | Sequence[Batch]
    post_processor: Any
    micro_batch_size: int | None
    max_tokens: int | None
    forward_only: bool | None
    totals: Totals | None
    sync_grads: bool
    model_fields: Sequence[str]
    broadcast_results: bool


@dataclass(frozen=True)
class CheckedInput:
    """What one rank has made of its arguments."""

    traits: ProcessorTraits
    training: bool
    holds_reduced_gradients: bool
    rows: Rows
    non_finite: str | None  # names a NaN or an infinity that the loss may or may not read
    alignment: Alignment
    planner: Planner


class Step:
    """A call that all ranks have accepted, with the totals and the number of microbatches that they agreed on."""

    def __init__(
        self, view: ModelView, arguments: Arguments, checked: CheckedInput, totals: Totals, count: int, doubtful: bool
    ) -> None:
        self.view, self.arguments, self.totals, self.count = view, arguments, totals, count
        self.traits, self.training, self.rows = checked.traits, checked.training, checked.rows
        self.holds_reduced_gradients = checked.holds_reduced_gradients
        self.non_finite = checked.non_finite
        self.doubtful = doubtful  # some replica has `non_finite`
        self._alignment = checked.alignment
        self._members = checked.planner.cut(count)

    def layout(self, index: int) -> MicrobatchLayout:
        packed = self.arguments.max_tokens is not None
        members = self._members[index]
        return MicrobatchLayout(self.rows, members, packed, self._alignment, self.view.cp, self.view.device)


class _RankReport(NamedTuple):
    rank: int
    step_settings: dict[str, Any]  # must be the same on all ranks
    replica_settings: dict[str, Any]  # must be the same within a replica
    fingerprint: Fingerprint


class _ReplicaReport(NamedTuple):
    first_rank: int
    step_settings: dict[str, Any]
    fewest_microbatches: int
    counts: Counts
    non_finite: bool


def agree_on_step(view: ModelView, arguments: Arguments) -> Step:
    checked: CheckedInput

    # 1. Each rank checks its own arguments.
    def check_rank() -> _RankReport:
        nonlocal checked
        checked = _check_input(view, arguments)
        return _report(view, arguments, checked)

    # 2. The ranks of a replica compare their settings and batches.
    def check_replica() -> _ReplicaReport:
        reports = gather_or_raise(check_rank, view.replica)
        check_equal({report.rank: report.replica_settings for report in reports})
        check_equal({report.rank: report.step_settings for report in reports})
        step_settings = {name: value for report in reports for name, value in report.step_settings.items()}
        if difference := first_difference({report.rank: report.fingerprint for report in reports}):
            raise same_on_all_ranks(ValueError(difference))
        counts, doubtful = count_rows(checked.rows), bool(checked.non_finite)
        return _ReplicaReport(reports[0].rank, step_settings, checked.planner.fewest, counts, doubtful)

    # 3. The replicas compare their settings, add up their counts, and take the same number of microbatches.
    replicas = gather_or_raise(check_replica, [view.dp])
    check_equal({replica.first_rank: replica.step_settings for replica in replicas})
    totals = arguments.totals or sum_counts(replica.counts for replica in replicas)
    count = microbatch_count(view, max(replica.fewest_microbatches for replica in replicas))
    doubtful = any(replica.non_finite for replica in replicas)
    return Step(view, arguments, checked, totals, count, doubtful)


def _check_input(view: ModelView, arguments: Arguments) -> CheckedInput:
    traits = read_processor(arguments.post_processor)
    has_loss = traits.loss is not None
    training = has_loss if arguments.forward_only is None else not arguments.forward_only
    if training and not has_loss:
        raise ValueError(f"forward_only=False needs a loss, and {traits.name} has none")
    _check_head(view, arguments.post_processor, traits)
    check_type("totals", arguments.totals, Totals, optional=True)
    if isinstance(arguments.model_fields, str):
        raise TypeError(f"model_fields must be a list of names, such as [{arguments.model_fields!r}]")

    view.check_resident(training=training)
    check_settings(view, packed=arguments.max_tokens is not None, training=training)
    holds_reduced = training and holds_reduced_gradients(view)
    if training:
        check_reducible(view, arguments.sync_grads, holds_reduced)

    rows = read_batch(arguments.batch)
    _check_declared_fields(rows, traits)
    _check_model_fields(view, rows, arguments.model_fields, traits)
    non_finite = _check_finite(rows, traits) if has_loss else None
    check_ids(rows, view.vocab_size, traits.candidates, traits.candidate_vocab_size)
    alignment = _alignment(view)
    planner = Planner(
        rows.lengths,
        alignment,
        micro_batch_size=arguments.micro_batch_size,
        max_tokens=arguments.max_tokens,
        rows_per_group=traits.rows_per_group,
        cuts=rows.cuts,
    )
    return CheckedInput(traits, training, holds_reduced, rows, non_finite, alignment, planner)


def _check_head(view: ModelView, processor: Any, traits: ProcessorTraits) -> None:
    if isinstance(processor, TopkLogitsPostProcessor) and processor.k > view.vocab_size:
        raise ValueError(f"k = {processor.k} is more than the vocabulary of {view.vocab_size}")
    if not view.is_last_stage:
        return
    if traits.needs_value_head not in (None, view.has_value_head):
        kind = "with" if view.has_value_head else "without"
        raise ValueError(f"{traits.name} does not fit a model {kind} a value head")
    wider = traits.logits_dtype not in (None, view.config.params_dtype)
    if wider and not (traits.fused_head and can_defer_head(view.chunks[-1])):
        raise ValueError(NEEDS_FUSED_HEAD)


def _check_declared_fields(rows: Rows, traits: ProcessorTraits) -> None:
    present = {name: shapes for name, shapes in traits.optional_fields.items() if name in rows.fields}
    targets = {name: "BSK" if name == traits.candidates else "BS|BSK" for name in traits.target_fields}
    for fields in (traits.required_fields, present, targets):
        check_fields(rows, fields)


def _check_model_fields(view: ModelView, rows: Rows, names: Sequence[str], traits: ProcessorTraits) -> None:
    check_fields(rows, names)
    dimensions = {name: getattr(rows.fields.get(name), "ndim", None) for name in names}
    check_model_fields(view, dimensions, needs_logits=traits.needs_value_head is not None)
    declared = {*traits.required_fields, *traits.optional_fields, *traits.target_fields, *names}
    warn_of_foreign_masks(rows, declared)
    is_rotary = getattr(view.cores[0], "position_embedding_type", None) in ("rope", "yarn")
    check_positions(rows, model_reads_them="position_ids" in names and not is_rotary)


def _check_finite(rows: Rows, traits: ProcessorTraits) -> str | None:
    """Refuses what a built-in loss would take into the gradient. Returns a place that the user's own might read."""
    for name in (name for name in rows.fields if traits.reads_any_field or name in traits.required_fields):
        if found := find_non_finite(rows, name):
            if not traits.reads_any_field:
                raise ValueError(f"{found}, which is scored; mend it, or mask it with 'sample_mask' or 'token_mask'")
            return found
    return None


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
    }
    if checked.training:
        step_settings |= trainable_settings(view)
    replica_settings: dict[str, Any] = {
        "micro_batch_size": arguments.micro_batch_size,
        "max_tokens": arguments.max_tokens,
        "rows_per_group": traits.rows_per_group,
        "cuts": checked.rows.cuts,
        "model_fields": sorted(arguments.model_fields),
        # These shape the head's collectives.
        "sampling": traits.sampling,
        "entropy": traits.entropy,
        "k": traits.k,
        "candidates": traits.candidates,
        "fused_head": traits.fused_head,
    }
    if view.is_last_stage:
        replica_settings["the loss"] = traits.loss_name
        replica_settings["logits_dtype"] = traits.logits_dtype or view.config.params_dtype
    has_peers = max(map(group_size, view.replica)) > 1
    with_lists = traits.reads_any_field or bool(arguments.model_fields)
    prints = fingerprint(checked.rows, with_lists=with_lists) if has_peers else {}
    return _RankReport(own_rank(), step_settings, replica_settings, prints)
