"""Whether a model's weights have changed, and whether they are whole."""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Iterator
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._hashing import tensor_checksums
from .._memory import as_bytes, owns_storage
from .._override import override
from ._record import record_of

_SAMPLE_BYTES = 2048

# Each chunk without its wrappers, and with them.
_watched: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


class WeightState:
    """Whoever keeps a result of a model's weights asks this object whether they have changed.

    rlcore's own calls tell it of a change, and after `watch_optimizers` so does any optimizer's
    step. Other code writes without telling: `count_writes` and `checksums` show that.

    It keeps its state in the chunks' records, so every view of a model gives the same answers.
    """

    def __init__(self, cores: list[Any]) -> None:
        self._cores = cores
        self._records = list(map(record_of, cores))

    @property
    def changes(self) -> int:
        """Grows whenever the weights have changed or may be about to.

        It does so in all replicas, but not on a stage that an optimizer's step leaves alone.
        """
        return sum(record.weight_changes for record in self._records)

    def note_change(self) -> None:
        for record in self._records:
            record.weight_changes += 1

    def watch_optimizers(self, chunks: list[Any]) -> None:
        """Megatron's `optimizer.step()` knows nothing of rlcore, but runs a torch optimizer."""
        _register_step_hook()
        _watched.update(zip(self._cores, map(weakref.ref, chunks)))

    def count_writes(self) -> Callable[[], int]:
        """Returns a function whose value grows with each in-place operation on a weight.

        It reads no data. Like autograd, it misses a write through `.data` or by a collective.
        """
        tensors = [tensor for tensor in self._tensors() if not tensor.is_inference()]
        references = [weakref.ref(tensor) for tensor in tensors]

        def count() -> int:  # every decoding step asks, so the loop stays in C
            alive = map(operator.call, references)
            return sum(map(getattr, alive, repeat("_version"), repeat(-1)))

        return count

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

    def checksums(self) -> list[int]:
        """Of this rank's parameters and buffers. It takes as long as a few decoding passes."""
        tensors = self._tensors()
        return tensor_checksums(tensors, tensors[0].device)

    def _tensors(self) -> list[Tensor]:
        return [tensor for core in self._cores for tensor in (*core.parameters(), *core.buffers())]


@functools.cache
def _register_step_hook() -> None:
    register_optimizer_step_post_hook(_note_optimizer_step)


def _note_optimizer_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not _watched:
        return
    # Under `optimizer_cpu_offload`, there may be one for each weight. The one above them counts.
    offloads = any("offload_fraction" in group for group in optimizer.param_groups)
    if offloads and not hasattr(optimizer, "sub_optimizers"):
        return
    stepped = {_memory_of(x) for group in optimizer.param_groups for x in group["params"]}
    for core, chunk in _watched.items():
        if stepped:  # weights, shards that are views of them, or their float32 masters
            held = (x for p in core.parameters() for x in (p, getattr(p, "main_param", None)))
            is_its_step = any(x is not None and _memory_of(x) in stepped for x in held)
        else:  # a replica whose shard is empty must learn of the step like the others
            is_its_step = _has_empty_shard(chunk())
        if is_its_step:
            WeightState([core]).note_change()


def _has_empty_shard(chunk: Any) -> bool:
    """Whether a distributed optimizer gives this rank only the padding of the chunk's buckets."""
    if not getattr(getattr(chunk, "ddp_config", None), "use_distributed_optimizer", False):
        return False
    for buffer in (*chunk.buffers, *chunk.expert_parallel_buffers):
        group = buffer.data_parallel_group
        for start, stop, number in buffer.param_index_map.values():
            bucket = buffer.buckets[number]
            size = bucket.grad_data.numel() // group.size()
            first = bucket.offset + group.rank() * size
            if start < first + size and first < stop:
                return False
    return True


def _memory_of(tensor: Tensor) -> Hashable:
    return (
        tensor.untyped_storage()
        if tensor.layout == torch.strided and owns_storage(tensor)
        else id(tensor)
    )


@torch.no_grad()
def first_bytes(tensors: list[Tensor]) -> bytes:
    """A quick look, which finds an optimizer's step but may miss an edit of a few rows.

    Every decoding step may take it, so for ordinary tensors the loops stay in C.
    """
    are_ordinary = (
        set(map(type, tensors)) <= {Tensor, torch.nn.Parameter}
        and len(set(map(operator.attrgetter("device"), tensors))) == 1
        and all(map(Tensor.is_contiguous, tensors))
        and not any(map(Tensor.is_conj, tensors))
        and not any(map(Tensor.is_neg, tensors))
    )
    if are_ordinary:
        most = map(operator.floordiv, repeat(_SAMPLE_BYTES), map(Tensor.element_size, tensors))
        shapes = zip(map(min, map(Tensor.numel, tensors), most))
        elements = map(Tensor.as_strided, tensors, shapes, repeat((1,)))
        starts = list(map(Tensor.view, elements, repeat(torch.uint8)))
    else:
        starts = [as_bytes(tensor)[:_SAMPLE_BYTES].to(tensors[0].device) for tensor in tensors]
    return torch.cat(starts).cpu().numpy().tobytes()


def _refuse_half_loaded(*_: Any) -> None:
    raise RuntimeError(
        "the model is half loaded, since a load failed midway; load all its weights again"
    )
