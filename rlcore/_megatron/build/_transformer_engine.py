"""When a model gets Transformer Engine's layers, and what goes with them."""

from __future__ import annotations

import contextlib
import itertools
import re
from typing import Any

import torch

from ..._override import override
from .._cpu import on_cuda
from .._importing import quiet_fallbacks
from .._versions import patch, patch_before

_GROUPED_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.linear_fc\d\.(weight|bias)(?P<number>\d+)")


def uses_transformer_engine(dtype: torch.dtype) -> bool:
    """Its fused attention takes no float32."""
    if dtype == torch.float32 or not on_cuda():
        return False
    with quiet_fallbacks():
        from megatron.core.extensions import transformer_engine

    return bool(transformer_engine.HAVE_TE)


def fusion_settings(settings: dict[str, Any]) -> dict[str, bool]:
    """Megatron's fusions for a model with these `TransformerConfig` settings.

    It leaves most of them off.

    Unfused, packed RoPE waits for the device several times a layer, and the experts run in a Python
    loop. A fusion stays off where it would ignore or refuse another setting.
    """
    if not uses_transformer_engine(settings["params_dtype"]):
        return {}
    has_experts = bool(settings.get("num_moe_experts"))
    return {
        # On packs, 0.16 does not tell the fused kernel about `rotary_interleaved`.
        "apply_rope_fusion": not settings.get("rotary_interleaved"),
        "bias_activation_fusion": _is_plain_swiglu(settings)
        and not settings.get("use_te_activation_func"),
        "moe_grouped_gemm": has_experts,
        "moe_permute_fusion": has_experts and not settings.get("batch_invariant_mode"),
    }


def _is_plain_swiglu(settings: dict[str, Any]) -> bool:
    """Fused, an offset and most other activations are errors, and 0.16 silently drops a clamp."""
    return (
        settings.get("activation_func") is torch.nn.functional.silu
        and bool(settings.get("gated_linear_unit"))
        and not settings.get("glu_linear_offset")
        and settings.get("activation_func_clamp_value") is None
    )


@patch_before((0, 21, 0))
def mark_grouped_experts(model: Any) -> None:
    """Grouped expert weights lack `tensor_model_parallel`, so under TP the gradient norm takes them
    for copies.
    """
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            parameter.tensor_model_parallel = True


@patch
def parameters_by_expert(chunk: Any) -> contextlib.AbstractContextManager[None]:
    """Lists grouped experts' parameters in the order of separate ones, for DDP to lay out its
    buffers by.

    The distributed optimizer can store its state by place in those buffers. In another order, state
    saved without `moe_grouped_gemm` would load into the wrong experts without an error.
    """
    matches = [(_GROUPED_EXPERT.fullmatch(item[0]), item) for item in chunk.named_parameters()]
    ordered = []
    for _, neighbours in itertools.groupby(
        matches, key=lambda pair: pair[0] and pair[0]["experts"]
    ):
        by_expert = sorted(neighbours, key=lambda pair: int(pair[0]["number"]) if pair[0] else 0)
        ordered += [item for _, item in by_expert]
    return override(chunk, named_parameters=lambda *_, **__: iter(ordered))
