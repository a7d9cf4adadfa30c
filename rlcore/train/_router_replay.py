"""Router replay: makes each microbatch's tokens go to given experts, and records where
they went.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from .._distributed import all_gather, gather_objects, group_rank, group_size, own_rank, wire_device
from .._megatron import ModelView
from .._megatron.step import Steering, moe_layer_numbers, steer_routers
from .._memory import as_bytes
from ..batching import ROUTE_DTYPE, MicrobatchLayout, Rows
from ._carried import Joiner


class Routing:
    """For one call.

    A router sees this rank's tokens as [s, b] flattened, and under SP only a slice of s.
    """

    def __init__(self, view: ModelView, rows: Rows, *, record: bool) -> None:
        self._view, self._rows, self._record = view, rows, record
        self._steerings: dict[int, Steering] = {}  # by their index among the MoE layers
        self._recorded: dict[int, Tensor] = {}  # [B, S, k] for each of them

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with steer_routers(self._view) as self._steerings:
            if self._record:
                self._recorded = dict(zip(self._steerings, self._blank(len(self._steerings))))
            yield

    def given(self, layout: MicrobatchLayout) -> dict[int, Tensor]:
        """[tokens, k] for each of this rank's routers."""
        if self._rows.routes is None or not self._steerings:
            return {}
        first, last, shards = min(self._steerings), max(self._steerings), self._view.sequence_shards
        routes = layout.routes(slice(first, last + 1)).chunk(shards, 1)[
            group_rank(self._view.tp) % shards
        ]
        by_layer = routes.permute(2, 1, 0, 3)
        return {layer: by_layer[layer - first].flatten(0, 1) for layer in self._steerings}

    def switch_to(self, given: dict[int, Tensor]) -> None:
        """Call it when a microbatch starts its forward, and again when it starts its backward,
        which may recompute.
        """
        for layer, steering in self._steerings.items():
            steering.given, steering.chosen = given.get(layer), None

    def note_choices(self, layout: MicrobatchLayout, joiner: Joiner | None) -> None:
        """Call it after a chunk's forward. A collective over SP and CP."""
        chosen = {
            layer: one.chosen for layer, one in self._steerings.items() if one.chosen is not None
        }
        if not self._record or not chosen or layout.is_filler:
            return
        routes = torch.stack(list(chosen.values()), 1).to(ROUTE_DTYPE)
        if self._view.sequence_shards > 1:
            routes = all_gather([routes], self._view.tp)[0].flatten(0, 1)
        height, width = layout.padding.shape
        routes = layout.gather({"routes": routes.unflatten(0, (width, height)).transpose(0, 1)})[
            "routes"
        ]
        if joiner is not None:
            routes = joiner.join(("recorded", "routes"), routes)
        if not len(layout.members):
            return
        rows, columns, routes = layout.by_token(routes)
        for layer, of_layer in zip(chosen, routes.unbind(1)):
            self._recorded[layer][rows, columns] = of_layer

    def recorded(self) -> Tensor:
        """[B, S, MoE layers, k] in the caller's columns.

        Each pipeline stage sends its layers to the others.
        """
        view = self._view
        result = self._blank(len(moe_layer_numbers(view))).permute(1, 2, 0, 3).contiguous()
        for rank, layers in gather_objects((own_rank(), list(self._recorded)), [view.pp]):
            if not layers or not result.numel():
                continue
            part = (
                torch.stack(list(self._recorded.values()))
                if rank == own_rank()
                else self._blank(len(layers))
            )
            if group_size(view.pp) > 1:
                part = part.to(wire_device(view.pp, part.device))
                dist.broadcast(as_bytes(part), rank, view.pp)
            result[:, :, layers] = part.to(result.device).permute(1, 2, 0, 3)
        return result

    def _blank(self, layers: int) -> Tensor:
        mask = self._rows.mask
        return mask.new_full(
            (layers, *mask.shape, self._view.config.moe_router_topk), -1, dtype=ROUTE_DTYPE
        )
