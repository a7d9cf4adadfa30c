"""Tensors that Megatron keeps from one pass, and that would harm the next."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._versions import patch
from .._view import ModelView

_ran_in_inference_mode: set[type] = set()  # the classes of those models' rotary embeddings


@patch
def drop_inference_tensors(core: Any) -> None:
    """Megatron keeps rotary tables, a buffer for sequence parallelism and its losses' scales.

    Those that a pass under `torch.inference_mode()` has made cannot be used outside it.
    """
    if torch.is_inference_mode_enabled():
        _ran_in_inference_mode.add(type(getattr(core, "rotary_pos_emb", None)))
        return
    if not _ran_in_inference_mode:
        return
    from megatron.core import parallel_state
    from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
    from megatron.core.transformer.multi_token_prediction import MTPLossAutoScaler

    if parallel_state._GLOBAL_MEMORY_BUFFER is not None:
        parallel_state.get_global_memory_buffer().buffer.clear()
    for scaler in (MoEAuxLossAutoScaler, MTPLossAutoScaler):
        if scaler.main_loss_backward_scale is not None:
            scaler.main_loss_backward_scale = scaler.main_loss_backward_scale.clone()
    while _ran_in_inference_mode:
        for kind in _ran_in_inference_mode.pop().__mro__:
            forward: Any = vars(kind).get("forward")
            if hasattr(forward, "cache_clear"):
                forward.cache_clear()


@patch
@contextlib.contextmanager
def release_dispatched_on_error(view: ModelView) -> Iterator[None]:
    """A token dispatcher keeps its last routing weights, and through their graph all the
    activations of a pass that had no backward.
    """
    try:
        yield
    except BaseException:
        for module in view.modules():
            kept = getattr(getattr(module, "token_dispatcher", None), "__dict__", {})
            for name, value in kept.items():
                if isinstance(value, Tensor):
                    kept[name] = value.detach()
        raise
