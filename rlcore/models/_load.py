"""Builds this rank's part of a pretrained model."""

from __future__ import annotations

import dataclasses
import enum
import numbers
import os
import warnings
from typing import Any, NamedTuple

import torch

from .. import _megatron
from .._checks import check_choice
from .._distributed import (
    Settings,
    check_equal,
    find_difference,
    gather_objects,
    megatron_group,
    or_world,
    own_device,
    own_rank,
    run_or_raise,
)
from .._megatron import ModelView, on_cuda, quiet_fallbacks
from ._architecture import Architecture, check_divisible, check_routing, read_architecture, warn_of_ignored_fields
from ._checkpoint import Checkpoint
from ._layers import ValueHead
from ._spec import family_spec
from ._tokenizer import read_tokenizer_files
from ._unportable import defaults_of
from ._weights import check_head, copy_weights, stays_tied, warn_of_unused_tensors

# Settings that may differ between pipeline stages, by how their names begin, and between any two ranks.
_PER_STAGE = ("recompute_", "distribute_saved_activations", "moe_layer_recompute", "cpu_offloading")
_PER_RANK = ("config_logger_dir", "use_cpu_initialization")


class _Request(NamedTuple):
    """What one rank is about to load."""

    stage: int
    replica: int
    model: Settings
    stage_settings: Settings
    weights: Settings


def load_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str = torch.float32,
    head: str = "lm",
    **config_overrides: Any,
) -> list[Any]:
    """`AutoModelForCausalLM.from_pretrained`, as this rank's Megatron chunks. Every rank must call it alike.

    Reads a built-in or registered family from safetensors, in a folder or on the hub. `head="value"` puts a
    `ValueHead` in place of the output layer. `dtype="auto"` takes the checkpoint's own; on a GPU, 16 bits bring the
    tensor cores and Transformer Engine. `config_overrides` go to Megatron's `TransformerConfig`.
    """
    if megatron_group("data") is None:
        raise RuntimeError("load_pretrained needs Megatron's process groups; call rlcore.init_distributed() first")
    from megatron.core.transformer import TransformerConfig

    def read() -> tuple[Checkpoint, Architecture, Any, _Request]:
        check_choice("dtype", dtype, (torch.float32, torch.bfloat16, torch.float16, "auto"))
        check_choice("head", head, ("lm", "value"))
        checkpoint = Checkpoint(name_or_path)
        architecture = read_architecture(checkpoint.config)
        warn_of_ignored_fields(checkpoint.config, architecture)
        chosen = dtype if isinstance(dtype, torch.dtype) else checkpoint.dtype
        if architecture.tied and head == "lm":
            architecture = dataclasses.replace(architecture, tied=stays_tied(checkpoint, chosen))
        check_head(checkpoint, head, tied=architecture.tied)
        settings = _choose_settings(architecture, chosen, config_overrides)
        with quiet_fallbacks():
            config = TransformerConfig(**settings)
        return checkpoint, architecture, config, _describe_request(checkpoint, architecture, head, settings)

    def build() -> list[Any]:
        stages = config.virtual_pipeline_model_parallel_size
        with quiet_fallbacks():
            chunks = [_build(architecture, config, head, stage) for stage in (range(stages) if stages else [None])]
        copy_weights(checkpoint, ModelView(chunks), tied=architecture.tied)
        # For save_pretrained, in which rank 0 writes.
        tokenizer_files = read_tokenizer_files(checkpoint.folder) if own_rank() == 0 else {}
        for chunk in chunks:
            chunk.rlcore_source = checkpoint.folder, checkpoint.config
            chunk.rlcore_tokenizer_files = tokenizer_files
            chunk.rlcore_eos_token_ids = checkpoint.eos_token_ids
        return chunks

    world = [or_world(None)]
    checkpoint, architecture, config, request = run_or_raise(read, world)
    _check_requests(gather_objects(request, world))
    chunks = run_or_raise(build, world)
    warn_of_unused_tensors(checkpoint, architecture.family, ModelView(chunks))
    return list(map(_megatron.in_16_bits, chunks)) if config.bf16 or config.fp16 else chunks


def _choose_settings(architecture: Architecture, dtype: torch.dtype, overrides: dict[str, Any]) -> dict[str, Any]:
    from megatron.core import parallel_state

    tp = parallel_state.get_tensor_model_parallel_world_size()
    settings = architecture.settings | {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": parallel_state.get_pipeline_model_parallel_world_size(),
        "virtual_pipeline_model_parallel_size": parallel_state.get_virtual_pipeline_model_parallel_world_size(),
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
    for name in ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"):
        if overrides.get(name, settings[name]) != settings[name]:
            raise ValueError(f"{name}={overrides[name]}, but the process groups were set up for {settings[name]}")
    for name, value in architecture.settings.items():
        if isinstance(value, list) and "num_layers" in overrides:  # it has an entry for each layer
            settings[name] = value[: overrides["num_layers"]]
    settings |= _megatron.fusion_settings(settings | overrides) | overrides
    settings["sequence_parallel"] = settings["sequence_parallel"] and tp > 1
    check_divisible(settings)
    check_routing(settings)
    return settings


def _describe_request(
    checkpoint: Checkpoint, architecture: Architecture, head: str, settings: dict[str, Any]
) -> _Request:
    """By content, since paths may differ between nodes, and a default may be spelled out."""
    from megatron.core import parallel_state
    from megatron.core.transformer import TransformerConfig

    defaults = defaults_of(TransformerConfig)
    plain = {
        name: value
        for name, value in settings.items()
        if _is_plain(value) and value != defaults[name] and name not in _PER_RANK
    }
    stage_settings = {name: plain.pop(name) for name in list(plain) if name.startswith(_PER_STAGE)}
    activation = settings["activation_func"]
    model = {
        "dtype": settings["params_dtype"],
        "head": head,
        "vocab_size": architecture.vocab_size,
        "tie_word_embeddings": architecture.tied,
        "rope_parameters": architecture.rope_parameters,
        "activation_func": getattr(activation, "__name__", type(activation).__name__),
    }
    return _Request(
        stage=parallel_state.get_pipeline_model_parallel_rank(),
        replica=parallel_state.get_data_parallel_rank(),
        model=model | plain,
        stage_settings=stage_settings,
        weights={"the checksum of the checkpoint's weights": checkpoint.sample_checksum(settings["params_dtype"])},
    )


def _is_plain(value: Any) -> bool:
    """Whether `==` tells if two processes mean the same. It does not for a function or a timer."""
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, numbers.Number | str | torch.dtype | enum.Enum)


def _with_defaults(settings_by_rank: dict[int, Settings]) -> dict[int, Settings]:
    defaults = {name: "the default" for settings in settings_by_rank.values() for name in settings}
    return {rank: defaults | settings for rank, settings in settings_by_rank.items()}


def _check_requests(requests: list[_Request]) -> None:
    """Replicas that only score or generate may be meant to hold different models, unless they share experts."""
    ranks = list(enumerate(requests))
    shares_experts = any(request.model.get("expert_model_parallel_size", 1) > 1 for request in requests)
    settings_by_team: dict[tuple[int, int | None], dict[int, Settings]] = {}
    for rank, request in ranks:
        replica = 0 if shares_experts else request.replica
        settings_by_team.setdefault((replica, None), {})[rank] = request.model
        settings_by_team.setdefault((replica, request.stage), {})[rank] = request.stage_settings
    for settings_by_rank in settings_by_team.values():
        check_equal(_with_defaults(settings_by_rank))
    for replica in sorted({request.replica for request in requests}):
        check_equal({rank: request.weights for rank, request in ranks if request.replica == replica})
    everything = {rank: request.model | request.weights for rank, request in ranks}
    if difference := find_difference(_with_defaults(everything)):
        warnings.warn(difference, stacklevel=3)


def _build(architecture: Architecture, config: Any, head: str, vp_stage: int | None) -> Any:
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel

    tp = config.tensor_model_parallel_size
    model = GPTModel(
        config,
        family_spec(architecture.family, config, vp_stage),
        vocab_size=architecture.vocab_size + -architecture.vocab_size % tp,
        max_sequence_length=architecture.max_length,
        pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=vp_stage),
        post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=vp_stage),
        share_embeddings_and_output_weights=architecture.tied and head == "lm",
        position_embedding_type="rope",
        rotary_base=architecture.rope_parameters["rope_theta"],
        vp_stage=vp_stage,
    )
    model.rlcore_family = architecture.family
    model.unpadded_vocab_size = architecture.vocab_size
    if head == "value" and model.post_process:
        model.output_layer = ValueHead(config, model.pg_collection.tp)
    device = own_device("cuda" if on_cuda() else "cpu")
    model.to(device)
    _megatron.set_rotary_frequencies(model, architecture.inverse_frequencies.to(device))
    for layer in model.decoder.layers if architecture.rotary_scale != 1 else ():
        width = 2 * len(architecture.inverse_frequencies)
        _megatron.scale_rotated_columns(layer.self_attention.core_attention, width, architecture.rotary_scale)
    _megatron.mark_sharded_parameters(model)
    _megatron.mark_grouped_experts(model)
    _megatron.reduce_experts_over_tp(model)
    _megatron.skip_collectives_of_whole_experts(model)
    return model
