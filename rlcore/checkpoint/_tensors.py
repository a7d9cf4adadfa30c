"""Writes shards as blocks of whole tensors, and fills the shards of any layout from such blocks."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from .._files import Seal, StagedFolder
from .._megatron.state import Shard

_ALIGNMENT = 8  # of each block in its file, so that it can be viewed as any dtype


@dataclass
class Blocks:
    """The blocks of one whole tensor. They do not overlap."""

    shape: tuple[int, ...]
    offsets: list[list[int]] = field(default_factory=list)
    shapes: list[list[int]] = field(default_factory=list)
    readers: list[Callable[[], Tensor]] = field(default_factory=list)

    def add(self, offset: list[int], shape: list[int], read: Callable[[], Tensor]) -> None:
        self.offsets.append(offset)
        self.shapes.append(shape)
        self.readers.append(read)

    @property
    def is_whole(self) -> bool:
        return sum(map(math.prod, self.shapes)) == math.prod(self.shape)

    @functools.cached_property
    def _bounds(self) -> tuple[Any, Any]:
        starts = numpy.array(self.offsets, dtype=numpy.int64)
        return starts, starts + numpy.array(self.shapes, dtype=numpy.int64)

    def fill(self, shard: Shard) -> None:
        if shard.whole_shape != self.shape:  # the vocabulary had other padding
            shard.data.zero_()
        starts, stops = self._bounds
        corner = numpy.array(shard.offset, dtype=numpy.int64)
        low, high = numpy.maximum(starts, corner), numpy.minimum(stops, corner + shard.data.shape)
        for block in numpy.flatnonzero((low < high).all(1)):
            source = tuple(map(slice, low[block] - starts[block], high[block] - starts[block]))
            target = tuple(map(slice, low[block] - corner, high[block] - corner))
            shard.data[target].copy_(self.readers[block]().view(self.shapes[block])[source])


def write_shards(staged: StagedFolder, rank: int, shards: Iterable[Shard]) -> dict[str, Seal]:
    """Writes those of which this rank has the first copy. Only one at a time is on the host."""
    blocks: dict[tuple[str, tuple[int, ...]], dict[str, Any]] = {}

    def parts() -> Iterator[Any]:
        position = 0
        for shard in shards:
            if any(shard.replica) or (shard.key, shard.offset) in blocks:
                continue
            blocks[shard.key, shard.offset] = {
                "key": shard.key,
                "whole_shape": shard.whole_shape,
                "offset": shard.offset,
                "shape": shard.data.shape,
                "dtype": str(shard.data.dtype).removeprefix("torch."),
                "position": position,
            }
            # A CPU tensor that numpy has seen can no longer be offloaded, so this copies on a CPU
            # too.
            data = shard.data.to("cpu", copy=True).view(-1).view(torch.uint8).numpy()
            padding = bytes(-len(data) % _ALIGNMENT)
            yield from (data, padding)
            position += len(data) + len(padding)

    data, index = f"tensors-{rank}.bin", f"tensors-{rank}.json"
    seals = {data: staged.write(data, parts())}
    return seals | {index: staged.write(index, [json.dumps(list(blocks.values())).encode()])}


def read_index(checkpoint: Path, ranks: int) -> dict[str, Blocks]:
    @functools.lru_cache(maxsize=64)
    def mapped(rank: int) -> Any:
        return numpy.memmap(checkpoint / f"tensors-{rank}.bin", mode="c")

    def read(rank: int, block: dict[str, Any]) -> Tensor:
        dtype = vars(torch)[block["dtype"]]
        return torch.frombuffer(
            mapped(rank), dtype=dtype, count=math.prod(block["shape"]), offset=block["position"]
        )

    tensors: dict[str, Blocks] = {}
    for rank in range(ranks):
        for block in json.loads((checkpoint / f"tensors-{rank}.json").read_bytes()):
            tensor = tensors.setdefault(block["key"], Blocks(tuple(block["whole_shape"])))
            tensor.add(block["offset"], block["shape"], functools.partial(read, rank, block))
    return tensors
