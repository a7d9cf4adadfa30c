"""From a Hugging Face config to Megatron's, refusing whatever would not give the same model."""

from __future__ import annotations

import copy
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from ..._checks import warn_once
from .._family import Family, check_members, refuse
from ..families import FAMILIES
from ._rope import Rope, join_frequencies, read_ropes, rope_parameters

_ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # the others change with a batch's length
# vLLM's YaRN reads these, and transformers' does not. By the value at which they have no effect.
_YARN_FIELDS_OF_VLLM = {"attn_factor": 1, "extrapolation_factor": 1, "apply_yarn_scaling": True}
_SAME_AS = {"kimi_k2": "deepseek_v3"}  # families that differ from another only in name
_DEQUANTIZERS = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}  # transformers' classes


@dataclass(frozen=True)
class Architecture:
    family: Family
    settings: dict[str, Any]  # for TransformerConfig
    vocab_size: int
    max_length: int
    tied: bool
    rope_parameters: dict[str, Any]
    # One for all layers, or one for each. The scale of the former may be in `softmax_scale`.
    ropes: list[Rope]

    @property
    def inverse_frequencies(self) -> torch.Tensor:
        return join_frequencies(self.ropes)[0]


def under_known_type(stored: dict[str, Any]) -> dict[str, Any]:
    """With the `model_type` that transformers has a class for, unless this one is registered."""
    model_type = stored.get("model_type")
    if isinstance(model_type, str) and model_type in _SAME_AS and model_type not in FAMILIES:
        return stored | {"model_type": _SAME_AS[model_type]}
    return stored


def read_architecture(stored: dict[str, Any], name: str = "the-model") -> Architecture:
    """`name` is the model's on the hub, or its folder."""
    kind = _family_class(stored)
    _check_stored(kind, stored, name)
    whole = _read_config(kind, under_known_type(stored))
    try:
        return _describe(kind(whole), tied=getattr(whole, "tie_word_embeddings", False))
    except AttributeError as error:
        config = getattr(whole, kind.text_config) if kind.text_config else whole
        if error.obj is not config:
            raise
        words = (
            f"the family {kind.__name__} reads {error.name}, which {type(config).__name__} lacks"
        )
        if hasattr(config, "text_config"):
            words += "; for the text model in it, set text_config = 'text_config' in the family"
        raise ValueError(words) from error


def _family_class(stored: dict[str, Any]) -> type[Family]:
    model_type = under_known_type(stored).get("model_type")
    if isinstance(model_type, str) and model_type in FAMILIES:
        return FAMILIES[model_type]
    remedy = "rlcore.register_family adds others"
    if isinstance(stored.get("text_config"), dict):
        remedy += ", also those whose text model is in a text_config, as here"
    raise ValueError(
        f"the architecture {model_type!r} is not supported, only {', '.join(FAMILIES)}; {remedy}"
    )


def _read_config(kind: type[Family], stored: dict[str, Any]) -> Any:
    """transformers' config, with its defaults filled in and old keys renamed."""
    from transformers import CONFIG_MAPPING, AutoConfig

    model_type = stored["model_type"]
    if model_type not in CONFIG_MAPPING:
        raise ValueError(
            f"transformers has no config class for {model_type!r}; add one with AutoConfig.register"
        )
    try:
        whole = AutoConfig.for_model(**copy.deepcopy(stored))  # it writes to nested fields
    except Exception as error:  # its checks raise errors of many classes
        raise ValueError(f"transformers cannot read this {model_type} config: {error!r}") from error
    if kind.text_config and getattr(whole, kind.text_config, None) is None:
        raise ValueError(
            f"the family {kind.__name__} reads {kind.text_config}, which this config lacks"
        )
    return whole


def _describe(family: Family, *, tied: bool) -> Architecture:
    config, settings = family.config, family.settings()
    check_members(family)
    _check_supported(family, settings)
    ropes = read_ropes(family)
    first = ropes[0]
    rotates_all = (
        first.layer_type is None and 2 * len(first.inverse_frequencies) == family.head_size
    )
    if first.scale != 1 and rotates_all:
        # YaRN scales whole queries and keys, which the softmax's scale does at no cost.
        usual = settings.get("softmax_scale", family.head_size**-0.5)
        settings["softmax_scale"] = usual * first.scale**2
        ropes = [first._replace(scale=1.0)]
    return Architecture(
        family,
        settings,
        vocab_size=config.vocab_size,
        max_length=config.max_position_embeddings,
        tied=tied,
        rope_parameters=config.rope_parameters,
        ropes=ropes,
    )


def _check_not_quantized(kind: type[Family], stored: dict[str, Any], name: str) -> None:
    if not (quantization := stored.get("quantization_config")):
        return
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    if method not in _DEQUANTIZERS:
        raise ValueError(
            "quantization_config is not supported; dequantize the model with transformers, "
            "and save it"
        )
    loader, options = "AutoModelForCausalLM", "dtype='bfloat16', quantization_config=config"
    if known_type := _SAME_AS.get(stored.get("model_type", "")):
        # Under its own type, transformers would leave the experts at random values.
        loader = FAMILIES[known_type].class_name + "ForCausalLM"
        options += f", model_type={known_type!r}"
    tokenizer = "AutoTokenizer"
    if kind.text_config:  # the class for a causal LM would drop the vision tower
        loader, tokenizer = kind.class_name + "ForConditionalGeneration", "AutoProcessor"
    lines = [
        "import transformers",
        f"config = transformers.{_DEQUANTIZERS[method]}(dequantize=True)",
        f"model = transformers.{loader}.from_pretrained({name!r}, {options})",
        "model.save_pretrained('dequantized', save_original_format=False)",
        f"transformers.{tokenizer}.from_pretrained({name!r}).save_pretrained('dequantized')",
    ]
    raise ValueError(
        f"quantization_config ({method}) is not supported. These lines write the model in bfloat16 "
        "to the folder 'dequantized', which rlcore loads:\n\n    " + "\n    ".join(lines)
    )


def _refuse_unless_waived(kind: type[Family], checks: dict[str, dict[str, Any]]) -> None:
    """`checks` has what `refuse` takes, under the names in `SHARED_CHECKS`."""
    for name, unsupported in checks.items():
        if name not in kind.waived_checks:
            refuse(unsupported)


def _check_stored(kind: type[Family], stored: dict[str, Any], name: str) -> None:
    """Fields that change how the others are read, here and in a nested config."""
    if "quantization_config" not in kind.waived_checks:
        _check_not_quantized(kind, stored, name)
    per_layer = (stored.get("per_layer_config") or {}).values()
    varies = any(value != stored.get(key) for layer in per_layer for key, value in layer.items())
    rope = stored.get("rope_scaling") or stored.get("rope_parameters")
    by_type = isinstance(rope, dict) and any(isinstance(own, dict) for own in rope.values())
    _refuse_unless_waived(
        kind,
        {
            "configuration_files": {"configuration_files": stored.get("configuration_files")},
            "per_layer_config": {"per_layer_config": varies},
            "rope_parameters": {
                "rope_parameters by layer type": by_type and not kind.rope_by_layer_type
            },
        },
    )
    if isinstance(nested := stored.get(kind.text_config or "text_config"), dict):
        _check_stored(kind, nested, name)


def _check_supported(family: Family, settings: dict[str, Any]) -> None:
    """What any family's config may say, whether or not the family has looked at it."""
    config, ropes = family.config, rope_parameters(family)
    known = {*family.layer_types, *["sliding_attention"] * ("window_size" in settings)}
    unknown = set(getattr(config, "layer_types", None) or ()) - known
    no_window = "sliding_attention" in unknown
    is_causal = getattr(config, "is_causal", True)
    rope_types = [rope["rope_type"] for rope in ropes.values()]
    is_partial = any(rope.get("partial_rotary_factor", 1) != 1 for rope in ropes.values())
    # transformers passes over these, and gives each type of layer its default RoPE.
    for_all = None not in ropes and {"rope_type", "rope_theta"} & config.rope_parameters.keys()
    _refuse_unless_waived(
        type(family),
        {
            "layer_types": {
                "sliding_attention in layer_types, with no sliding window,": no_window,
                f"layer_types={sorted(unknown)}": unknown,
            },
            "is_causal": {"bidirectional attention (is_causal)": not is_causal},
            "rope_type": {f"rope_type={kind!r}": kind not in _ROPE_TYPES for kind in rope_types},
            "rope_parameters": {
                f"rope_parameters for all layers, where {family.model_type} reads them "
                "by layer type,": for_all
            },
            "partial_rotary_factor": {
                f"partial_rotary_factor in {family.model_type}": (
                    is_partial and not family.partial_rotary
                )
            },
        },
    )


def warn_of_ignored_fields(stored: dict[str, Any], architecture: Architecture) -> None:
    """Fields that transformers' forward pass ignores as rlcore does, but that it heeds
    elsewhere.
    """
    if any(name.startswith("AutoModel") for name in stored.get("auto_map") or ()):
        warnings.warn(
            "auto_map is ignored: rlcore does not run a checkpoint's own code", stacklevel=1
        )
    of_vllm = [
        f"{name}={rope[name]}"
        for rope in rope_parameters(architecture.family).values()
        for name, neutral in _YARN_FIELDS_OF_VLLM.items()
        if rope["rope_type"] == "yarn" and rope.get(name) not in (None, neutral)
    ]
    if stored.get("dual_chunk_attention_config"):
        of_vllm.append("dual_chunk_attention_config")
    if of_vllm:
        warn_once(
            f"like transformers, rlcore ignores {' and '.join(of_vllm)} in config.json. vLLM may "
            "apply it, and then samples from another model; remove it from the sampler's config"
        )
    config = architecture.family.config
    if getattr(config, "layer_types", None) or "window_size" in architecture.settings:
        return
    for name in ("sliding_window", "attention_chunk_size"):
        if getattr(config, name, None):
            warnings.warn(
                f"{name} is ignored, though it limits the cache in transformers' generate",
                stacklevel=1,
            )


def head_takes_bias(stored: dict[str, Any]) -> bool:
    """Whether transformers gives this checkpoint's `score` layer a bias."""
    per_sequence = is_saved_as(stored, "ForSequenceClassification")
    return not per_sequence and stored.get("token_classification_bias", True)


def is_saved_as(stored: dict[str, Any], class_ending: str) -> bool:
    return any(name.endswith(class_ending) for name in stored.get("architectures") or ())


def check_routing(settings: dict[str, Any]) -> None:
    """Megatron refuses this too, but in the words of its command line."""
    other_router = settings.keys() & {"moe_router_score_function", "moe_router_load_balancing_type"}
    if settings.get("moe_router_topk") == 1 and not (
        settings.get("moe_router_pre_softmax") or other_router
    ):
        raise ValueError(
            "norm_topk_prob with num_experts_per_tok=1 is not supported: the router would not learn"
        )


def check_divisible(settings: dict[str, Any]) -> None:
    tp, ep = settings["tensor_model_parallel_size"], settings["expert_model_parallel_size"]
    if ep > 1 and not settings.get("num_moe_experts"):
        raise ValueError(
            f"ep = {ep} shares out experts, but this model is dense; "
            "use ep=1, or pass expert_model_parallel_size=1 to load it beside an MoE model"
        )
    stages = settings["pipeline_model_parallel_size"] * (
        settings["virtual_pipeline_model_parallel_size"] or 1
    )
    uneven = (
        "num_layers_in_first_pipeline_stage",
        "num_layers_in_last_pipeline_stage",
        "pipeline_model_parallel_layout",
    )
    heads, key_heads = settings["num_attention_heads"], settings["num_query_groups"]
    if key_heads % tp and tp % key_heads:
        raise ValueError(
            f"the model's {key_heads} key-value heads are not divisible by tp = {tp}, "
            "nor tp by them"
        )
    stages = 1 if any(map(settings.get, uneven)) else stages
    if not settings["ffn_hidden_size"]:
        raise ValueError("the config has no intermediate_size; give ffn_hidden_size in settings()")
    shared_columns = settings.get("moe_shared_expert_intermediate_size") or 0
    for what, size, parts, name in (
        ("attention heads", heads, tp, "tp"),
        ("rows of q, k and v", (heads + 2 * key_heads) * settings["kv_channels"], tp, "tp"),
        ("MLP columns", settings["ffn_hidden_size"], tp, "tp"),
        ("columns of shared experts", shared_columns, tp, "tp"),
        ("layers", settings["num_layers"], stages, "pp x vpp"),
        ("experts", settings.get("num_moe_experts") or 1, ep, "ep"),
    ):
        if size % parts:
            raise ValueError(f"the model's {size} {what} are not divisible by {name} = {parts}")
