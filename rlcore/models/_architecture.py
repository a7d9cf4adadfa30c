"""From a Hugging Face config to Megatron's, refusing whatever would not give the same model."""

from __future__ import annotations

import copy
import warnings
from dataclasses import dataclass
from typing import Any

import torch

# By model_type, how transformers' class names begin.
FAMILIES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen3_moe": "Qwen3Moe"}


@dataclass(frozen=True)
class Architecture:
    settings: dict[str, Any]  # for TransformerConfig
    vocab_size: int
    max_length: int
    tied: bool
    rope_parameters: dict[str, Any]
    inverse_frequencies: torch.Tensor


def read_architecture(stored: dict[str, Any]) -> Architecture:
    family = stored.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise ValueError(f"the architecture {family!r} is not supported, only {', '.join(FAMILIES)}")
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    _check_stored(stored)
    # This fills in each family's defaults and renames old keys, in place.
    config: Any = AutoConfig.for_model(**copy.deepcopy(stored))
    _check_supported(config)

    rope = config.rope_parameters
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    settings = {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_attention_heads": config.num_attention_heads,
        "num_query_groups": config.num_key_value_heads,
        "kv_channels": head_size,
        "normalization": "RMSNorm",
        "layernorm_epsilon": config.rms_norm_eps,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "add_qkv_bias": family == "qwen2",
        "qk_layernorm": family.startswith("qwen3"),
        "hidden_dropout": 0.0,
        "attention_dropout": config.attention_dropout or 0.0,
    }
    if family == "qwen3_moe" and config.num_experts > 0:
        settings |= _expert_settings(config)
    if rope["rope_type"] == "default":
        frequencies = 1 / rope["rope_theta"] ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)
    else:
        frequencies, _ = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    sizes = (config.vocab_size, config.max_position_embeddings)
    return Architecture(settings, *sizes, config.tie_word_embeddings, rope, frequencies)


def _refuse(unsupported: dict[str, Any]) -> None:
    for name, present in unsupported.items():
        if present:
            raise ValueError(f"{name} is not supported")


def _check_stored(stored: dict[str, Any]) -> None:
    """Fields that change how the others are read."""
    per_layer = (stored.get("per_layer_config") or {}).values()
    rope = stored.get("rope_scaling") or stored.get("rope_parameters") or {}
    _refuse(
        {
            "configuration_files": stored.get("configuration_files"),
            "quantization_config": stored.get("quantization_config"),
            "per_layer_config": any(value != stored.get(name) for layer in per_layer for name, value in layer.items()),
            "rope_parameters by layer type": isinstance(rope, dict) and "full_attention" in rope,
        }
    )


def _check_supported(config: Any) -> None:
    family, rope = config.model_type, config.rope_parameters
    layer_types = set(getattr(config, "layer_types", None) or ()) - {"full_attention"}
    slides = "sliding_attention" in layer_types or (family == "qwen3_moe" and config.sliding_window is not None)
    _refuse(
        {
            "sliding-window attention (use_sliding_window, layer_types)": slides,
            f"layer_types={sorted(layer_types)}": layer_types,
            "bidirectional attention (is_causal)": not getattr(config, "is_causal", True),
            f"hidden_act={config.hidden_act!r}": config.hidden_act not in ("silu", "swish"),
            f"rope_type={rope['rope_type']!r}": rope["rope_type"] not in ("default", "llama3", "linear"),
            "partial_rotary_factor": rope.get("partial_rotary_factor", 1) != 1,
            "attention_bias": getattr(config, "attention_bias", False) and family != "qwen2",
            "mlp_bias": getattr(config, "mlp_bias", False),
        }
    )


def warn_of_ignored_fields(stored: dict[str, Any]) -> None:
    """Fields that transformers' forward pass ignores as rlcore does, but that it heeds elsewhere."""
    if any(name.startswith("AutoModel") for name in stored.get("auto_map") or ()):
        warnings.warn("auto_map is ignored: rlcore does not run a checkpoint's own code", stacklevel=1)
    for name, families in (("sliding_window", ("llama",)), ("attention_chunk_size", ("llama", "qwen3_moe"))):
        if stored.get(name) and stored["model_type"] in families:
            warnings.warn(f"{name} is ignored, though it limits the cache in transformers' generate", stacklevel=1)


def head_takes_bias(stored: dict[str, Any]) -> bool:
    """Whether transformers gives this checkpoint's `score` layer a bias."""
    per_sequence = any(name.endswith("ForSequenceClassification") for name in stored.get("architectures") or ())
    return not per_sequence and stored.get("token_classification_bias", True)


def _expert_settings(config: Any) -> dict[str, Any]:
    def is_sparse(layer: int) -> bool:
        return layer not in config.mlp_only_layers and (layer + 1) % config.decoder_sparse_step == 0

    return {
        "num_moe_experts": config.num_experts,
        "moe_ffn_hidden_size": config.moe_intermediate_size,
        "moe_router_topk": config.num_experts_per_tok,
        "moe_router_pre_softmax": not config.norm_topk_prob,
        "moe_layer_freq": [int(is_sparse(layer)) for layer in range(config.num_hidden_layers)],
        # As in transformers, the auxiliary loss is off unless the config asks for the router's logits.
        "moe_aux_loss_coeff": config.router_aux_loss_coef if config.output_router_logits else 0.0,
        "moe_router_dtype": "fp32",
        "moe_token_dispatcher_type": "alltoall",
    }


def check_routing(settings: dict[str, Any]) -> None:
    """Megatron refuses this too, but in the words of its command line."""
    other_router = settings.keys() & {"moe_router_score_function", "moe_router_load_balancing_type"}
    if settings.get("moe_router_topk") == 1 and not (settings.get("moe_router_pre_softmax") or other_router):
        raise ValueError("norm_topk_prob with num_experts_per_tok=1 is not supported: the router would not learn")


def check_divisible(settings: dict[str, Any]) -> None:
    tp, ep = settings["tensor_model_parallel_size"], settings["expert_model_parallel_size"]
    if ep > 1 and not settings.get("num_moe_experts"):
        raise ValueError(
            f"ep = {ep} shares out experts, but this model is dense; "
            "use ep=1, or pass expert_model_parallel_size=1 to load it beside an MoE model"
        )
    stages = settings["pipeline_model_parallel_size"] * (settings["virtual_pipeline_model_parallel_size"] or 1)
    uneven = (
        "num_layers_in_first_pipeline_stage",
        "num_layers_in_last_pipeline_stage",
        "pipeline_model_parallel_layout",
    )
    for what, size, parts, name in (
        ("attention heads", settings["num_attention_heads"], tp, "tp"),
        ("key-value heads", settings["num_query_groups"], tp, "tp"),
        ("MLP columns", settings["ffn_hidden_size"], tp, "tp"),
        ("layers", settings["num_layers"], 1 if any(map(settings.get, uneven)) else stages, "pp x vpp"),
        ("experts", settings.get("num_moe_experts") or 1, ep, "ep"),
    ):
        if size % parts:
            raise ValueError(f"the model's {size} {what} are not divisible by {name} = {parts}")
