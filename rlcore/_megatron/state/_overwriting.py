"""The time in which a load writes to the weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .._view import ModelView
from ..step import whole_parameters


@contextlib.contextmanager
def overwriting_weights(view: ModelView) -> Iterator[None]:
    """Waits for any gather that is still writing to the weights.

    If the block raises, the model is half loaded.
    """
    view.weights.begin_load()
    with whole_parameters(view.chunks, gather=False):
        yield
    view.weights.end_load()
