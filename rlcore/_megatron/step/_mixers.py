"""Whether Megatron's recurrent layers start afresh at each row of a pack.

They know only Megatron's own packs, and so never get a tree. Where they cannot take a pack, most
fail inside the schedule, while the other stages wait, and one lets the rows run together.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..._checks import warn_once
from ..._distributed import group_size
from .._versions import patch
from .._view import ModelView
from ._hybrid import has_part

_MAMBA = "MambaMixer"
_DELTA_PRODUCT = "GatedDeltaProductMixer"
# From 0.21 on, the base class also covers GatedDeltaNet2 and KimiDeltaAttention.
_MIXERS = (_MAMBA, _DELTA_PRODUCT, "GatedDeltaNet", "_GDNBase")
_REMEDY = "pass micro_batch_size in place of max_tokens"


def recurrent_mixers(view: ModelView) -> list[Any]:
    """Megatron's and their subclasses, wherever in this rank's chunks they are."""
    known = {kind for kind in set(map(type, view.modules())) if _megatrons_class(kind)}
    return [module for module in view.modules() if type(module) in known] if known else []


def check_packable(view: ModelView) -> None:
    for core in view.cores:
        if not _takes_packs(core):
            raise ValueError(
                f"{type(core).__name__}.forward takes no packed_seq_params, so the rows of a pack "
                f"would run together; {_REMEDY}"
            )
    for mixer in recurrent_mixers(view):
        if reason := why_rows_would_mix(mixer, group_size(view.cp)):
            raise ValueError(
                f"{type(mixer).__name__} cannot keep the rows of a pack apart: {reason}; {_REMEDY}"
            )
    for mixer in _unknown_mixers(view):
        # It may yet find the argument among its keywords, so this is no ground to refuse.
        if not any(_takes_packs(module, by_name=True) for module in mixer.modules()):
            warn_once(
                f"{type(mixer).__name__}.forward does not name packed_seq_params; unless it starts "
                f"afresh at their cu_seqlens, the rows of a pack run together, so {_REMEDY}"
            )


@patch
def why_rows_would_mix(mixer: Any, cp_size: int) -> str | None:
    """The mixers do not tell beforehand whether they can take a pack."""
    kind = _megatrons_class(type(mixer))
    assert kind is not None
    home: Any = sys.modules[kind.__module__]
    if kind.__name__ == _DELTA_PRODUCT:  # it wants a `seq_idx` from the caller
        return "its convolution does not read cu_seqlens"
    if kind.__name__ == _MAMBA:
        from megatron.core.ssm import mamba_context_parallel

        if not mixer.use_mem_eff_path:
            return "use_mamba_mem_eff_path is off"
        if cp_size > 1 and mamba_context_parallel.tex is None:
            return "under context parallelism, it needs Transformer Engine for that"
        return home._check_mamba_sequence_packing_support(for_inference_not_training=False)[1]
    if not hasattr(mixer, "_resolve_cu_seqlens"):
        return "in this version of Megatron, it takes no packs"
    if mixer.config.deterministic_mode:
        return "under deterministic_mode, its convolution does not read cu_seqlens"
    if getattr(mixer, "gdn_backend", None) == "torch":
        return "gdn_kernel_backend='torch' does not read cu_seqlens"
    return None


def _megatrons_class(kind: type) -> type | None:
    for base in kind.__mro__:
        if base.__name__ in _MIXERS and base.__module__.startswith("megatron.core."):
            return base
    return None


def _unknown_mixers(view: ModelView) -> Iterator[nn.Module]:
    """The user's own modules in the place of an attention or a recurrence."""
    for layer in view.layers():
        for name in ("self_attention", "mixer"):
            if has_part(layer, name):
                mixer = getattr(layer, name)
                if not type(mixer).forward.__module__.startswith(("megatron.core.", "rlcore.")):
                    yield mixer


def _takes_packs(module: nn.Module, *, by_name: bool = False) -> bool:
    parameters = inspect.signature(module.forward).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return "packed_seq_params" in parameters or (takes_any and not by_name)
