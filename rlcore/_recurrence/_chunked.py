"""The gated delta rule in plain torch, a chunk of tokens at a time.

For each token, a head's state S [key size, value size] takes these steps:

    S = exp(decay) * S;    w = beta * (v - k @ S);    S = S + outer(k, w);    output = q @ S

Within a chunk, each w depends linearly on the earlier ones. So one triangular system gives them
all from the state before the chunk, and only chunks have to follow each other.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._strands import Strands

_CHUNK_SIZES = (64, 32, 16, 8)
_TOKENS_PER_STATE = 16  # reading and writing a state costs about as much as this many tokens
KEY_NORM_EPS = 1e-6


class _Chunks(NamedTuple):
    strands: Strands  # one for each chunk
    places: Tensor  # [chunks, size], level by level; padding repeats a chunk's last token
    is_real: Tensor
    slots: Tensor  # where each place of the pack is among those


def _plan_chunks(strands: Strands) -> _Chunks:
    def cost(size: int) -> int:
        return int(np.ceil(strands.lengths / size).sum()) * (size + _TOKENS_PER_STATE)

    size = min(_CHUNK_SIZES, key=cost)
    chunks = strands.cut(size)
    order = np.concatenate([level.strands for level in chunks.levels])
    lengths, offsets = chunks.lengths[order, None], np.arange(size)
    places = chunks.first_places[order, None] + np.minimum(offsets, lengths - 1)
    is_real = offsets < lengths
    slots = np.flatnonzero(is_real)[places[is_real].argsort()]
    return _Chunks(chunks, *map(strands.index, (places, is_real, slots)))


class _Terms(NamedTuple):
    """All that does not depend on the state: [chunks, key heads, values per key, size, ...]."""

    query: Tensor
    key: Tensor
    value: Tensor
    solver: Tensor  # from each token's v - k @ S, with the state before the chunk, to its w
    scores: Tensor  # how much of each w a query reads
    from_start: Tensor  # the decay from the chunk's start up to a token
    to_end: Tensor  # and from there to the chunk's end


def _unit_length(vectors: Tensor, scale: float = 1.0) -> Tensor:
    return vectors * ((vectors * vectors).sum(-1, keepdim=True) + KEY_NORM_EPS).rsqrt().mul(scale)


def _decayed(logarithm: Tensor) -> Tensor:
    """exp, but 0 where that is far below the rounding error.

    Strong decays would otherwise fill the products with denormal numbers, which slow a CPU down.
    """
    lowest = math.log(torch.finfo(logarithm.dtype).eps / 64)
    return logarithm.clamp(lowest, 0).exp() * (logarithm > lowest)


def _terms(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> _Terms:
    query, key = _unit_length(query, key.shape[4] ** -0.5), _unit_length(key)
    total = decay.cumsum(3)
    between = _decayed(total - total.mT).tril()
    # The decays only rescale the system's rows and columns, so they can come after solving it.
    identity = torch.eye(key.shape[3], dtype=key.dtype, device=key.device)
    inverse = torch.linalg.solve_triangular(
        key @ key.mT * beta, identity, upper=False, unitriangular=True
    )
    return _Terms(
        query,
        key,
        value,
        solver=inverse * beta.mT * between,
        scores=query @ key.mT * between,
        from_start=_decayed(total),
        to_end=_decayed(total[..., -1:, :] - total),
    )


def _advance(chunk: _Terms, state: Tensor | None, goes_on: bool) -> tuple[Tensor, Tensor | None]:
    if state is None:
        written = chunk.solver @ chunk.value
        output = chunk.scores @ written
    else:
        state = state.unflatten(1, chunk.value.shape[1:3])
        written = chunk.solver @ chunk.value.addcmul(chunk.key @ state, -chunk.from_start)
        output = (chunk.scores @ written).addcmul(chunk.query @ state, chunk.from_start)
    if not goes_on:
        return output, None
    final = chunk.key.mT @ (written * chunk.to_end)
    if state is not None:
        final = final.addcmul(state, chunk.from_start[..., -1:, :])
    return output, final.flatten(1, 2)


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    beta: Tensor,
    strands: Strands,
    given: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Returns the outputs, like `value`, and the kept states.

    Queries and keys are [tokens, key heads, key size], and are normalized here. Values are
    [tokens, heads, value size], `decay` and `beta` [tokens, heads], and states
    [states, heads, key size, value size].
    """
    chunks = strands.plan(_plan_chunks)
    dtype = torch.promote_types(value.dtype, torch.float32)

    def in_chunks(tensor: Tensor) -> Tensor:
        taken = tensor.index_select(0, chunks.places.flatten())
        taken = taken.view(*chunks.places.shape, key.shape[1], -1, tensor.shape[2])
        return taken.movedim(1, 3).to(dtype).contiguous()

    # Padding neither decays the state nor writes to it.
    is_real = chunks.is_real[:, None, None, :, None]
    gates = [in_chunks(gate[..., None]) * is_real for gate in (decay, beta)]
    with torch.autocast(value.device.type, enabled=False):
        terms = _terms(in_chunks(query), in_chunks(key), in_chunks(value), *gates)
        counts = [len(level.strands) for level in chunks.strands.levels]
        levels = list(map(_Terms, *(term.split(counts) for term in terms)))
        output, kept = chunks.strands.walk(
            given, lambda number, state, goes_on: _advance(levels[number], state, goes_on)
        )
    output = output.to(value.dtype).movedim(3, 1).reshape(-1, *value.shape[1:])
    return output.index_select(0, chunks.slots), kept
