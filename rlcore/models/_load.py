"""Builds this rank's part of a pretrained model."""

from __future__ import annotations

import os
from typing import Any

import torch

from .. import _megatron
from .._checks import check_choice
from .._distributed import group_rank, megatron_group, or_world, own_device, run_or_raise
from .._megatron import ModelView, on_cuda, quiet_fallbacks
from ._architecture import Architecture, check_divisible, read_architecture
from ._checkpoint import Checkpoint
from ._layers import ValueHead
from ._naming import expert_name, local_pieces
from ._spec import layer_spec


def load_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str = torch.float32,
    head: str = "lm",
    **config_overrides: Any,
) -> list[Any]:
    """`AutoModelForCausalLM.from_pretrained`, as this rank's Megatron chunks. Every rank must call it.

    Reads Llama, Qwen2, Qwen3 and Qwen3-MoE from safetensors, in a folder or on the hub. `head="value"` puts a
    `ValueHead` in place of the output layer. `dtype="auto"` takes the checkpoint's own; on a GPU, 16 bits bring the
    tensor cores and Transformer Engine. `config_overrides` go to Megatron's `TransformerConfig`.
    """
    if megatron_group("data") is None:
        raise RuntimeError("load_pretrained needs Megatron's process groups; call rlcore.init_distributed() first")

    def read() -> tuple[Checkpoint, Architecture, Any]:
        check_choice("dtype", dtype, (torch.float32, torch.bfloat16, torch.float16, "auto"))
        check_choice("head", head, ("lm", "value"))
        checkpoint = Checkpoint(name_or_path)
        architecture = read_architecture(checkpoint.config)
        chosen = dtype if isinstance(dtype, torch.dtype) else checkpoint.dtype
        return checkpoint, architecture, _make_config(architecture, chosen, config_overrides)

    world = [or_world(None)]
    checkpoint, architecture, config = run_or_raise(read, world)
    stages = config.virtual_pipeline_model_parallel_size
    with quiet_fallbacks():
        chunks = [_build(architecture, config, head, stage) for stage in (range(stages) if stages else [None])]
    run_or_raise(lambda: _copy_weights(checkpoint, ModelView(chunks), architecture.tied), world)
    for chunk in chunks:
        chunk.rlcore_source = checkpoint.folder, checkpoint.config
    if not (config.bf16 or config.fp16):
        return chunks
    from megatron.core.transformer.module import Float16Module

    return [Float16Module(chunk.config, chunk) for chunk in chunks]


def _make_config(architecture: Architecture, dtype: torch.dtype, overrides: dict[str, Any]) -> Any:
    from megatron.core import parallel_state
    from megatron.core.transformer import TransformerConfig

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
    settings |= _megatron.fusion_settings(settings | overrides) | overrides
    settings["sequence_parallel"] = settings["sequence_parallel"] and tp > 1
    check_divisible(settings)
    with quiet_fallbacks():
        return TransformerConfig(**settings)


def _build(architecture: Architecture, config: Any, head: str, vp_stage: int | None) -> Any:
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel

    tp = config.tensor_model_parallel_size
    model = GPTModel(
        config,
        layer_spec(config, vp_stage),
        vocab_size=architecture.vocab_size + -architecture.vocab_size % tp,
        max_sequence_length=architecture.max_length,
        pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=vp_stage),
        post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=vp_stage),
        share_embeddings_and_output_weights=architecture.tied and head == "lm",
        position_embedding_type="rope",
        rotary_base=architecture.rotary_base,
        vp_stage=vp_stage,
    )
    model.unpadded_vocab_size = architecture.vocab_size
    if head == "value" and model.post_process:
        model.output_layer = ValueHead(config, model.pg_collection.tp)
    device = own_device("cuda" if on_cuda() else "cpu")
    model.to(device)
    _megatron.set_rotary_frequencies(model, architecture.inverse_frequencies.to(device))
    _megatron.mark_sharded_parameters(model)
    _megatron.mark_grouped_experts(model)
    _megatron.reduce_experts_over_tp(model)
    return model


def _copy_weights(checkpoint: Checkpoint, view: ModelView, tied: bool) -> None:
    for piece in local_pieces(view):
        name = "model.embed_tokens.weight" if tied and piece.name == "lm_head.weight" else expert_name(piece, view)
        if name.startswith("score.") and name not in checkpoint:
            continue
        size, whole = piece.shape[piece.dim], piece.whole_shape
        start = min(size * group_rank(piece.group), whole[piece.dim])
        stop = min(start + size, whole[piece.dim])
        stored = checkpoint.read(name, whole, piece.dim, start, stop)
        if stop - start < size:  # the vocabulary's padding
            piece.view.zero_()[: stop - start] = stored
        else:
            piece.view.copy_(stored.reshape(piece.view.shape))
