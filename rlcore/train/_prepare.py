"""Everything before the schedule starts: all ranks check their input and agree on a plan, or all raise."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._checks import check_type
from .._collectives import group_size
from ..batching._fingerprint import fingerprint, first_difference
from ..batching._placement import Placement
from ..batching._plan import Alignment, Plan
from ..batching._rows import Batch, Rows, check_fields, check_ids, read_batch
from ..losses import Totals
from ..ops import Sampling
from ..parallel._agreement import agree, own_rank, shared
from ._fusion import can_defer
from ._gradients import check_reducible, holds_reduced_gradients
from ._model import ModelView
from ._output import NEEDS_FUSED_HEAD
from ._processors import TopkLogitsPostProcessor
from ._settings import check_settings, microbatch_count
from ._totals import count_rows, sum_counts


@dataclass(frozen=True)
class Request:
    """The caller's arguments."""

    batch: Batch | Sequence[Batch]
    post_processor: Any
    micro_batch_size: int | None
    max_tokens: int | None
    forward_only: bool | None
    totals: Totals | None
    sync_grads: bool
    model_fields: Sequence[str]
    broadcast_results: bool

    @property
    def has_loss(self) -> bool:
        return hasattr(self.post_processor, "loss")

    @property
    def training(self) -> bool:
        return self.has_loss if self.forward_only is None else not self.forward_only

    def declared(self, name: str, default: Any) -> Any:
        return getattr(self.post_processor, name, default)


class Job:
    """A request that all ranks have accepted."""

    rows: Rows
    holds_reduced: bool

    def __init__(self, view: ModelView, request: Request) -> None:
        self.view, self.request = view, request
        self._alignment = Alignment.of(group_size(view.cp), view.sequence_shards * (16 if view.config.fp8 else 1))
        replicas = agree(self._check_replica, [view.dp])
        _check_equal([(rank, settings) for rank, settings, _, _ in replicas])
        self.totals = request.totals or sum_counts(counts for *_, counts in replicas)
        self._members = self._plan.cut(microbatch_count(view, max(fewest for _, _, fewest, _ in replicas)))

    def __len__(self) -> int:
        return len(self._members)

    def placement(self, index: int) -> Placement:
        packed = self.request.max_tokens is not None
        return Placement(self.rows, self._members[index], packed, self._alignment, self.view.cp, self.view.device)

    def _check_replica(self) -> tuple[int, dict[str, Any], int, tuple[int, int]]:
        view = self.view
        ranks = agree(self._check_rank, view.replica)
        _check_equal([(rank, step | cutting) for rank, step, cutting, _ in ranks])
        if difference := first_difference([(rank, prints) for rank, _, _, prints in ranks]):
            raise shared(ValueError(difference))
        return ranks[0][0], ranks[0][1], self._plan.fewest, count_rows(self.rows)

    def _check_rank(self) -> tuple[int, dict[str, Any], dict[str, Any], Any]:
        view, request = self.view, self.request
        _check_post_processor(view, request)
        check_type("totals", request.totals, Totals, optional=True)
        if isinstance(request.model_fields, str):
            raise TypeError(f"model_fields must be a list of names, such as [{request.model_fields!r}]")
        view.check_resident(training=request.training)
        check_settings(view, packed=request.max_tokens is not None, training=request.training)
        self.holds_reduced = request.training and holds_reduced_gradients(view)
        if request.training:
            check_reducible(view, request.sync_grads, self.holds_reduced)

        rows = self.rows = read_batch(request.batch)
        candidates, optional = request.declared("candidates", None), request.declared("optional_fields", {})
        check_fields(rows, request.declared("required_fields", ()))
        check_fields(rows, {name: shapes for name, shapes in optional.items() if name in rows.fields})
        check_fields(
            rows, {name: "BSK" if name == candidates else "BS|BSK" for name in request.declared("target_fields", ())}
        )
        check_fields(rows, request.model_fields)
        check_ids(rows, view.vocab_size, candidates)
        cutting = {
            "micro_batch_size": request.micro_batch_size,
            "max_tokens": request.max_tokens,
            "rows_per_group": request.declared("rows_per_group", 1),
            "cuts": rows.cuts,
        }
        self._plan = Plan(rows.lengths, self._alignment, **cutting)
        step = {
            "post_processor": type(request.post_processor).__name__,
            "forward_only": not request.training,
            "sync_grads": bool(request.sync_grads),
            "totals": request.totals,
            "broadcast_results": bool(request.broadcast_results),
        }
        for name in ("sampling", "entropy", "k", "candidates", "fused_head"):  # these shape the head's collectives
            if isinstance(value := request.declared(name, None), Sampling | int | str | None):
                cutting[name] = value
        replicated = max(map(group_size, view.replica)) > 1
        return own_rank(), step, cutting, fingerprint(rows) if replicated else {}


def _check_post_processor(view: ModelView, request: Request) -> None:
    processor = request.post_processor
    name = type(processor).__name__
    if isinstance(processor, type) or not hasattr(processor, "token_outputs"):
        raise TypeError(
            f"post_processor must be an object with token_outputs, such as LossPostProcessor(...), not {processor!r}"
        )
    if request.training and not request.has_loss:
        raise ValueError(f"forward_only=False needs a loss, and {name} has none")
    if view.is_last_stage and request.declared("_wants_value_head", view.has_value_head) != view.has_value_head:
        raise ValueError(f"{name} does not fit a model {'with' if view.has_value_head else 'without'} a value head")
    wider = request.declared("logits_dtype", None) not in (None, view.config.params_dtype)
    if wider and view.is_last_stage and not (request.declared("fused_head", False) and can_defer(view.chunks[-1])):
        raise ValueError(NEEDS_FUSED_HEAD)
    if isinstance(processor, TopkLogitsPostProcessor) and processor.k > view.vocab_size:
        raise ValueError(f"k = {processor.k} is more than the vocabulary of {view.vocab_size}")


def _check_equal(ranks: Sequence[tuple[int, Mapping[str, Any]]]) -> None:
    first_rank, first = ranks[0]
    for rank, settings in ranks[1:]:
        for name, value in settings.items():
            if value != first.get(name):
                raise shared(
                    ValueError(f"{name} is {first.get(name)} on rank {first_rank}, but {value} on rank {rank}")
                )
