"""Tells the caller what a call computed, and why it did not do less."""

from __future__ import annotations

import dataclasses
import logging
from dataclasses import dataclass
from typing import NamedTuple

from .._distributed import gather_objects
from .._megatron.step import can_defer_head
from ..batching import Work, most_carried
from ._agreement import Step
from ._validation import Call

_logger = logging.getLogger("rlcore")
_logged_reasons: set[str] = set()
_WORTH_LOGGING = 0.25  # of the computed positions


class MicrobatchSize(NamedTuple):
    padded: int
    tokens: int


@dataclass(frozen=True, kw_only=True)
class StepReport:
    """What one call of `megatron_forward_backward` did on this replica."""

    tokens: int  # in the rows
    distinct_tokens: int  # the positions that have to be computed, as `distinct_tokens(batch)`
    # The positions that passed through the layers, padding and second passes included.
    computed_tokens: int
    carried_tokens: int  # the most positions that were held at once for later microbatches
    microbatches: int
    largest_microbatch: int  # in positions, padding included
    why_not_shared: str | None  # why prefixes that rows have in common were computed repeatedly
    why_not_fused: str | None  # why the head's logits were computed whole


def make_report(step: Step, sizes: list[MicrobatchSize]) -> StepReport:
    """A collective over the pipeline's stages."""
    call = step.call
    why_not_shared = step.why_not_shared
    if why_not_shared is None and _share_repeated(step, sizes):
        why_not_shared = step.why_repeated
    return StepReport(
        tokens=int(call.rows.lengths.sum()),
        distinct_tokens=_count(Work.shared(dataclasses.replace(call.rows, routes=None))),
        computed_tokens=sum(size.padded for size in sizes),
        carried_tokens=most_carried(step.microbatches, training=call.training),
        microbatches=len(sizes),
        largest_microbatch=max(size.padded for size in sizes),
        why_not_shared=why_not_shared,
        why_not_fused=gather_objects(_why_not_fused(call), [call.view.pp])[-1],
    )


def log_missed_sharing(step: Step, sizes: list[MicrobatchSize]) -> None:
    """Once in a process for each reason, and not if the caller has turned sharing off."""
    reason = step.why_not_shared or step.why_repeated
    if reason is None or reason in _logged_reasons or step.call.arguments.share_prefixes is False:
        return
    if not _logger.isEnabledFor(logging.WARNING):
        return
    if (share := _share_repeated(step, sizes)) >= _WORTH_LOGGING:
        _logged_reasons.add(reason)
        _logger.warning(
            "rlcore could have left out %.0f%% of this call's tokens by sharing prefixes, but %s",
            100 * share,
            reason,
        )


def _share_repeated(step: Step, sizes: list[MicrobatchSize]) -> float:
    """The share of the computed positions that repeat others. Second passes are no repeats."""
    computed = sum(size.tokens for size in sizes)
    if step.work.forest is None:
        work = Work.shared(step.call.rows)
        in_rows = int(work.lengths.sum())  # a row's unscored end repeats nothing
        return (in_rows - _count(work)) / max(1, computed)
    twice = 0
    if step.call.training:
        carries = filter(None, (microbatch.carry for microbatch in step.microbatches))
        twice = sum(carry.piece.length for carry in carries if carry.piece and carry.keeps)
    return (computed - twice - _count(step.work)) / max(1, computed)


def _count(work: Work) -> int:
    return work.count(range(len(work.lengths)))


def _why_not_fused(call: Call) -> str | None:
    """The last stage's answer counts."""
    view = call.view
    if view.has_value_head:
        return "the model has a value head, which needs no fusing"
    if not call.traits.fused_head:
        return f"{call.traits.name} does not have fused_head = True"
    if not getattr(view.cores[-1], "parallel_output", True):
        return "the model gathers its logits, since it has parallel_output=False"
    if not can_defer_head(view.chunks[-1]):
        return (
            "the model's logits are not a plain product, or hooks or code of its own may read them"
        )
    return None
