"""Builds what a family only declares: its norms, its scales and its RoPE."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from .._checks import check_choice
from .._megatron.build import (
    remove_norm,
    scale_rotated_columns,
    set_rotary_frequencies,
    with_options,
)
from .._megatron.step import take_own_angles
from ._family import Family
from ._layers import NormOverHeads, ResidualAdd
from .hf import Rope, join_frequencies


def scales_of(family: Family, head: str) -> dict[str, float]:
    """Those that bear on a model with this head."""
    scales = {name: float(scale) for name, scale in family.scales().items()}
    for name in scales:
        check_choice("a key of scales()", name, ("embedding", "residual", "logits"))
    if head == "value":
        scales.pop("logits", None)
    return scales


def edit_norms(family: Family, layer: Any, config: Any, norm: type) -> None:
    """`layer` is Megatron's `TransformerLayerSubmodules`, and `norm` the class of its norms."""
    from megatron.core.transformer import ModuleSpec

    scale = family.scales().get("residual", 1)
    for half, slot in (("attention", "self_attn_bda"), ("mlp", "mlp_bda")):
        if f"before_{half}" not in family.layer_norms:
            remove_norm(layer, before=half)
        own_norm = norm if f"after_{half}" in family.layer_norms else None
        if own_norm or scale != 1:
            options = {"config": config, "norm": own_norm, "scale": scale}
            setattr(layer, slot, ModuleSpec(ResidualAdd, params=options))
    if family.qk_norm_spans_heads and config.qk_layernorm:
        attention = layer.self_attention.submodules
        attention.q_layernorm = with_options(NormOverHeads, heads=config.num_attention_heads)
        attention.k_layernorm = with_options(NormOverHeads, heads=config.num_query_groups)


def apply_scales(model: Any, scales: dict[str, float]) -> None:
    """Those outside the layers. The weights stay as the checkpoint has them."""
    model.checkpoint_settings = {f"the {name} scale": round(x, 6) for name, x in scales.items()}
    if model.pre_process and scales.get("embedding", 1) != 1:
        # Gemma was trained with the scale in 16 bits, so transformers rounds it too.
        rounded = torch.tensor(scales["embedding"], dtype=model.config.params_dtype, device="cpu")
        model.embedding.register_forward_hook(functools.partial(_scale_output, float(rounded)))
    # The head is linear, so its input can take the scale, and it can still be fused.
    if (norm := model.decoder.final_layernorm) is not None and scales.get("logits", 1) != 1:
        norm.register_forward_hook(functools.partial(_scale_output, scales["logits"]))


def _scale_output(scale: float, _module: Any, _inputs: Any, output: Tensor) -> Tensor:
    return output * scale


def apply_ropes(model: Any, ropes: list[Rope], device: torch.device) -> None:
    """`ropes` has one for all layers, or one for each."""
    frequencies, places = join_frequencies(ropes[: model.config.num_layers])
    set_rotary_frequencies(model, frequencies.to(device))
    for layer in model.decoder.layers:
        attention, index = layer.self_attention, layer.layer_number - 1
        if not hasattr(attention, "core_attention"):
            continue
        rope = ropes[0] if None in places else ropes[index]
        if rope.scale != 1:
            width = 2 * len(rope.inverse_frequencies)
            scale_rotated_columns(attention.core_attention, width, rope.scale)
        if len(places) > 1:
            take_own_angles(attention, places[rope.layer_type])
        if rope.layer_type is not None:
            # In place of one YaRN factor. Rounded, since machines differ in the last bits.
            mean_log = float(rope.inverse_frequencies.double().log().mean())
            attention.core_attention.checkpoint_settings = {
                f"the mean log of layer {index}'s RoPE frequencies": round(mean_log, 3),
                f"layer {index}'s RoPE scale": round(rope.scale, 6),
            }
