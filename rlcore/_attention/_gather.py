"""Gives each run a copy of the keys that it shares, and keeps none of the copies for backward."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


@contextlib.contextmanager
def gathered(tensors: Sequence[Tensor], index: Tensor | None) -> Iterator[Sequence[Tensor]]:
    """Yields `tensor[index]` for each.

    What autograd saves of these within the block, it gathers again in backward.
    """
    if index is None:
        yield tensors
        return
    copies = [_GatherKeys.apply(tensor, index) for tensor in tensors]
    if not torch.is_grad_enabled():
        yield copies
        return
    recipes = {
        copy.untyped_storage(): _Recipe(tensor.detach(), index)
        for copy, tensor in zip(copies, tensors)
    }

    def save(tensor: Tensor) -> Callable[[], Tensor]:
        recipe = recipes.get(tensor.untyped_storage())
        return tensor.detach().detach if recipe is None else recipe.save(tensor)

    try:
        with torch.autograd.graph.saved_tensors_hooks(save, lambda load: load()):
            yield copies
    finally:
        recipes.clear()  # autograd keeps `save`, and would keep the copies' memory through it


class _Recipe:
    """Makes a copy again when backward first needs a view of it, and lets go of it with
    the last.
    """

    def __init__(self, source: Tensor, index: Tensor) -> None:
        self._source, self._index = source, index
        self._copy: Tensor | None = None
        self._views = 0

    def save(self, view: Tensor) -> Callable[[], Tensor]:
        self._views += 1
        layout = view.shape, view.stride(), view.storage_offset()

        def load() -> Tensor:
            copy = self._source.index_select(0, self._index) if self._copy is None else self._copy
            self._views -= 1
            self._copy = copy if self._views > 0 else None
            return copy.as_strided(*layout)

        return load


class _GatherKeys(torch.autograd.Function):
    """`index_select`, but the many gradients of a shared key are summed in float32 at least."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.shape = index, tensor.shape
        return tensor.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
        return wide.new_zeros(ctx.shape).index_add_(0, ctx.index, wide).to(grad.dtype), None
