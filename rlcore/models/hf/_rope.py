"""A config's RoPE, which all layers share or which depends on a layer's type."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._family import Family


class Rope(NamedTuple):
    layer_type: str | None  # None if all layers share it
    parameters: dict[str, Any]  # as the config has them
    inverse_frequencies: Tensor
    scale: float  # of the rotated columns


def rope_parameters(family: Family) -> dict[str | None, dict[str, Any]]:
    """By each type of layer that the model has, or under None if all layers share them."""
    stated = family.config.rope_parameters
    layer_types = getattr(family.config, "layer_types", None) or ()
    if not any(layer_type in stated for layer_type in layer_types):
        return {None: stated}
    for layer_type in layer_types:
        if not stated.get(layer_type):
            raise ValueError(f"rope_parameters with none for {layer_type} is not supported")
    return {layer_type: stated[layer_type] for layer_type in layer_types}


def read_ropes(family: Family) -> list[Rope]:
    """One for each layer, or a single one that has no `layer_type`."""
    ropes = {kind: _read_rope(family, kind, own) for kind, own in rope_parameters(family).items()}
    return [ropes[None]] if None in ropes else [ropes[kind] for kind in family.config.layer_types]


def _read_rope(family: Family, layer_type: str | None, parameters: dict[str, Any]) -> Rope:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config, rope_type = family.config, parameters["rope_type"]
    if rope_type == "default":
        whole = getattr(config, "head_dim", None) or family.head_size
        size = int(whole * parameters.get("partial_rotary_factor", 1))
        exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
        return Rope(layer_type, parameters, 1 / parameters["rope_theta"] ** exponents, 1.0)
    if rope_type not in ROPE_INIT_FUNCTIONS:
        raise ValueError(f"rope_type={rope_type!r} is not supported, nor known to transformers")
    frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](config, layer_type=layer_type)
    return Rope(layer_type, parameters, frequencies, scale)


def join_frequencies(ropes: Sequence[Rope]) -> tuple[Tensor, dict[str | None, range]]:
    """Those of each type of layer, one after another, and where each type's are."""
    by_type = {rope.layer_type: rope.inverse_frequencies for rope in ropes}
    places, start = {}, 0
    for layer_type, frequencies in by_type.items():
        places[layer_type] = range(start, start + len(frequencies))
        start += len(frequencies)
    return torch.cat(list(by_type.values())), places
