"""What makes a model the same one on another layout, and where a rank stands in its layout."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from .._distributed import group_rank, group_size
from .._megatron import ModelView
from .._megatron.state import Shard

# A key in checkpoints' manifests. Under other words, a stored value would no longer be compared.
ROPE_KEY = "the mean log of the RoPE frequencies"

# These change what a model computes, though its tensors may keep their shapes.
_SETTINGS = [
    "params_dtype",
    "num_layers",
    "num_attention_heads",
    "num_query_groups",
    "kv_channels",
    "normalization",
    "layernorm_epsilon",
    "layernorm_zero_centered_gamma",
    "activation_func",
    "activation_func_clamp_value",
    "gated_linear_unit",
    "glu_linear_offset",
    "apply_residual_connection_post_layernorm",
    "rotary_interleaved",
    "no_rope_freq",
    "qk_l2_norm",
    "softmax_scale",
    "softmax_type",
    "window_size",
    "window_attn_skip_freq",
    "attn_logit_softcapping",
]
_MOE_SETTINGS = [
    "moe_router_topk",
    "moe_router_pre_softmax",
    "moe_router_score_function",
    "moe_router_topk_scaling_factor",
    "moe_router_num_groups",
    "moe_router_group_topk",
    "moe_apply_probs_on_input",
]


class Identity(NamedTuple):
    settings: dict[str, str]
    shapes: dict[str, list[int]]  # of the whole tensors, without the vocabulary's padding


def own_identity(view: ModelView, shards: Iterable[Shard]) -> Identity:
    """This rank's part.

    A module adds to the settings through a dict named `checkpoint_settings`.
    """
    names = _SETTINGS + (_MOE_SETTINGS if view.config.num_moe_experts else [])
    settings = {name: getattr(view.config, name) for name in names if hasattr(view.config, name)}
    settings["vocab_size"] = view.stored_vocab_size
    rotary = getattr(view.cores[0], "rotary_pos_emb", None)
    if (frequencies := getattr(rotary, "inv_freq", None)) is not None:
        # Rounded, since machines differ in the last bits.
        settings[ROPE_KEY] = round(float(frequencies.double().log().mean()), 3)
    for module in view.modules():
        settings |= getattr(module, "checkpoint_settings", {})
    shapes = {
        shard.key: unpadded(shard.whole_shape, view) if shard.padded else shard.whole_shape
        for shard in shards
    }
    return Identity(
        {name: _words(x) for name, x in settings.items()},
        {key: list(x) for key, x in shapes.items()},
    )


def unpadded(shape: tuple[int, ...], view: ModelView) -> tuple[int, ...]:
    return (min(shape[0], view.stored_vocab_size), *shape[1:])


def _words(value: Any) -> str:
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(list(value) if isinstance(value, tuple) else value)


def join(parts: Iterable[Identity]) -> Identity:
    whole = Identity({}, {})
    for part in parts:
        whole.settings.update(part.settings)
        whole.shapes.update(part.shapes)
    return whole


def difference(stored: Identity, own: Identity) -> str | None:
    """A setting that only one side has is passed over, since Megatron's versions have different
    ones.
    """
    for extra, words in (
        (stored.shapes.keys() - own.shapes.keys(), "it has {}, which the model lacks"),
        (own.shapes.keys() - stored.shapes.keys(), "it lacks the model's {}"),
    ):
        if extra:
            more = f" and {len(extra) - 1} more" if len(extra) > 1 else ""
            hint = (
                "; both need the same adapters"
                if any("lora" in key or "adapter" in key for key in extra)
                else ""
            )
            return words.format(min(extra) + more) + hint
    for theirs, ours in zip(stored, own):
        for name, value in theirs.items():  # type: ignore[attr-defined]
            if ours.get(name, value) != value:  # type: ignore[attr-defined]
                return f"{name} is {value} there, but {ours[name]} here"  # type: ignore[index]
    return None


def check_same_model(checkpoint: Path, stored: Identity, own: Identity) -> None:
    if found := difference(stored, own):
        raise ValueError(f"{checkpoint} is another model's checkpoint: {found}")


def layout_of(view: ModelView) -> dict[str, Any]:
    sizes = {
        name: group_size(group) for name, group in zip(("tp", "cp", "pp", "dp"), view.all_ranks)
    }
    experts = {
        "ep": view.config.expert_model_parallel_size,
        "expert_tp": view.config.expert_tensor_parallel_size,
    }
    return sizes | experts | {"vpp": len(view.chunks), "device": view.device.type}


def place_of(view: ModelView) -> tuple[int, int]:
    """This rank's index among the model's ranks, replica after replica, and their number."""
    rank, ranks = 0, 1
    for group in view.all_ranks:
        rank, ranks = rank + ranks * group_rank(group), ranks * group_size(group)
    return rank, ranks
