"""Runs the training model on what the scheduler has planned: tokens in, the next tokens out."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._attention import DevicePageTables, PagedRuns, attend_paged
from ..._distributed import group_rank, group_size
from ..._megatron.step import DecodingModel, LastStageOutput, Steering, run_chunk
from ..._recurrence import SlotRuns, recur_in_slots
from ...ops import few_rows_linear
from ._cache import KVCache
from ._draw import Draw, Drawn, draw_tokens
from ._route_log import RouteLog
from ._scheduler import Pass
from ._settings import EngineSettings


class ModelRunner:
    """Runs all sequences as one flat row, with attention, recurrence and RoPE swapped out.

    Nothing else in the model knows about context parallelism, so its ranks simply repeat each
    other.
    """

    def __init__(self, settings: EngineSettings) -> None:
        self._view = view = settings.view
        self._softcap = settings.softcap
        self._record_kept = "kept_ids" in settings.record
        self.cache = KVCache(settings)
        self._page_tables = DevicePageTables(view.device)
        self.routes = RouteLog(view, settings.route_shape) if settings.records_routes else None
        self.computed_tokens = 0
        self._model: DecodingModel | None = None
        # These exist while the model is set up, and during a pass.
        self._set_positions: Callable[[Tensor, int], None] | None = None
        self._steerings: dict[int, Steering] = {}
        self._runs: PagedRuns | None = None
        self._slot_runs: SlotRuns | None = None

    def clear(self) -> None:
        self.cache.clear()
        self._page_tables = DevicePageTables(self._view.device)
        if self.routes is not None:
            self.routes.clear()

    def check_model(self) -> None:
        """That its weights are fit for use. Each call does this before `decoding`, since it also
        takes note of new hooks and modules.
        """
        if self._model is None or not self._model.is_current():
            self._model = DecodingModel(self._view, steers_routers=self.routes is not None)
        self._model.check_resident()

    def tensors(self) -> list[Tensor]:
        """This rank's parameters and buffers, after `check_model`."""
        assert self._model is not None
        return self._model.tensors()

    def forget_model(self) -> None:
        """So that modules which the caller replaces meanwhile are freed."""
        self._model = None

    @contextlib.contextmanager
    def decoding(self) -> Iterator[None]:
        """Sets the model up for any number of passes."""
        assert self._model is not None
        try:
            with self._model.decoding(self._attend, self._recur) as set_positions:
                self._set_positions, self._steerings = set_positions, self._model.steerings
                yield
        finally:
            self._set_positions, self._steerings = None, {}
            self._runs = self._slot_runs = None

    def run(self, step: Pass, draws: Sequence[Draw]) -> list[Drawn]:
        """`draws` are those of the pass's drawing requests, in order.

        An empty pass still serves other replicas.
        """
        view, device = self._view, self._view.device
        assert self._set_positions is not None

        # 1. Lay the sequences out end to end.
        spans = [work.span for work in step.work]
        ids = [token for work in step.work for token in work.tokens]
        positions = [position for span in spans for position in range(span.start, span.stop)]
        padding = [0] * (-len(ids) % view.sequence_shards if ids else view.sequence_shards)
        flat_ids, flat_positions = torch.tensor(
            [[ids + padding], [positions + padding]], device=device
        )
        self._set_positions(flat_positions[0], max([span.stop for span in spans], default=1))
        self._runs = PagedRuns(spans, step.copies, device, self._page_tables)
        if self.cache.state_bytes:
            self._slot_runs = _slot_runs(step, device)
        self.cache.reserve(step.size, step.limit)

        # 2. Run the stages, one after another.
        if self.routes is not None:
            self.routes.replay(self._steerings, step, flat_ids.numel())
        output = self._run_stages(flat_ids, flat_positions)
        self.computed_tokens += len(ids)
        if self.routes is not None and ids:
            self.routes.record(self._steerings, step, flat_ids.numel(), self._runs.new_slots)
        if not draws:
            return []

        # 3. The last stage draws, and tells the others.
        logits = shard = None
        if isinstance(output, LastStageOutput):
            ends = itertools.accumulate([span.stop - span.start for span in spans])
            places = [end - 1 for end, work in zip(ends, step.work) for _ in work.drawing]
            logits, shard = _logits_at(output, torch.tensor(places, device=device)), output.shard
        return draw_tokens(view, logits, shard, draws, self._record_kept, self._softcap)

    def _attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        sinks: Tensor | None,
    ) -> Tensor:
        assert self._runs is not None
        cache, scale = self.cache.layer(layer, key, value), self._view.config.softmax_scale
        return attend_paged(query, key, value, cache, self._runs, scale, window, sinks).flatten(2)

    def _recur(
        self, layer: int, inputs: Tensor, decay: Tensor, beta: Tensor, filters: Tensor, _: Any
    ) -> Tensor:
        assert self._slot_runs is not None
        cache = self.cache.states(layer)
        output = recur_in_slots(
            inputs.squeeze(1), decay.squeeze(1), beta.squeeze(1), filters, cache, self._slot_runs
        )
        return output.unsqueeze(1)

    def _run_stages(self, ids: Tensor, positions: Tensor) -> Tensor | LastStageOutput:
        view, dtype = self._view, self._view.config.pipeline_dtype

        def neighbour(offset: int) -> int:
            return dist.get_global_rank(
                view.pp, (group_rank(view.pp) + offset) % group_size(view.pp)
            )

        for chunk, core in zip(view.chunks, view.cores):
            if not core.pre_process:
                shape = (ids.shape[1] // view.sequence_shards, 1, view.config.hidden_size)
                hidden = torch.empty(shape, dtype=dtype, device=view.device)
                dist.recv(hidden, neighbour(-1), view.pp)
                core.set_input_tensor(hidden)
            output = run_chunk(
                view, chunk, {"input_ids": ids, "position_ids": positions}, fused_head=True
            )
            if isinstance(output, Tensor):
                dist.send(output.to(dtype).contiguous(), neighbour(1), view.pp)
        return output


def _slot_runs(step: Pass, device: torch.device) -> SlotRuns:
    """The pass has its tokens in the order of its work, but the legs run in their turns."""
    by_turn, place = {}, 0
    for work in step.work:
        for turn, leg in work.legs:
            by_turn[turn] = leg, place
            place += leg.length
    in_turn = [by_turn[turn] for turn in sorted(by_turn)]
    return SlotRuns([leg for leg, _ in in_turn], [place for _, place in in_turn], device)


def _logits_at(output: LastStageOutput, places: Tensor) -> Tensor:
    """[len(places), V/tp]."""
    head = output.head
    if isinstance(head, Tensor):
        return head[0, places]
    return few_rows_linear(head.hidden[0, places], head.weight, head.layer.bias)
