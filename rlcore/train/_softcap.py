"""Keeps a final soft cap from being applied twice, or forgotten."""

from __future__ import annotations

from .._checks import warn_once
from .._megatron import ModelView, can_defer_head


def check_softcap(view: ModelView, softcap: float | None) -> None:
    """Megatron Core has no final soft cap. Megatron-Bridge's Gemma 2 names one in its config, for its output layer."""
    declared = getattr(view.config, "final_logit_softcapping", None)
    if not declared or not view.is_last_stage:
        return
    setting = f"the model's config has final_logit_softcapping={declared}"
    if can_defer_head(view.chunks[-1]):  # so its logits are a plain product
        if softcap is None:
            warn_once(f"{setting}, but its output layer does not apply it; pass softcap={declared}")
    elif softcap is not None:
        layer = type(getattr(view.cores[-1], "output_layer", None))
        if layer.__name__ != "ColumnParallelLinear":
            raise ValueError(f"{setting} for its {layer.__name__}, so softcap={softcap} would cap the logits twice")
        warn_once(f"{setting}; if its own code applies that, softcap={softcap} caps the logits twice")
