"""From a Hugging Face config to Megatron's, refusing whatever would not give the same model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

_FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe")


@dataclass(frozen=True)
class Architecture:
    settings: dict[str, Any]  # for TransformerConfig
    vocab_size: int
    max_length: int
    tied: bool
    rotary_base: float
    inverse_frequencies: torch.Tensor


def read_architecture(stored: dict[str, Any]) -> Architecture:
    family = stored.get("model_type")
    if family not in _FAMILIES:
        raise ValueError(f"the architecture {family!r} is not supported, only {', '.join(_FAMILIES)}")
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config: Any = AutoConfig.for_model(**stored)  # fills in each family's defaults and renames old keys
    rope = config.rope_parameters
    window = getattr(config, "use_sliding_window", False) and getattr(config, "sliding_window", None)
    layer_types = getattr(config, "layer_types", None) or ()
    slides = "sliding_attention" in layer_types or (window and family == "qwen3_moe")
    unsupported = {
        "sliding-window attention (use_sliding_window)": slides,
        "quantization_config": stored.get("quantization_config"),
        f"hidden_act={config.hidden_act!r}": config.hidden_act not in ("silu", "swish"),
        f"rope_type={rope['rope_type']!r}": rope["rope_type"] not in ("default", "llama3", "linear"),
        "partial_rotary_factor": rope.get("partial_rotary_factor", 1) != 1,
        "attention_bias": getattr(config, "attention_bias", False) and family != "qwen2",
        "mlp_bias": getattr(config, "mlp_bias", False),
    }
    for name, present in unsupported.items():
        if present:
            raise ValueError(f"{name} is not supported")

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
        "attention_dropout": config.attention_dropout,
    }
    if family == "qwen3_moe":
        settings |= _expert_settings(config)
    if rope["rope_type"] == "default":
        frequencies = 1 / rope["rope_theta"] ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)
    else:
        frequencies, _ = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    sizes = (config.vocab_size, config.max_position_embeddings)
    return Architecture(settings, *sizes, config.tie_word_embeddings, rope["rope_theta"], frequencies)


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


def check_divisible(settings: dict[str, Any]) -> None:
    tp, ep = settings["tensor_model_parallel_size"], settings["expert_model_parallel_size"]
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
