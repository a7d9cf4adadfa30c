"""The gated delta rule through fla-core's Triton kernels, with one call for each level."""

from __future__ import annotations

import functools
import importlib.util
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from .._checks import warn_once
from ._strands import Strands

_CHUNK_SIZE = 64  # fla's
# 0.4, for one, accepts more value heads than key heads, and then reads the wrong memory.
_OLDEST_VERSION = "0.6.2"


@functools.cache
def _why_unusable() -> str | None:
    """Another package may have brought fla, in any version."""
    if importlib.util.find_spec("fla") is None:
        return "without rlcore's 'fla' extra"
    version = getattr(importlib.import_module("fla"), "__version__", "0")
    if TorchVersion(version) < _OLDEST_VERSION:
        return f"since fla-core is older than {_OLDEST_VERSION}"
    return None


def can_use_fla(value: Tensor) -> bool:
    """In float32, its products would round to TF32."""
    if not value.is_cuda or value.dtype not in (torch.bfloat16, torch.float16):
        return False
    if reason := _why_unusable():
        warn_once(f"{reason}, linear attention runs in plain torch, and slowly")
    return reason is None


class _LevelLayout(NamedTuple):
    """Given all three, fla does not wait for the device."""

    cu_seqlens: Tensor
    cu_seqlens_cpu: Tensor
    chunk_indices: Tensor  # [chunks, 2]: each one's sequence, and its number within that


class _Layouts(NamedTuple):
    levels: list[_LevelLayout]
    tokens: list[int]  # of each level
    places: Tensor | None  # of the pack, level by level; None if they lie so already
    slots: Tensor | None  # the way back


def _plan_calls(strands: Strands) -> _Layouts:
    calls = []
    for level in strands.levels:
        lengths = strands.lengths[level.strands]
        cu_seqlens = np.append(0, np.cumsum(lengths))
        chunks = [
            (sequence, chunk)
            for sequence, count in enumerate((-(-lengths // _CHUNK_SIZE)).tolist())
            for chunk in range(count)
        ]
        on_host = torch.as_tensor(cu_seqlens, device="cpu")
        calls.append(
            _LevelLayout(strands.index(cu_seqlens), on_host, strands.index(np.array(chunks)))
        )
    tokens = [int(call.cu_seqlens_cpu[-1]) for call in calls]

    order = np.concatenate([level.strands for level in strands.levels])
    if (np.diff(order) > 0).all():
        return _Layouts(calls, tokens, None, None)
    of_strands = np.split(np.arange(sum(tokens)), strands.first_places[1:])
    places = np.concatenate([of_strands[strand] for strand in order])
    return _Layouts(calls, tokens, strands.index(places), strands.index(places.argsort()))


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    beta: Tensor,
    strands: Strands,
    given: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """As `_chunked.delta_rule`."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    calls = strands.plan(_plan_calls)
    inputs = [query, key, value, decay, beta]
    if calls.places is not None:
        inputs = [tensor.index_select(0, calls.places) for tensor in inputs]
    levels = list(zip(*(tensor[None].split(calls.tokens, 1) for tensor in inputs)))

    def advance(number: int, state: Tensor | None, goes_on: bool) -> tuple[Tensor, Tensor | None]:
        output, final = chunk_gated_delta_rule(
            *levels[number],
            initial_state=state,
            output_final_state=goes_on,
            use_qk_l2norm_in_kernel=True,
            **calls.levels[number]._asdict(),
        )
        return output.squeeze(0), final

    output, kept = strands.walk(given, advance)
    return output if calls.slots is None else output.index_select(0, calls.slots), kept
