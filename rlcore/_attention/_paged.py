"""Attention over a paged cache, [slots, key heads, key d + value d].

Slot s is place s % PAGE of page s // PAGE.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._attend import attend
from ._decode import PAGE, Decode, plan_decode, slots_of
from ._page_tables import DevicePageTables
from ._runs import Run, RunList


class Span(NamedTuple):
    """The positions of one sequence that a pass computes."""

    start: int
    stop: int
    pages: Sequence[int]  # those of all its positions so far; the scheduler's own list

    def slots(self, first: int = 0) -> np.ndarray:
        """Of the positions from `first` to `stop`."""
        slots = slots_of(np.asarray(self.pages[first // PAGE :], dtype=np.int64))
        return slots[first % PAGE :][: self.stop - first]


class PagedRuns:
    """One pass, worked out on the host once for all layers.

    Its tokens are the spans', those of one token first.

    `copies` maps slots to the slots whose content they take, which this same pass may write.
    `tables` are those of the passes before, if there were any.
    """

    def __init__(
        self,
        spans: Sequence[Span],
        copies: Mapping[int, int],
        device: torch.device,
        tables: DevicePageTables | None = None,
    ) -> None:
        self.decoding = sum([span.stop - span.start == 1 for span in spans])
        single, longer = spans[: self.decoding], spans[self.decoding :]
        single_slots = [own[start // PAGE] * PAGE + start % PAGE for start, _, own in single]
        self.new_slots = np.concatenate(
            [np.array(single_slots, np.int64), *(span.slots(span.start) for span in longer)]
        )
        self.tokens = len(self.new_slots)
        self.written = torch.as_tensor(self.new_slots, device=device)
        self.copies = (
            torch.tensor([[*copies], [*copies.values()]], device=device) if copies else None
        )

        pages, lengths = [span.pages for span in single], [span.stop for span in single]

        @functools.cache
        def on_device() -> tuple[Tensor, Tensor]:
            table = (tables or DevicePageTables(device)).of(pages)
            return table, torch.as_tensor(lengths, device=device)

        plan = functools.partial(plan_decode, pages, lengths, device, on_device)
        # It plans once for each kind of layer.
        self.plan_decode: Callable[[int | None, bool], Decode] = functools.cache(plan)

        # The longer spans are runs over a pack of their keys, in which a shared one stands once.
        self.prefill: tuple[Tensor, RunList] | None = None
        if longer:
            slots = np.concatenate([span.slots() for span in longer])
            _, first_seen, kinds = np.unique(slots, return_index=True, return_inverse=True)
            places = np.argsort(np.argsort(first_seen))[kinds]
            keys = np.split(places, np.cumsum([span.stop for span in longer])[:-1])
            runs = [Run(span.stop - span.start, own) for span, own in zip(longer, keys)]
            pack = torch.as_tensor(slots[np.sort(first_seen)], device=device)
            self.prefill = pack, RunList(runs, len(pack), device)


def attend_paged(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    runs: PagedRuns,
    scale: float | None,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Stores the new keys and values, and attends.

    All are [tokens, 1, heads, d]; tokens past the spans' give 0.
    """
    total, decoding, key_size = query.shape[0], runs.decoding, key.shape[3]
    new = torch.cat([key, value], 3).squeeze(1)
    cache.index_copy_(0, runs.written, new if total == runs.tokens else new[: runs.tokens])
    if runs.copies is not None:
        targets, sources = runs.copies
        cache.index_copy_(0, targets, cache.index_select(0, sources))

    if query.dtype != cache.dtype:
        query = query.to(cache.dtype)
    scale = key_size**-0.5 if scale is None else scale
    parts = []
    if decoding:
        decode = runs.plan_decode(window, sinks is None and key_size == value.shape[3])
        queries = (query if total == decoding else query[:decoding]).squeeze(1)
        parts.append(decode(queries, cache, scale, sinks).unsqueeze(1))
    if runs.prefill is not None:
        slots, prefill_runs = runs.prefill
        pack = cache.index_select(0, slots)[:, None]
        keys, values = pack[..., :key_size], pack[..., key_size:]
        queries = query[decoding : runs.tokens]
        parts.append(
            attend(queries, keys, values, prefill_runs, scale=scale, window=window, sinks=sinks)
        )
    if total > runs.tokens:
        parts.append(query.new_zeros(total - runs.tokens, 1, query.shape[2], value.shape[3]))
    return parts[0] if len(parts) == 1 else torch.cat(parts)
