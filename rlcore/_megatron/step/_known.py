"""Which modules compute exactly what their makers' code says."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import torch
from torch import nn

from .._versions import NEWEST_TESTED, installed_version
from .._view import ModelView, wrappers
from ._rotary import OwnAngles
from ._snapshot import Snapshot

LAYER = "megatron.core.transformer.transformer_layer.TransformerLayer"
ATTENTION = "megatron.core.transformer.attention.SelfAttention"
MLP = "megatron.core.transformer.mlp.MLP"
IDENTITY = "megatron.core.transformer.identity_op.IdentityOp"
IDENTITY_FUNCTION = "megatron.core.transformer.identity_op.IdentityFuncOp"
COLUMN = "megatron.core.tensor_parallel.layers.ColumnParallelLinear"
ROW = "megatron.core.tensor_parallel.layers.RowParallelLinear"
TE_COLUMN = "megatron.core.extensions.transformer_engine.TEColumnParallelLinear"
TE_NORM_COLUMN = "megatron.core.extensions.transformer_engine.TELayerNormColumnParallelLinear"
TE_ROW = "megatron.core.extensions.transformer_engine.TERowParallelLinear"
TE_RMS_NORM = "transformer_engine.pytorch.module.rmsnorm.RMSNorm"
OWN_NORM = "rlcore.models._layers.Norm"
OWN_RESIDUAL_ADD = "rlcore.models._layers.ResidualAdd"

_MAKERS = ("megatron.core.", "transformer_engine.", "torch.", "contextlib", "rlcore.models.")
# Under these settings, the same modules compute or round in another way.
_UNUSUAL_SETTINGS = (
    "attention_output_gate",
    "batch_invariant_mode",
    "enable_mhc_connections",
    "fp32_residual_connection",
    "fused_residual_rmsnorm",
    "fused_single_qkv_rope",
    "inference_fuse_tp_communication",
    "test_mode",
    "wide_residual",
)


def is_autocasting(device: torch.device) -> bool:
    """By torch, or by Transformer Engine to FP8."""
    if torch.is_autocast_enabled(device.type):
        return True
    base = sys.modules.get("transformer_engine.pytorch.module.base")
    state = getattr(base, "FP8GlobalStateManager", None)
    return state is not None and bool(state.is_fp8_enabled() or state.is_fp8_calibration())


class KnownModules:
    """Each answer holds for as long as the snapshot is current."""

    def __init__(self, view: ModelView, snapshot: Snapshot) -> None:
        self.read, self._watch = snapshot.read, snapshot.watch
        self._methods: dict[type, set[str] | None] = {}
        self._knows_any = (
            installed_version() <= NEWEST_TESTED
            and not is_autocasting(view.device)
            and self._is_usual(view.config)  # which a norm does not hold
        )
        self._global_hooks = (
            nn.modules.module._global_forward_pre_hooks,
            nn.modules.module._global_forward_hooks,
        )
        for hooks in self._global_hooks:
            self._watch(hooks)
        # DDP's hooks gather parameters, and have nothing to do under `whole_parameters`.
        self._idle_hooks = {
            handle.id
            for chunk in view.chunks
            for wrapper in wrappers(chunk)
            for handle in getattr(wrapper, "remove_forward_pre_hook_handles", {}).values()
        }

    def is_one_of(self, module: Any, *names: str) -> bool:
        """Of one of these very classes, with no method replaced, no quantized weight and no unusual
        setting. It may have hooks.
        """
        kind = type(module)
        if not self._knows_any or f"{kind.__module__}.{kind.__name__}" not in names:
            return False
        if kind not in self._methods:
            self._methods[kind] = self._own_methods(kind)
        methods = self._methods[kind]
        return (
            methods is not None
            and methods.isdisjoint(vars(module))
            and all(x is None or type(x) is nn.Parameter for x in module._parameters.values())
            and self.read(module, "te_quant_params") is None
            and self._is_usual(self.read(module, "config"))
        )

    def has_hooks(self, module: nn.Module) -> bool:
        pre_hooks = [
            hook
            for key, hook in module._forward_pre_hooks.items()
            # In decoding, a layer gets no rotary table to take its columns from.
            if key not in self._idle_hooks and not isinstance(hook, OwnAngles)
        ]
        return bool(pre_hooks or module._forward_hooks or any(self._global_hooks))

    def can_skip(self, module: Any, name: str) -> bool:
        """Whether nobody would miss a call of it."""
        return self.is_one_of(module, name) and not self.has_hooks(module)

    def _is_usual(self, config: Any) -> bool:
        if config is None:
            return True
        self._watch(vars(config))
        return (
            not any(getattr(config, name, None) for name in _UNUSUAL_SETTINGS)
            and getattr(config, "cuda_graph_impl", "none") == "none"
            and getattr(config, "gtp_weight_remat_size", 1) == 1
        )

    def _own_methods(self, kind: type) -> set[str] | None:
        """Their names, or None if somebody has replaced one."""
        methods: dict[str, Any] = {}
        for base in reversed(kind.__mro__):
            if base not in nn.Module.__mro__ and base.__module__.startswith(_MAKERS):
                self._watch(vars(base))
                methods |= vars(base)
        methods = {
            name: getattr(value, "__func__", value)
            for name, value in methods.items()
            if _is_method(value) and name != "__init__"
        }
        return set(methods) if all(map(_is_by_its_makers, methods.values())) else None


def _is_method(attribute: Any) -> bool:
    """Some, such as a `partialmethod`, become callable only once they are bound."""
    if isinstance(attribute, type | functools.cached_property):
        return False
    return callable(attribute) or inspect.ismethoddescriptor(attribute)


def _is_by_its_makers(function: Any) -> bool:
    """By its globals, since `functools.wraps` copies `__module__`."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    wrapped = getattr(function, "__wrapped__", None)
    return home.startswith(_MAKERS) and (wrapped is None or _is_by_its_makers(wrapped))
