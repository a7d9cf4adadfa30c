"""Runs a model up to its output layer, where that is known to change nothing."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._override import override
from ._model import wrappers
from ._output import DeferredHead

_alters_logits: weakref.WeakSet[Any] = weakref.WeakSet()


def _is_megatrons(module: Any, *methods: str) -> bool:
    """Whether calling the module runs nothing after Megatron's own code."""
    for name in methods:
        code = getattr(getattr(module, name, None), "__globals__", {})
        if not code.get("__name__", "").startswith("megatron.core."):
            return False
    return not (module._forward_hooks or module._backward_hooks or module._backward_pre_hooks)


def can_defer(chunk: Any) -> bool:
    *outer, core = wrappers(chunk)
    layer = getattr(core, "output_layer", None)
    return (
        core not in _alters_logits
        and getattr(getattr(layer, "forward", None), "__qualname__", None) == "ColumnParallelLinear.forward"
        and _is_megatrons(layer, "forward")
        and _is_megatrons(core, "forward", *(name for name in ["_postprocess"] if hasattr(core, name)))
        and all(_is_megatrons(wrapper, "forward") for wrapper in outer)
        and not (layer.gather_output or layer.skip_bias_add or layer.disable_grad_reduce)  # type: ignore[union-attr]
        and not core.config.defer_embedding_wgrad_compute
        and not (getattr(core.config, "use_mup", False) or core.config.mtp_num_layers)
        and getattr(core.config, "gtp_weight_remat_size", 1) == 1
    )


def run_deferred(core: Any, run: Callable[[], Tensor]) -> Tensor | DeferredHead:
    """The layer is still called, so that DDP's pre-hook gathers its weight, but hands back a token for logits.

    If the token does not come out of the model untouched, the model works on its logits, and runs again with real ones.
    """
    layer, calls = core.output_layer, []
    forward = layer.forward

    def defer(hidden: Tensor, weight: Tensor | None = None, **options: Any) -> tuple[Tensor, None]:
        with torch.inference_mode(False):  # inference tensors do not count their versions
            token = hidden.new_zeros(1, 1, 1, dtype=torch.float32)
        used = layer.weight if weight is None else weight
        calls.append((token, DeferredHead(layer, hidden, used, lambda: forward(hidden, weight, **options)[0])))
        return token, None

    with override(layer, forward=defer):
        result = run()
    if len(calls) == 1 and result.data_ptr() == calls[0][0].data_ptr() and calls[0][0]._version == 0:
        return calls[0][1]
    _alters_logits.add(core)
    return run()
