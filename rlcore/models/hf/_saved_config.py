"""The config.json under which transformers computes what a model does, or a refusal if there is
none.
"""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch

from ..._megatron import ModelView
from .._layers import Norm
from .._unportable import CHANGE_THE_FUNCTION, settings_in_use
from ..families import FAMILIES
from ._architecture import (
    Architecture,
    head_takes_bias,
    is_saved_as,
    read_architecture,
    under_known_type,
)

# `load_pretrained` chooses these, but they bear only on training, precision or speed.
_FREE_SETTINGS = (
    "hidden_dropout",
    "moe_aux_loss_coeff",
    "moe_router_bias_update_rate",
    "moe_router_dtype",
    "moe_token_dispatcher_type",
)


def describe_decoder(view: ModelView, stored: dict[str, Any]) -> dict[str, Any]:
    """The config that the model was loaded from, with the overrides that transformers has a field
    for.
    """
    config, original = view.config, read_architecture(stored)
    loaded = original.settings
    saved = text = _with_dtype(under_known_type(stored), config.params_dtype)
    saved.pop("transformers_weights", None)
    # Some files, as Qwen2.5-VL's, have the text model's fields at the top, and stay so.
    if (nested := original.family.text_config) and saved.get(nested) is not None:
        text = saved[nested] = _with_dtype(saved[nested], config.params_dtype)
    # The model ran as transformers' own class does, whatever code came with the checkpoint.
    if "AutoTokenizer" in (code := saved.pop("auto_map", None) or {}):
        saved["auto_map"] = {"AutoTokenizer": code["AutoTokenizer"]}
    for setting, field, value in (
        ("num_layers", "num_hidden_layers", int(config.num_layers)),
        ("layernorm_epsilon", "rms_norm_eps", float(config.layernorm_epsilon)),
        ("attention_dropout", "attention_dropout", float(config.attention_dropout)),
        ("moe_router_topk", "num_experts_per_tok", int(config.moe_router_topk)),
        ("moe_router_pre_softmax", "norm_topk_prob", not config.moe_router_pre_softmax),
    ):
        if setting in loaded and getattr(config, setting) != loaded[setting]:
            text[field] = value
    if text.get("layer_types"):
        text["layer_types"] = text["layer_types"][: config.num_layers]

    architecture = read_architecture(saved)
    if lost := _lost_settings(config, architecture):
        family = architecture.family.class_name
        raise ValueError(
            f"transformers' {family} has no counterpart of {', '.join(lost)}, "
            "so it would be another model"
        )
    _check_modules(view, architecture)
    return architecture.family.saved_config(saved)


def _with_dtype(fields: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    others = {name: value for name, value in fields.items() if name != "torch_dtype"}
    return others | {"dtype": str(dtype).removeprefix("torch.")}


def changed_settings(view: ModelView, stored: dict[str, Any]) -> list[str]:
    """The overrides by which the model computes something else than the folder it came from."""
    return _lost_settings(view.config, read_architecture(stored))


def _lost_settings(config: Any, architecture: Architecture) -> list[str]:
    lost = settings_in_use(
        config, [name for name in CHANGE_THE_FUNCTION if name not in architecture.settings]
    )
    for name, wanted in architecture.settings.items():
        value = getattr(config, name)
        if name == "moe_layer_freq" and isinstance(value, int):
            value = [int(layer % value == 0) for layer in range(config.num_layers)]
        if name not in _FREE_SETTINGS and _definition(value) != _definition(wanted):
            lost.append(f"{name}={getattr(value, '__name__', value)!r}")
    balancing = config.moe_router_load_balancing_type
    if config.num_moe_experts and any(
        kind in balancing for kind in ("sinkhorn", "quantile_balancing")
    ):
        # These choose the experts, and add no loss.
        lost.append(f"moe_router_load_balancing_type={balancing!r}")
    return lost


def _definition(value: Any) -> Any:
    """A family's `settings()` may make its activation anew in each call."""
    if isinstance(value, functools.partial):
        return _definition(value.func), value.args, value.keywords
    if isinstance(value, torch.nn.Module):
        return type(value), repr(value)
    if code := getattr(value, "__code__", None):
        return code, value.__qualname__  # decorated functions share their wrapper's code
    return value


def _check_modules(view: ModelView, architecture: Architecture) -> None:
    """Modules copy some settings when they are built, so a later change to either side parts the
    two.
    """
    config = view.config
    if len(view.chunks) != (config.virtual_pipeline_model_parallel_size or 1):
        raise ValueError(f"save_pretrained needs all of the model's chunks, not {len(view.chunks)}")
    for module in view.modules():
        frequencies = getattr(module, "inv_freq", None)
        for name, changed in (
            ("layernorm_epsilon", type(module) is Norm and module.eps != config.layernorm_epsilon),
            (
                "moe_router_topk",
                getattr(module, "topk", config.moe_router_topk) != config.moe_router_topk,
            ),
            (
                "seq_len_interpolation_factor",
                getattr(module, "seq_len_interpolation_factor", None) is not None,
            ),
            (
                "num_layers",
                hasattr(module, "num_layers_per_pipeline_rank") and _lacks_layers(module),
            ),
            (
                "inv_freq",
                frequencies is not None
                and not frequencies.cpu().equal(architecture.inverse_frequencies),
            ),
        ):
            if changed:
                raise ValueError(
                    f"{name} was changed after loading, "
                    "so the saved config would not describe the model"
                )


def _lacks_layers(block: Any) -> bool:
    return len(block.layers) != block.num_layers_per_pipeline_rank


def describe_lm_head(config: dict[str, Any], *, tied: bool) -> dict[str, Any]:
    family, tying = FAMILIES[config["model_type"]], {"tie_word_embeddings": tied}
    kind = "ForConditionalGeneration" if family.text_config else "ForCausalLM"
    if (nested := family.text_config) and config.get(nested) is not None:
        # The whole model's class reads the outer field, and the text model's class the inner one.
        config = config | {nested: config[nested] | tying}
    return config | {"architectures": [family.class_name + kind]} | tying


def drops_bias(config: dict[str, Any], bias: torch.Tensor) -> bool:
    """Whether a value head can be saved as it came, in a class that has no bias."""
    return not head_takes_bias(config) and not bias.any()


def describe_value_head(config: dict[str, Any], *, has_bias: bool) -> dict[str, Any]:
    """A sequence classifier stays one if it can. Every other value model is a token classifier."""
    import transformers

    family = FAMILIES[config["model_type"]].class_name
    config = {name: value for name, value in config.items() if name != "num_labels"}
    if len(config.get("id2label") or ()) != 1:
        config |= {"id2label": {"0": "value"}, "label2id": {"value": 0}, "problem_type": None}
    if is_saved_as(config, "ForSequenceClassification"):
        if not has_bias:
            # The stored name stays: Gemma 3 has one class for text, and one with the vision tower.
            names = config["architectures"]
            known = all(hasattr(transformers, name) for name in names)
            own = [family + "ForSequenceClassification"]
            return config | {"architectures": names if known else own}
        warnings.warn(
            f"the value head's bias is not zero, and {family}ForSequenceClassification has none, "
            "so the model is saved "
            f"as {family}ForTokenClassification; to keep its class, "
            "freeze output_layer.bias before training",
            stacklevel=1,
        )
    model_type = config["model_type"]
    classifiers = transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING
    if transformers.CONFIG_MAPPING[model_type] not in classifiers:
        warnings.warn(
            f"transformers has no token classifier for {model_type}, so only rlcore can load this",
            stacklevel=1,
        )
    return config | {
        "architectures": [family + "ForTokenClassification"],
        "token_classification_bias": has_bias,
        "classifier_dropout": 0.0,  # transformers' default is 0.1
    }
