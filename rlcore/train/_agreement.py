"""Before the schedule starts, all ranks compare their input and agree on a plan, or all raise."""

from __future__ import annotations

import itertools
from collections import ChainMap
from dataclasses import dataclass, field
from typing import Any

from .._distributed import Settings, collectively, group_size
from .._megatron import ModelView
from .._megatron.step import experts_span_batches, microbatch_count, trainable_settings
from ..batching import (
    Alignment,
    MicrobatchLayout,
    PlannedMicrobatch,
    StepPlanner,
    TreeOptions,
    Work,
    fingerprint,
    same_batch,
)
from ..losses import Totals
from ._sharing import choose_work, common_savings
from ._teacher import TEACHER_FIELD, distinct_shards, shard_sample, teacher_settings
from ._totals import count_rows, sum_counts
from ._validation import Arguments, Call, check_call

_FP8_MULTIPLE = 16
_CUDA_WIDTH_MULTIPLE = 64


class RefusedCallError(ValueError):
    """All ranks have refused a call before it ran. The model and its gradients are as they were,
    so a framework can go on with a pass of its own.
    """


@dataclass(frozen=True, kw_only=True)
class Step:
    """A call that all ranks have accepted, and the plan that they agreed on."""

    call: Call
    work: Work
    alignment: Alignment
    microbatches: list[PlannedMicrobatch]  # all replicas have equally many
    without_graph: frozenset[int]  # the indices of those that need no backward through the layers
    why_not_shared: str | None  # the model or the call rules it out
    why_repeated: str | None  # the plan shares less than it might
    totals: Totals
    any_non_finite: bool  # on any replica
    # Those that a later chunk will need again.
    _layouts: dict[int, MicrobatchLayout] = field(default_factory=dict)

    def layout(self, index: int, chunk: Any) -> MicrobatchLayout:
        """A microbatch passes through this rank's chunks in their order, and is laid out for the
        first.
        """
        call, view = self.call, self.call.view
        work, members, carry = self.microbatches[index]
        layout = self._layouts.pop(index, None) or MicrobatchLayout(
            call.rows,
            work,
            members,
            packed=call.arguments.max_tokens is not None,
            alignment=self.alignment,
            cp_group=view.cp,
            device=view.device,
            carry=carry,
        )
        if chunk is not view.chunks[-1]:
            self._layouts[index] = layout
        return layout


def agree_on_step(view: ModelView, arguments: Arguments) -> Step:
    with collectively([view.dp]) as replicas:
        with collectively(view.replica) as ranks:
            # 1. Each rank checks its own arguments.
            call = check_call(view, arguments)

            # 2. The ranks of a replica compare their settings and their batches.
            step_settings = _step_settings(call)
            ranks.compare(_replica_settings(call))
            ranks.compare(step_settings)
            ranks.compare({"batch": _fingerprint(call)}, rule=same_batch)
            teacher = call.traits.teacher if view.is_last_stage else None
            ranks.compare(shard_sample(view, teacher), rule=distinct_shards)
            fields_by_rank = ranks.gather(call.traits.target_fields)  # one stage has the teacher
            savings_by_rank = ranks.gather(call.savings)
            # A stage may have no attention, and must pad as the others do.
            te_by_rank = ranks.gather(view.has_module("TEDotProductAttention"))
            settings_by_rank = ranks.gather(step_settings)  # each stage has some of its own
        # So that every rank of a replica words a disagreement between replicas alike.
        replicas.speak_for(ranks)

        # 3. Each of them makes the same plan.
        savings = common_savings(savings_by_rank)
        target_fields = list(dict.fromkeys(itertools.chain(*fields_by_rank)))
        work = choose_work(call.rows, savings, arguments.model_fields, target_fields)
        alignment = _alignment(view, any(te_by_rank))
        planner = StepPlanner(
            work,
            alignment,
            TreeOptions(
                savings.costs, call.training, savings.why_not_carried, savings.attention_is_optional
            ),
            micro_batch_size=arguments.micro_batch_size,
            max_tokens=arguments.max_tokens,
            rows_per_group=call.traits.rows_per_group,
            cuts=call.rows.cuts,
        )

        # 4. The replicas compare their settings, and tell each other what they have to do.
        replicas.compare(dict(ChainMap(*settings_by_rank)))
        fewest = replicas.gather(planner.fewest)
        first_passes = _first_passes(planner) if call.training else frozenset()
        # Replicas that exchange tokens for their experts do so in backward too. So one can go
        # without a graph only if all do.
        in_step = replicas.gather(first_passes) if experts_span_batches(view) else [first_passes]
        counts = replicas.gather(count_rows(call.rows))
        non_finite = replicas.gather(bool(call.non_finite))

    # 5. All take the same number of microbatches, and divide by the same totals.
    lockstep = group_size(view.pp) > 1 or experts_span_batches(view)
    microbatches = planner.cut(microbatch_count(view, max(fewest)), lockstep=lockstep)
    return Step(
        call=call,
        work=work,
        alignment=alignment,
        microbatches=microbatches,
        without_graph=frozenset.intersection(*in_step),
        why_not_shared=savings.why_not_shared,
        why_repeated=planner.why_repeated,
        totals=arguments.totals or sum_counts(counts),
        any_non_finite=any(non_finite),
    )


def _first_passes(planner: StepPlanner) -> frozenset[int]:
    carries = enumerate(microbatch.carry for microbatch in planner.carried)
    return frozenset(index for index, carry in carries if carry is not None and carry.keeps)


def _alignment(view: ModelView, has_te_attention: bool) -> Alignment:
    local_multiple = view.sequence_shards * (_FP8_MULTIPLE if view.config.fp8 else 1)
    # cuDNN builds a plan for each new width, which takes far longer than a few more columns.
    plans_per_width = view.device.type == "cuda" or has_te_attention
    return Alignment.of(
        group_size(view.cp), local_multiple, _CUDA_WIDTH_MULTIPLE if plans_per_width else 1
    )


def _step_settings(call: Call) -> Settings:
    """What must be the same on all ranks."""
    settings = {
        "post_processor": call.traits.name,
        "forward_only": not call.training,
        "sync_grads": bool(call.arguments.sync_grads),
        "totals": call.arguments.totals,
        "broadcast_results": bool(call.arguments.broadcast_results),
        "vocab_size": call.view.vocab_size,
        "softcap": call.traits.softcap,
    }
    return settings | trainable_settings(call.view) if call.training else settings


def _replica_settings(call: Call) -> Settings:
    """What must be the same within a replica."""
    view, arguments, traits = call.view, call.arguments, call.traits
    settings: Settings = {
        "micro_batch_size": arguments.micro_batch_size,
        "max_tokens": arguments.max_tokens,
        "share_prefixes": arguments.share_prefixes,
        "without_lora": view.weights.adapters_off,
        "rows_per_group": traits.rows_per_group,
        "cuts": call.rows.cuts,
        "model_fields": sorted(arguments.model_fields),
        "routes": None if call.rows.routes is None else str(arguments.routes),
        "record_routes": arguments.record_routes,
        "report": arguments.report,
        # These shape the head's collectives.
        "sampling": traits.sampling,
        "entropy": traits.entropy,
        "k": traits.k,
        "candidates": traits.candidates,
        "support": traits.support,
        "fused_head": traits.fused_head,
    }
    if view.is_last_stage:
        settings["the loss"] = traits.loss_name
        settings["untruncated"] = traits.untruncated
        settings["logits_dtype"] = traits.logits_dtype or view.config.params_dtype
        settings["rest_logprobs"] = traits.rest_logprobs
        settings |= teacher_settings(traits.teacher)
    return settings


def _fingerprint(call: Call) -> dict[str, Any]:
    if max(map(group_size, call.view.replica)) == 1:
        return {}
    with_lists = call.traits.reads_any_field or bool(call.arguments.model_fields)
    return fingerprint(
        call.rows, with_lists=with_lists, routes=call.arguments.routes, scored_only=[TEACHER_FIELD]
    )
