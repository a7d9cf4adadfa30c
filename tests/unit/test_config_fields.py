"""Every field of transformers' and Megatron's configs has been looked at. A new one fails here until it has."""

import dataclasses
import importlib
import inspect
import re

import pytest

from rlcore._megatron import import_megatron
from rlcore.models import Family, _family, _unportable
from rlcore.models.families import FAMILIES
from rlcore.models.hf import read_architecture

# rlcore does with these what transformers does.
HONOURED = """
    vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim
    rms_norm_eps tie_word_embeddings rope_parameters max_position_embeddings attention_dropout dtype architectures
    num_experts num_local_experts num_experts_per_tok moe_intermediate_size norm_topk_prob decoder_sparse_step
    mlp_only_layers output_router_logits router_aux_loss_coef num_labels id2label token_classification_bias
    transformers_weights attention_bias mlp_bias use_sliding_window max_window_layers use_qk_norm swiglu_limit
    n_routed_experts n_shared_experts routed_scaling_factor first_k_dense_replace n_group num_mtp_layers
    q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim rope_interleave
    query_pre_attn_scalar shared_expert_intermediate_size
    linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim linear_num_key_heads linear_num_value_heads
"""
# Some values are refused below, or warned of.
RESTRICTED = """
    hidden_act sliding_window layer_types is_causal topk_group swiglu_alpha
    per_layer_config attention_chunk_size classifier_dropout original_max_position_embeddings resid_pdrop
    hidden_activation attn_logit_softcapping final_logit_softcapping use_bidirectional_attention
"""
# They leave the logits alone. `pad_token_id` changes one gradient, as docs/reference/models.md says.
INERT = """
    initializer_range use_cache pad_token_id bos_token_id eos_token_id pretraining_tp transformers_version
    output_hidden_states return_dict chunk_size_feed_forward is_encoder_decoder label2id problem_type
    hidden_dropout _attn_implementation get_text_config embd_pdrop
"""
CLASSIFIED = set((HONOURED + RESTRICTED + INERT).split())


def text_classes(module):
    """All of a module, unless it also has the classes of a multimodal model."""
    classes = [kind for _, kind in inspect.getmembers(module, inspect.isclass) if kind.__module__ == module.__name__]
    multimodal = re.compile(r"config\.(vision|text)_config|^class \w*Vision", re.MULTILINE)
    text = [kind for kind in classes if not multimodal.search(inspect.getsource(kind))]
    return [module] if text == classes else text


@pytest.mark.parametrize("family", FAMILIES)
def test_each_field_that_transformers_declares_or_reads_is_classified(family):
    import transformers
    from transformers import masking_utils, modeling_layers

    config_class = transformers.CONFIG_MAPPING[family]
    modeling = importlib.import_module(config_class.__module__.replace("configuration_", "modeling_"))
    if nested := FAMILIES[family].text_config:
        config_class = config_class.sub_configs[nested]
    readers = [
        *text_classes(modeling),
        masking_utils.create_causal_mask,
        modeling_layers.GenericForSequenceClassification,
        modeling_layers.GenericForTokenClassification,
    ]
    source = "".join(map(inspect.getsource, readers))
    read = {a or b for a, b in re.findall(r'\bconfig\.(\w+)|attr\((?:self\.)?config, "(\w+)"', source)}
    declared = {field.name for field in dataclasses.fields(config_class)}
    assert {"is_causal", "rms_norm_eps"} <= read
    assert (declared | read) - CLASSIFIED == set()


TWO_LAYERS = {"num_hidden_layers": 2}
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
REFUSED = [
    ("llama", {"is_causal": False}, "is_causal"),
    ("qwen3_moe", {"is_causal": False}, "is_causal"),
    ("qwen3", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
    ("llama", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config"),
    ("qwen2", TWO_LAYERS | {"layer_types": ["full_attention", "chunked_attention"]}, "layer_types"),
    ("qwen3", TWO_LAYERS | {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
    ("llama", TWO_LAYERS | {"layer_types": ["sliding_attention"] * 2, "sliding_window": 4}, "layer_types"),
    ("mistral", {"sliding_window": 0}, "sliding_window=0"),
    ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ("llama", {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
    ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
    ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "rope_parameters by layer type"),
    ("qwen3_moe", {"hidden_act": "relu"}, "hidden_act"),
    ("glm4_moe", {"norm_topk_prob": False}, "norm_topk_prob=False"),
    ("glm4_moe", {"num_experts_per_tok": 1}, "norm_topk_prob=True"),
    ("deepseek_v3", {"topk_group": 2}, "topk_group"),
    ("deepseek_v3", {"num_key_value_heads": 8}, "num_key_value_heads"),
    ("deepseek_v3", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
    ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
    ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
    ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
    ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ("gemma3_text", {"hidden_activation": "gelu"}, "hidden_activation='gelu'"),
    ("gemma3_text", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
    ("gemma3_text", {"sliding_window": None}, "no sliding window"),
    ("olmo3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "rope_parameters for all layers"),
    ("olmo3", {"rope_parameters": {"full_attention": {"partial_rotary_factor": 0.5}}}, "partial_rotary_factor"),
    ("phi3", {"resid_pdrop": 0.1}, "resid_pdrop=0.1"),
    ("phi3", {"rope_scaling": LONGROPE}, "rope_type='longrope'"),
    ("llama", {"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
]


@pytest.mark.parametrize(("family", "fields", "name"), REFUSED)
def test_a_field_is_refused_by_name(family, fields, name):
    with pytest.raises(ValueError, match=f"{name}.* is not supported"):
        read_architecture({"model_type": family} | fields)


# What each shared check refuses in a Llama.
SHARED = {
    "configuration_files": {"configuration_files": ["config.4.0.0.json"]},
    "hidden_act": {"hidden_act": "relu"},
    "is_causal": {"is_causal": False},
    "layer_types": TWO_LAYERS | {"layer_types": ["full_attention", "chunked_attention"]},
    "partial_rotary_factor": {"partial_rotary_factor": 0.5},
    "per_layer_config": {"per_layer_config": {"1": {"skip": ["mlp"]}}},
    "quantization_config": {"quantization_config": {"quant_method": "awq"}},
    "rope_parameters": {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}},
    "rope_type": {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
}


def read_as(monkeypatch, stored, **members):
    """With a family that has only these members."""
    members["model_type"] = stored["model_type"]
    monkeypatch.setitem(FAMILIES, stored["model_type"], type("Own", (Family,), members))
    return read_architecture(stored)


@pytest.mark.parametrize("check", _family.SHARED_CHECKS)
def test_a_family_can_waive_each_shared_check_alone(monkeypatch, check):
    stored, others = {"model_type": "llama"} | SHARED[check], SHARED.keys() - {check}
    with pytest.raises(ValueError, match=f"{check}.* is not supported"):
        read_as(monkeypatch, stored, waived_checks=others)
    assert read_as(monkeypatch, stored, waived_checks=[check]).settings["hidden_size"] == 4096


@pytest.mark.parametrize("members", [{"waived_checks": "hidden_act"}, {"layer_norms": {"after": "norm"}}])
def test_a_misspelled_declaration_is_refused(members):
    with pytest.raises(ValueError, match=f"Own.{next(iter(members))} may hold"):
        type("Own", (Family,), members)


@pytest.mark.parametrize("check", ["configuration_files", "per_layer_config", "quantization_config", "rope_parameters"])
def test_a_nested_config_is_checked_too(monkeypatch, check):
    with pytest.raises(ValueError, match=f"{check}.* is not supported"):
        read_as(monkeypatch, {"model_type": "llava", "text_config": SHARED[check]}, text_config="text_config")


def test_a_config_that_the_family_cannot_read_is_a_clear_error(monkeypatch):
    with pytest.raises(ValueError, match=r"'llava' is not supported.*in a text_config"):
        read_architecture({"model_type": "llava", "text_config": {}})
    with pytest.raises(ValueError, match=r"which LlavaConfig lacks.*set text_config"):
        read_as(monkeypatch, {"model_type": "llava"})
    with pytest.raises(ValueError, match="reads llm_config, which this config lacks"):
        read_as(monkeypatch, {"model_type": "llava"}, text_config="llm_config")
    with pytest.raises(ValueError, match="reads hidden_act, which GPT2Config lacks"):
        read_as(monkeypatch, {"model_type": "gpt2"})
    with pytest.raises(ValueError, match=r"transformers cannot read this llama config.*hidden_size"):
        read_architecture({"model_type": "llama", "hidden_size": "wide"})


def test_multimodal_rope_is_plain_rope_on_text(monkeypatch):
    plain = {"rope_type": "default", "rope_theta": 5e6}
    sections = plain | {"mrope_section": [24, 20, 20], "mrope_interleaved": True}
    stored = {"model_type": "qwen3_vl", "text_config": {"rope_scaling": sections}}
    nested = read_as(monkeypatch, stored, text_config="text_config")
    wanted = read_architecture({"model_type": "qwen3", "rope_parameters": plain})
    assert nested.inverse_frequencies.equal(wanted.inverse_frequencies)


def test_fields_for_training_reach_megatron():
    fields = {"attention_dropout": 0.25, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    settings = read_architecture({"model_type": "qwen3_moe"} | fields).settings
    assert (settings["attention_dropout"], settings["moe_aux_loss_coeff"]) == (0.25, 0.5)


# Megatron's settings that need no check when a model is saved. Each entry matches anywhere in a name.
SAFE_TO_SAVE = {
    "layout and communication": """
        parallel pipeline _p2p ^tp_ cp_ _cp$ gtp_ ^ep_ _tp$ deepep hybridep nccl dispatch _comm_ all_reduce symmetric_ar
        ^microbatch_ wgrad _func$ packed_seq packing max_seq_length moe_virtual_expert invariant
        variable_seq_lengths
    """,
    "precision, memory and kernels": """
        fp4 fp8 16$ fp32 dtype autocast bf16_reduced quant kitchen fus(ed|ion|er) _backend _impl$ flash_ recompute
        cuda_graph grouped_ paged_stash ^mlp_chunks_ persist_layer memory_efficient _activations$ _checkpoints?$ ^clone_
        _cache$ inference deterministic rng_ query_key_layer_scaling moe_pad_ megakernel residual_connection_post
        offload
    """,
    "training and logs": """
        init_ initialization _loss_coeff per_token_loss qk_clip jitter bias_update_rate skip_muon routing_replay
        timers barrier_ ^log_ logging logger test_mode
    """,
    "part of a setting that is checked, or of layers whose parameters have no Hugging Face name": """
        mtp dsa_ csa_ gdn_ gdp_ mamba mhc_ mup_ ^linear_ mrope hybrid_model heterogeneous hash_moe window_attn
        shared_expert shortcut_ moe_latent norm_before_up drop_policy token_dropping _qb_ num_groups limited_devices
    """,
}


def test_each_of_megatrons_settings_is_classified():
    import_megatron()
    from megatron.core.transformer import TransformerConfig

    checked = {*_unportable.CHANGE_THE_TENSORS, *_unportable.CHANGE_THE_FUNCTION, "moe_router_load_balancing_type"}
    checked |= read_architecture({"model_type": "qwen3_moe"}).settings.keys()
    safe = re.compile("|".join(" ".join(SAFE_TO_SAVE.values()).split()))
    names = {field.name for field in dataclasses.fields(TransformerConfig)}
    assert {name for name in names - checked if not safe.search(name)} == set()
