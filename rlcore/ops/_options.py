"""The validated options of one call, as every pass sees them."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .._checks import check_int, check_positive, check_type
from .._distributed import Group, group_rank, group_size
from . import _kernels
from ._kernels._types import Tile, Transform
from ._types import Sampling, VocabShard


@dataclass(frozen=True)
class Options:
    kernels: _kernels.Kernels
    transform: Transform
    group: Group
    vocab_start: int  # the id of this rank's first column
    local_vocab_size: int  # this rank's columns, less padding; may be 0
    vocab_size: int | None  # None where only the other ranks can tell
    top_k: int | None
    top_p: float
    entropy: bool
    most_elements: int | None  # in a temporary with a vocabulary dimension
    # The targets from this slot on are a kept set's ids; for messages.
    support_from: int | None = None
    only_divergence: bool = False  # nobody reads the student's own softmax

    @property
    def truncated(self) -> bool:
        return self.top_k is not None or self.top_p < 1

    def tile(self, logits: Tensor, first_column: int = 0, mask: Tensor | None = None) -> Tile:
        """`logits` is [outer, inner, columns], and holds this rank's columns from `first_column`
        on.
        """
        return Tile(
            logits, self.vocab_start + first_column, mask, self.transform, self.most_elements
        )


def make_options(
    width: int,
    device: torch.device,
    *,
    shard: VocabShard | None,
    sampling: Sampling | None,
    softcap: float | None = None,
    entropy: bool = False,
    chunk_size: int | None = None,
    backend: str | None = None,
) -> Options:
    """`width` counts this rank's columns, padding included."""
    check_type("shard", shard, VocabShard, optional=True)
    check_type("sampling", sampling, Sampling, optional=True)
    check_positive("softcap", softcap, optional=True)
    check_int("chunk_size", chunk_size, optional=True)
    shard = shard or VocabShard()
    sampling = sampling or Sampling()

    ranks = group_size(shard.group)
    start = group_rank(shard.group) * width if shard.start is None else shard.start
    vocab_size = shard.vocab_size
    # The shards are equally wide, so this rank knows them all.
    if shard.start is None or ranks == 1:
        vocab_size = vocab_size or ranks * width
        if vocab_size > ranks * width or (ranks == 1 and start):
            raise ValueError(
                f"{ranks} shards of {width} columns, this one from {start}, "
                f"do not tile the vocabulary of {vocab_size}; check VocabShard's group"
            )
    if vocab_size == 0:
        raise ValueError("the vocabulary is empty")
    unpadded = width if shard.vocab_size is None else max(0, min(width, shard.vocab_size - start))

    return Options(
        kernels=_kernels.choose(backend, device),
        transform=Transform(
            scale=1 / float(sampling.temperature),
            softcap=None if softcap is None else float(softcap),
        ),
        group=shard.group,
        vocab_start=start,
        local_vocab_size=unpadded,
        vocab_size=vocab_size,
        top_k=sampling.top_k,
        top_p=float(sampling.top_p),
        entropy=bool(entropy),
        most_elements=None if chunk_size is None else chunk_size * unpadded,
    )
