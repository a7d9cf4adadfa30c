"""A Megatron model as the source of vLLM's weight-transfer engines.

This module imports vLLM, and nothing else in rlcore imports this module.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._entry import entry_point
from .._megatron import view_or_raise
from ..models.weights import export_weights, family_of, plan_export

try:
    from vllm.distributed import weight_transfer
except ImportError as error:
    raise ImportError(f"rlcore.compat.vllm needs vLLM 0.33 in this process ({error})") from error

if not hasattr(getattr(weight_transfer, "WeightSource", None), "iter_full"):
    raise ImportError("rlcore.compat.vllm needs vLLM 0.33: this one has no WeightSource.iter_full")

__all__ = ["WeightSource"]

_Weights = Iterator[tuple[str, Tensor]]


class WeightSource(weight_transfer.WeightSource):
    """What `export_weights` yields, as the `source` of vLLM's `trainer_init`.

    Every rank of the model makes one, and calls the engine's `send_weights`. Each of those calls
    reads the weights as they are then, layer by layer and with adapters merged.
    """

    @entry_point
    def __init__(self, model: Any) -> None:
        view = view_or_raise(model)
        self._model, self._device = model, view.device
        family = family_of(view)
        self._is_gpt_oss = family is not None and family.model_type == "gpt_oss"
        # Listing takes every rank, so it must not wait until one of them reads `metadata`.
        listed = (
            (name, torch.empty(shape, dtype=planned.bucket.dtype, device="meta"))
            for name, shape, planned in plan_export(view, stack_experts=False)
        )
        self._metadata = [
            weight_transfer.ParamMeta(name, tensor.dtype, tuple(tensor.shape))
            for name, tensor in self._as_vllm_loads(listed)
        ]

    @functools.cached_property  # vLLM insists on this decorator
    def metadata(self) -> list[weight_transfer.ParamMeta]:
        return self._metadata

    def iter_full(self) -> Iterator[tuple[str, Tensor]]:
        if self._device.type == "cuda":
            return _on_one_stream(self._export, self._device)
        return self._export()

    def _export(self) -> _Weights:
        return self._as_vllm_loads(export_weights(self._model))

    def _as_vllm_loads(self, weights: _Weights) -> _Weights:
        return _with_separate_experts(weights) if self._is_gpt_oss else weights


def _with_separate_experts(weights: _Weights) -> _Weights:
    """vLLM reads gpt-oss's stacked experts from a checkpoint, but drops them from an update with
    only a line in its log. It takes them one by one.
    """
    for name, tensor in weights:
        layer, is_stack, projection = name.partition(".mlp.experts.")
        if is_stack:
            for expert in range(len(tensor)):
                yield f"{layer}.mlp.experts.{expert}.{projection}", tensor[expert]
        else:
            yield name, tensor
        del tensor  # before the next is made


def _on_one_stream(export: Callable[[], _Weights], device: torch.device) -> _Weights:
    """vLLM asks for tensors on streams that take turns, and that wait for no other.

    A bucket that one of them has begun to gather could be read too early on the next. So the
    export stays on the default stream, and each tensor is handed over to the stream that asks.
    """
    torch.cuda.synchronize(device)  # the optimizer's step may still be running, on any stream
    own = torch.cuda.default_stream(device)
    with torch.cuda.stream(own):
        weights = export()
    while True:
        with torch.cuda.stream(own):
            pair = next(weights, None)
        if pair is None:
            return
        asking = torch.cuda.current_stream(device)
        asking.wait_stream(own)
        pair[1].record_stream(asking)
        yield pair
        del pair  # before the next is made
