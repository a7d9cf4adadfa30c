"""Builds this rank's part of a pretrained model."""

from __future__ import annotations

import dataclasses
import enum
import functools
import numbers
import os
import warnings
from typing import Any

import torch

from .._checks import check_choice
from .._distributed import collectively, megatron_group, or_world, own_device, own_rank
from .._entry import entry_point, lasting_tensors
from .._megatron import ModelView, Source, on_cuda, quiet_fallbacks, record_of
from .._megatron.build import (
    fusion_settings,
    in_16_bits,
    mark_grouped_experts,
    mark_sharded_parameters,
    reduce_experts_over_tp,
    skip_collectives_of_whole_experts,
)
from .._megatron.step import CausalAttention
from ._declared import apply_ropes, apply_scales, edit_norms, scales_of
from ._family import Family
from ._layers import ValueHead, layer_spec
from ._unportable import defaults_of
from .hf import (
    Architecture,
    ModelFolder,
    check_divisible,
    check_head,
    check_routing,
    copy_weights,
    read_architecture,
    read_tokenizer_files,
    stays_tied,
    warn_of_ignored_fields,
    warn_of_unused_tensors,
)

# Settings that may differ between pipeline stages, by how their names begin, and between any two
# ranks.
_PER_STAGE = ("recompute_", "distribute_saved_activations", "moe_layer_recompute", "cpu_offloading")
_PER_RANK = ("config_logger_dir", "use_cpu_initialization")


@entry_point
@lasting_tensors()
def load_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str = torch.float32,
    head: str = "lm",
    **config_overrides: Any,
) -> list[Any]:
    """`AutoModelForCausalLM.from_pretrained`, as this rank's Megatron chunks.

    Every rank must call it alike.

    Reads a built-in or registered family from safetensors, in a folder or on the hub.
    `head="value"` puts a `ValueHead` in place of the output layer. `dtype="auto"` takes the
    checkpoint's own; on a GPU, 16 bits bring the tensor cores and Transformer Engine.
    `config_overrides` go to Megatron's `TransformerConfig`.
    """
    if megatron_group("data") is None:
        raise RuntimeError(
            "load_pretrained needs Megatron's process groups; call rlcore.init_distributed() first"
        )
    from megatron.core.transformer import TransformerConfig

    world = [or_world(None)]
    with collectively(world) as ranks:
        check_choice("dtype", dtype, (torch.float32, torch.bfloat16, torch.float16, "auto"))
        check_choice("head", head, ("lm", "value"))
        folder = ModelFolder(name_or_path)
        architecture = read_architecture(folder.config, folder.name)
        folder.keep_text_model(architecture.family)
        warn_of_ignored_fields(folder.config, architecture)
        chosen = dtype if isinstance(dtype, torch.dtype) else folder.dtype
        if architecture.tied and head == "lm":
            architecture = dataclasses.replace(architecture, tied=stays_tied(folder, chosen))
        check_head(folder, head, tied=architecture.tied)
        settings = _choose_settings(architecture, chosen, config_overrides)
        with quiet_fallbacks():
            config = TransformerConfig(**settings)
        _compare_requests(ranks, folder, architecture, head, settings)

    with collectively(world):
        stages = config.virtual_pipeline_model_parallel_size
        vp_stages = list(range(stages)) if stages else [None]
        with quiet_fallbacks():
            chunks = [_build(architecture, config, head, stage) for stage in vp_stages]
        tokenizer_files = read_tokenizer_files(folder.path) if own_rank() == 0 else {}
        source = Source(
            folder.name,
            folder.path,
            folder.config,
            architecture.family,
            folder.eos_token_ids,
            tokenizer_files,
            folder.prefixes,
            folder.transposed,
            folder.hold_untouched(first_rank=own_rank() == 0),
            folder.media_tokens,
        )
        for chunk in chunks:
            record_of(chunk).source = source
        copy_weights(folder, ModelView(chunks), tied=architecture.tied)
    warn_of_unused_tensors(folder, architecture.family, ModelView(chunks))
    return list(map(in_16_bits, chunks)) if config.bf16 or config.fp16 else chunks


def _choose_settings(
    architecture: Architecture, dtype: torch.dtype, overrides: dict[str, Any]
) -> dict[str, Any]:
    from megatron.core import parallel_state

    tp = parallel_state.get_tensor_model_parallel_world_size()
    vpp = parallel_state.get_virtual_pipeline_model_parallel_world_size()
    settings = architecture.settings | {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": parallel_state.get_pipeline_model_parallel_world_size(),
        "virtual_pipeline_model_parallel_size": vpp,
        "context_parallel_size": parallel_state.get_context_parallel_world_size(),
        "expert_model_parallel_size": parallel_state.get_expert_model_parallel_world_size(),
        "expert_tensor_parallel_size": parallel_state.get_expert_tensor_parallel_world_size(),
        "sequence_parallel": "num_moe_experts" in architecture.settings,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "use_cpu_initialization": not on_cuda(),
        "perform_initialization": False,
    }
    for name in (
        "tensor_model_parallel_size",
        "pipeline_model_parallel_size",
        "context_parallel_size",
    ):
        if overrides.get(name, settings[name]) != settings[name]:
            raise ValueError(
                f"{name}={overrides[name]}, but the process groups were set up for {settings[name]}"
            )
    for name, value in architecture.settings.items():
        if isinstance(value, list) and "num_layers" in overrides:  # it has an entry for each layer
            settings[name] = value[: overrides["num_layers"]]
    settings |= fusion_settings(settings | overrides) | overrides
    settings["sequence_parallel"] = settings["sequence_parallel"] and tp > 1
    check_divisible(settings)
    check_routing(settings)
    return settings


def _compare_requests(
    ranks: collectively,
    folder: ModelFolder,
    architecture: Architecture,
    head: str,
    settings: dict[str, Any],
) -> None:
    """By content, since paths may differ between nodes, and a default may be spelled out."""
    from megatron.core import parallel_state
    from megatron.core.transformer import TransformerConfig

    defaults = defaults_of(TransformerConfig)
    given = {
        name: value
        for name, value in settings.items()
        if _is_plain(value) and value != defaults[name]
    }
    config = {
        name: given.get(name, "the default") for name in given | defaults if name not in _PER_RANK
    }
    of_stage = {name: config.pop(name) for name in list(config) if name.startswith(_PER_STAGE)}
    activation = settings["activation_func"]
    model = {
        "dtype": settings["params_dtype"],
        "head": head,
        "vocab_size": architecture.vocab_size,
        "tie_word_embeddings": architecture.tied,
        "rope_parameters": architecture.rope_parameters,
        "the layer types that choose the RoPE": [rope.layer_type for rope in architecture.ropes],
        "the family's scales": scales_of(architecture.family, head),
    }
    model |= config | {
        "activation_func": getattr(activation, "__name__", type(activation).__name__)
    }
    weights = {
        "the checksum of the checkpoint's weights": folder.sample_checksum(settings["params_dtype"])
    }

    # Replicas that only score or generate may be meant to hold different models, unless they share
    # experts.
    replica = parallel_state.get_data_parallel_rank()
    stage = parallel_state.get_pipeline_model_parallel_rank()
    team = None if settings["expert_model_parallel_size"] > 1 else replica
    ranks.compare(model, team=team)
    ranks.compare({"expert_model_parallel_size": model["expert_model_parallel_size"]})
    ranks.compare(of_stage, team=(team, stage))
    ranks.compare(weights, team=replica)
    ranks.compare(model | weights, warn=functools.partial(warnings.warn, stacklevel=5))


def _is_plain(value: Any) -> bool:
    """Whether `==` tells if two processes mean the same. It does not for a function or a timer."""
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, numbers.Number | str | torch.dtype | enum.Enum)


def _build(architecture: Architecture, config: Any, head: str, vp_stage: int | None) -> Any:
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel

    tp = config.tensor_model_parallel_size
    model = GPTModel(
        config,
        _family_spec(architecture.family, config, vp_stage),
        vocab_size=architecture.vocab_size + -architecture.vocab_size % tp,
        max_sequence_length=architecture.max_length,
        pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=vp_stage),
        post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=vp_stage),
        share_embeddings_and_output_weights=architecture.tied and head == "lm",
        position_embedding_type="rope",
        rotary_base=architecture.ropes[0].parameters["rope_theta"],
        vp_stage=vp_stage,
    )
    model.unpadded_vocab_size = architecture.vocab_size
    if head == "value" and model.post_process:
        model.output_layer = ValueHead(config, model.pg_collection.tp)
    device = own_device("cuda" if on_cuda() else "cpu")
    model.to(device)
    apply_ropes(model, architecture.ropes, device)
    apply_scales(model, scales_of(architecture.family, head))
    mark_sharded_parameters(model)
    mark_grouped_experts(model)
    reduce_experts_over_tp(model)
    skip_collectives_of_whole_experts(model)
    return model


def _family_spec(family: Family, config: Any, vp_stage: int | None) -> Any:
    block = layer_spec(config, vp_stage)
    # Layers share their specs.
    for layer in {id(layer): layer.submodules for layer in block.layer_specs}.values():
        # Transformer Engine's attention takes windows and sinks only with some kernels, and not
        # with its usual CP.
        if config.window_size or config.softmax_type != "vanilla":
            layer.self_attention.submodules.core_attention = CausalAttention
        edit_norms(family, layer, config, block.layer_norm)
        family.edit_layer(layer, config)
    return block
