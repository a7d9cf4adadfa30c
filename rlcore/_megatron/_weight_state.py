"""Whether a model's weights have changed, and whether they are whole."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._hashing import tensor_checksums
from .._memory import as_bytes
from .._override import override
from ._record import record_of

_SAMPLE_BYTES = 2048


class Checksums(NamedTuple):
    """What the weights held at one time."""

    whole: list[int]
    sample: bytes  # the first bytes of each tensor


class WeightState:
    """All that changes a model's weights tells this object, and whoever keeps a result of theirs
    asks it.

    It keeps its state in the chunks' records, so every view of a model gives the same answers. Code
    outside rlcore may write to the weights without telling. Only `checksums` shows that.
    """

    def __init__(self, cores: list[Any]) -> None:
        self._cores = cores
        self._records = list(map(record_of, cores))

    @property
    def changes(self) -> int:
        """Grows whenever the weights have changed or may be about to, on all ranks of the model
        alike.
        """
        return self._records[0].weight_changes

    def note_change(self) -> None:
        for record in self._records:
            record.weight_changes += 1

    @property
    def adapters_off(self) -> bool:
        """This changes what the model computes, though no tensor changes.

        Replicas may differ in it.
        """
        return self._records[0].adapters_off

    @contextlib.contextmanager
    def without_adapters(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for record in self._records:
                stack.enter_context(override(record, adapters_off=True))
                for adapter in record.adapters:
                    stack.enter_context(override(adapter, enabled=False))
            yield

    def begin_load(self) -> None:
        """Until `end_load`, the model counts as half loaded: rlcore's calls and its own `forward`
        refuse.
        """
        for core, record in zip(self._cores, self._records):
            record.half_loaded = record.half_loaded or core.register_forward_pre_hook(
                _refuse_half_loaded, prepend=True
            )

    def end_load(self) -> None:
        for record in self._records:
            if record.half_loaded is not None:
                record.half_loaded.remove()
            record.half_loaded = None
        self.note_change()

    def check_whole(self) -> None:
        if self._records[0].half_loaded is not None:
            _refuse_half_loaded()

    def checksums(self) -> Checksums:
        """Of this rank's parameters and buffers. It takes as long as a few decoding passes."""
        tensors = self._tensors()
        return Checksums(tensor_checksums(tensors, tensors[0].device), _sample(tensors))

    def sample_differs(self, earlier: Checksums) -> bool:
        """A quick look, which finds an optimizer's step but may miss an edit of a few rows."""
        return _sample(self._tensors()) != earlier.sample

    def _tensors(self) -> list[Tensor]:
        return [tensor for core in self._cores for tensor in (*core.parameters(), *core.buffers())]


def _sample(tensors: list[Tensor]) -> bytes:
    starts = [as_bytes(tensor)[:_SAMPLE_BYTES].to(tensors[0].device) for tensor in tensors]
    return torch.cat(starts).cpu().numpy().tobytes()


def _refuse_half_loaded(*_: Any) -> None:
    raise RuntimeError(
        "the model is half loaded, since a load failed midway; load all its weights again"
    )
