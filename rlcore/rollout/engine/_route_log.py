"""The experts that each cached token went to.

A request that takes over pages takes their routes too.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..._attention import PAGE, Span
from ..._distributed import all_reduce_sum, group_rank
from ..._megatron import ModelView
from ..._megatron.step import Steering
from ._scheduler import Pass


class RouteLog:
    """On the host, by the cache's slots, and the same on all ranks of a replica."""

    def __init__(self, view: ModelView, shape: tuple[int, int]) -> None:
        self._view, self._shape = view, shape
        self.clear()

    def clear(self) -> None:
        self._routes = np.empty((0, *self._shape), np.int16)

    def read(self, span: Span, first: int) -> np.ndarray:
        return self._routes[span.slots(first)]

    def replay(self, steerings: Mapping[int, Steering], step: Pass, tokens: int) -> None:
        """A request that is computed again keeps its routes, so one record serves its earlier and
        later tokens.
        """
        given = None
        if any(work.routes is not None for work in step.work):
            routes, start = np.full((tokens, *self._shape), -1, np.int16), 0
            for work in step.work:
                if work.routes is not None:
                    routes[start : start + len(work.routes)] = work.routes
                start += len(work.tokens)
            given = torch.as_tensor(routes[self._own_tokens(tokens)], device=self._view.device)
        for layer, steering in steerings.items():
            steering.given = None if given is None else given[:, layer]

    def record(
        self, steerings: Mapping[int, Steering], step: Pass, tokens: int, slots: np.ndarray
    ) -> None:
        """After a pass of `tokens`, padding included, which wrote `slots`."""
        view = self._view
        # Each entry comes from one rank: the one with its layer and, under sequence parallelism,
        # its token.
        chosen = torch.zeros(tokens, *self._shape, dtype=torch.int32, device=view.device)
        if group_rank(view.cp) == 0 and group_rank(view.tp) < view.sequence_shards and steerings:
            own: list[Any] = [steering.chosen for steering in steerings.values()]
            chosen[self._own_tokens(tokens), list(steerings)] = torch.stack(own, 1).int()
        for group in view.replica:
            all_reduce_sum(chosen, group)

        if (size := step.size.pages * PAGE) > len(self._routes):
            more = np.empty(
                (max(size, 2 * len(self._routes)) - len(self._routes), *self._shape), np.int16
            )
            self._routes = np.concatenate([self._routes, more])
        self._routes[slots] = chosen[: len(slots)].cpu().numpy()
        self._routes[list(step.copies)] = self._routes[list(step.copies.values())]

    def _own_tokens(self, tokens: int) -> slice:
        shards = self._view.sequence_shards
        first = group_rank(self._view.tp) % shards * (tokens // shards)
        return slice(first, first + tokens // shards)
