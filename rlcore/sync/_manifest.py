"""What comes before an update's buckets: a few integers, then JSON that names each tensor.

Nothing is pickled.
"""

from __future__ import annotations

import json
import math
from typing import Any, NamedTuple

import torch

from .._distributed import Bucket, Shape
from ._group import WeightGroup

_MAGIC = int.from_bytes(b"rlcore.w", "little")
_FORMAT = 1
_MOST_JSON_BYTES = 64 << 20
_MOST_BUCKET_BYTES = 256 << 30  # more than any device holds
_DTYPES = {
    str(dtype): dtype for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16)
}


class Manifest(NamedTuple):
    version: int
    bucket_bytes: int
    buckets: list[Bucket]


def encode(manifest: Manifest) -> bytes:
    """Thousands of experts have a few shapes, so each is written once."""
    shapes: dict[Shape, int] = {}
    buckets = []
    for bucket in manifest.buckets:
        if str(bucket.dtype) not in _DTYPES:
            raise ValueError(
                f"tensor {bucket.names[0]!r} is {bucket.dtype}, which weight sync does not carry"
            )
        indices = [shapes.setdefault(shape, len(shapes)) for shape in bucket.shapes]
        buckets.append([str(bucket.dtype), bucket.names, indices])
    return json.dumps([manifest.version, manifest.bucket_bytes, list(shapes), buckets]).encode()


def send_manifest(group: WeightGroup, text: bytes) -> None:
    header = torch.tensor([_MAGIC, _FORMAT, len(text)], device=group.device)
    group.wait(group.start_broadcast(header).work)
    group.wait(
        group.start_broadcast(
            torch.frombuffer(bytearray(text), dtype=torch.uint8).to(group.device)
        ).work
    )


def receive_manifest(group: WeightGroup) -> Manifest:
    header = torch.zeros(3, dtype=torch.int64, device=group.device)
    group.wait(group.start_broadcast(header).work)
    magic, number, length = header.tolist()
    if magic != _MAGIC or not 0 < length <= _MOST_JSON_BYTES:
        raise ValueError("what member 0 sent is not the header of send_weights")
    if number != _FORMAT:
        raise ValueError(
            f"the weights come in format {number}, but this rlcore reads format {_FORMAT}"
        )
    text = torch.empty(length, dtype=torch.uint8, device=group.device)
    group.wait(group.start_broadcast(text).work)
    try:
        return _decode(text.cpu().numpy().tobytes())
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise ValueError(f"the list of tensors that member 0 sent is damaged: {error!r}") from None


def _is_count(value: Any, minimum: int) -> bool:
    return type(value) is int and value >= minimum


def _decode(text: bytes) -> Manifest:
    version, bucket_bytes, listed_shapes, listed_buckets = json.loads(text)
    if not (_is_count(version, 0) and _is_count(bucket_bytes, 1)):
        raise ValueError("no valid version and bucket size")
    shapes = dict(enumerate(map(tuple, listed_shapes)))
    for shape in shapes.values():
        if (
            len(shape) > 8
            or not all(_is_count(size, 1) for size in shape)
            or math.prod(shape) > _MOST_BUCKET_BYTES
        ):
            raise ValueError(f"a tensor of shape {shape[:9]}")
    buckets = []
    for dtype, names, indices in listed_buckets:
        if type(names) is not list or set(map(type, names)) != {str} or len(names) != len(indices):
            raise ValueError("a bucket without one name for each tensor")
        bucket = Bucket(_DTYPES[dtype], names, [shapes[index] for index in indices])
        if bucket.nbytes > min(_MOST_BUCKET_BYTES, bucket_bytes if len(names) > 1 else math.inf):
            raise ValueError(f"a bucket of {bucket.nbytes} bytes")
        buckets.append(bucket)
    names = [name for bucket in buckets for name in bucket.names]
    if len(set(names)) < len(names):
        raise ValueError("a name that comes twice")
    return Manifest(version, bucket_bytes, buckets)
