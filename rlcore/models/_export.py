"""Whole tensors under Hugging Face names, from any layout."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from .._checks import check_int
from .._distributed import gather_or_raise, group_rank, run_or_raise
from .._megatron import view_or_raise
from ._assembly import Planned, assemble, exportable_pieces, plan_buckets
from ._buckets import default_bucket_bytes
from ._folder import write_folder
from ._saved_config import describe_decoder
from ._tokenizer import read_tokenizer_files


def export_weights(model: Any, *, stack_experts: bool = False) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors under the names of a Hugging Face checkpoint, in which each expert usually has its own.

    transformers stacks experts in memory. With `stack_experts`, the names and shapes are those of its model's
    `named_parameters()`. Either way, a tied `lm_head` is left out and adapters are merged.

    Every rank of the model must iterate to the end, and each gets every tensor, as a copy on its device. A model whose
    tensors are not laid out as its family's is refused. One that you built counts as a Llama or a Qwen.
    """
    view = view_or_raise(model)
    plan = plan_buckets(view, default_bucket_bytes(view.device), stack_experts)

    def copies(planned: Planned) -> Iterator[tuple[str, Tensor]]:
        shares_memory = len(planned.bucket.names) > 1
        for name, tensor in planned.bucket.unpack(assemble(view, planned)):
            yield name, tensor.clone() if shares_memory else tensor.detach()

    return (pair for planned in plan for pair in copies(planned))


def save_pretrained(model: Any, path: str | os.PathLike[str], *, max_shard_bytes: int = 2 << 30) -> None:
    """Writes a folder for transformers and `load_pretrained`, with the tokenizer of the model that was loaded.

    Every rank of the model must call it, and the first writes. Overrides go into the config; one that changes the
    function and has no field there is refused. An earlier model in the folder stays whole until all the new weights
    are on disk.
    """
    view = view_or_raise(model)
    groups, core = view.all_ranks, view.cores[0]

    def check() -> tuple[Path, dict[str, Any]]:
        check_int("max_shard_bytes", max_shard_bytes)
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"path must be a string or a path, not {type(path).__name__}")
        if not hasattr(core, "rlcore_source"):
            raise ValueError("save_pretrained needs a model from load_pretrained; for another, use export_weights")
        merges = any(piece.adapter for piece in exportable_pieces(view))  # its refusals name the cause best
        if merges and (Path(path).expanduser() / "adapter_config.json").exists():
            raise ValueError(f"{path} holds an adapter, which transformers would add to the merged model; use another")
        source, stored = core.rlcore_source
        return source, describe_decoder(view, stored)

    source, config = run_or_raise(check, groups)
    weights = export_weights(model)

    def write() -> None:
        try:
            if not any(map(group_rank, groups)):
                # The source may be gone by now, as an old checkpoint or a temporary folder often is.
                tokenizer_files = read_tokenizer_files(source) or getattr(core, "rlcore_tokenizer_files", {})
                write_folder(Path(path).expanduser(), weights, config, tokenizer_files, max_shard_bytes)
        finally:
            for _ in weights:  # a writer that failed still takes part in the collectives
                pass

    gather_or_raise(write, groups)
