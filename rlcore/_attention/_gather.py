"""Gives each run a copy of the keys that it shares, and keeps none of the copies for backward."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor


class Temporaries:
    """What autograd saves of these within `not_saved`, it makes again in backward."""

    def __init__(self, index: Tensor | None) -> None:
        """Without an `index`, keys stay where they are, and autograd saves as usual."""
        self._index = index
        self._recipes: dict[Any, _Recipe] = {}

    def gather(self, tensor: Tensor) -> Tensor:
        """`tensor[index]`"""
        if self._index is None:
            return tensor
        again = functools.partial(tensor.detach().index_select, 0, self._index)
        return self._note(_GatherKeys.apply(tensor, self._index), again)

    def make(self, make: Callable[[], Tensor]) -> Tensor:
        """For a tensor that needs no gradient."""
        return self._note(make(), make)

    @contextlib.contextmanager
    def not_saved(self) -> Iterator[Temporaries]:
        if self._index is None or not torch.is_grad_enabled():
            yield self
            return
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._save, lambda load: load()):
                yield self
        finally:
            self._recipes.clear()  # autograd keeps `_save`, and would keep their memory through it

    def _note(self, tensor: Tensor, again: Callable[[], Tensor]) -> Tensor:
        if self._index is not None and torch.is_grad_enabled():
            self._recipes[tensor.untyped_storage()] = _Recipe(again)
        return tensor

    def _save(self, tensor: Tensor) -> Callable[[], Tensor]:
        recipe = self._recipes.get(tensor.untyped_storage())
        return tensor.detach().detach if recipe is None else recipe.save(tensor)


class _Recipe:
    """Makes a tensor again when backward first needs a view of it, and lets go of it with
    the last.
    """

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self._make = make
        self._copy: Tensor | None = None
        self._views = 0

    def save(self, view: Tensor) -> Callable[[], Tensor]:
        self._views += 1
        layout = view.shape, view.stride(), view.storage_offset()

        def load() -> Tensor:
            copy = self._make() if self._copy is None else self._copy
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
