"""What PEFT's adapter_config.json means, read and written."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ..._checks import check_choice, check_int, check_positive, check_type
from ._adapter import LoraSize

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."  # of every tensor's name

_HONOURED = """peft_type r lora_alpha use_rslora rank_pattern alpha_pattern target_modules
    exclude_modules layers_to_transform layers_pattern lora_dropout bias modules_to_save
    init_lora_weights task_type"""
# These say where the adapter came from, or matter only beside a field that is refused.
_WITHOUT_EFFECT = """auto_mapping peft_version base_model_name_or_path revision inference_mode
    runtime_config megatron_core qalora_group_size eva_config ensure_weight_tying"""
# The other ways to start, such as PiSSA's, change the base weights or how the adapter trains.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
CLASSIFIER_TASKS = ("TOKEN_CLS", "SEQ_CLS")
_TASKS = (None, "CAUSAL_LM", "FEATURE_EXTRACTION", *CLASSIFIER_TASKS)


def ends_with(module: str, targets: Iterable[str]) -> bool:
    return any(module == target or module.endswith(f".{target}") for target in targets)


def read_sizes(
    config: Mapping[str, Any], projections: Iterable[str], prefix: str = "model."
) -> dict[str, LoraSize]:
    """Of those projections that the config adapts.

    In the class that it was made for, `prefix` stands for a causal LM's "model.".
    A field that is in use and unknown here is refused.
    """
    _check_fields(config)
    sizes = {}
    for projection in projections:
        name = prefix + projection.removeprefix("model.")
        if _is_target(config, name):
            rank = _look_up(config, name, "r", "rank_pattern")
            alpha = _look_up(config, name, "lora_alpha", "alpha_pattern")
            check_int("r", rank)
            check_positive("lora_alpha", alpha)
            # rsLoRA divides by the root of the rank.
            sizes[projection] = LoraSize(
                rank, alpha * math.sqrt(rank) if config.get("use_rslora") else float(alpha)
            )
    return sizes


def _check_fields(config: Mapping[str, Any]) -> None:
    check_choice("peft_type", config.get("peft_type"), ("LORA",))
    for field, value in config.items():
        if value and field not in (*_HONOURED.split(), *_WITHOUT_EFFECT.split()):
            raise ValueError(f"{field}={value!r} is not supported")
    check_choice("task_type", config.get("task_type"), _TASKS)
    check_choice("bias", config.get("bias", "none"), ("none",))
    check_choice("init_lora_weights", config.get("init_lora_weights", True), _PLAIN_STARTS)
    check_dropout("lora_dropout", config.get("lora_dropout") or 0)
    check_type("use_rslora", config.get("use_rslora"), bool, optional=True)
    check_type("modules_to_save", config.get("modules_to_save"), list, optional=True)
    if not config.get("target_modules"):
        raise ValueError("target_modules is missing")


def check_dropout(name: str, value: Any) -> None:
    check_positive(name, value, or_zero=True)
    if value > 1:
        raise ValueError(f"{name} must be at most 1, not {value}")


def saved_whole(config: Mapping[str, Any], module: str) -> list[str]:
    """The entries of `modules_to_save` that name this module, or one that it is a part of.

    PEFT lists the heads of all kinds of classifier there, whether or not the model has them.
    """
    parts = module.split(".")
    paths = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
    names = map(str, config.get("modules_to_save") or ())
    return [name for name in names if any(path.endswith(name) for path in paths)]


def _matches(config: Mapping[str, Any], field: str, module: str) -> bool:
    """A string is a regular expression for the whole name, and a list holds the ends of names."""
    value = config.get(field) or []
    if isinstance(value, str):
        return value.lower() == "all-linear" or re.fullmatch(value, module) is not None
    check_type(field, value, list)
    return ends_with(module, value)


def _is_target(config: Mapping[str, Any], module: str) -> bool:
    if _matches(config, "exclude_modules", module) or not _matches(
        config, "target_modules", module
    ):
        return False
    targets, layers = config["target_modules"], config.get("layers_to_transform")
    if layers in (None, []) or isinstance(targets, str) or module in targets:
        return True
    check_choice("layers_pattern", config.get("layers_pattern") or "layers", ("layers", ["layers"]))
    number = int(module.partition("layers.")[2].split(".")[0])
    return number in (layers if isinstance(layers, list) else [layers])


def _look_up(config: Mapping[str, Any], module: str, field: str, patterns_field: str) -> Any:
    """The first pattern that matches the end of the name wins.

    PEFT's default is 8 for both fields.
    """
    patterns = config.get(patterns_field) or {}
    check_type(patterns_field, patterns, dict)
    matching = (
        value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module)
    )
    return next(matching, config.get(field, 8))


def describe(
    sizes: Mapping[str, LoraSize],
    projections: Collection[str],
    *,
    experts: bool,
    multimodal: bool = False,
) -> dict[str, Any]:
    """The fields that `read_sizes` turns back into `sizes`.

    Targets are named in full where the end of a name might also fit an expert or a vision tower.
    """
    usual = statistics.mode(sizes.values())
    targets = sorted({name.rpartition(".")[2] for name in sizes})
    also_names_experts = experts and any(".mlp." in name for name in sizes)
    also_names_others = any(ends_with(name, targets) and name not in sizes for name in projections)
    if multimodal or also_names_experts or also_names_others:
        targets = sorted(sizes)
    return {
        "peft_type": "LORA",
        "r": usual.rank,
        "lora_alpha": int(usual.alpha) if usual.alpha.is_integer() else usual.alpha,
        "target_modules": targets,
        "rank_pattern": {
            name: size.rank for name, size in sorted(sizes.items()) if size.rank != usual.rank
        },
        "alpha_pattern": {
            name: size.alpha for name, size in sorted(sizes.items()) if size.alpha != usual.alpha
        },
        "bias": "none",
    }
