"""Whole tensors under Hugging Face names, from any layout."""

from __future__ import annotations

import os
import warnings
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._checks import check_int
from .._distributed import (
    all_gather,
    check_equal,
    gather_objects,
    gather_or_raise,
    group_rank,
    group_size,
    own_rank,
    run_or_raise,
)
from .._megatron import ModelView, gather_parameters, view_or_raise
from ..parallel import broadcast_tensor
from ._checkpoint import LM_HEAD
from ._folder import write_folder
from ._naming import Piece, expert_name, local_pieces
from ._saved_config import describe_decoder
from ._tokenizer import read_tokenizer_files
from ._unportable import CHANGE_THE_TENSORS, settings_in_use


def export_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """`named_parameters()` of the Hugging Face model, one whole tensor at a time, as `load_weights` takes them.

    Every rank of the model must iterate to the end, and each gets every tensor, as a copy on its device. A model whose
    tensors are not laid out as Llama's or Qwen's is refused.
    """
    view = view_or_raise(model)
    pieces = run_or_raise(lambda: _list_pieces(view), view.all_ranks)
    _check_same_model(view, pieces)
    gather_parameters(view.chunks)
    experts = range(group_size(view.groups.ep))
    sources = {
        expert_name(piece, view, ep_rank): (piece, ep_rank)
        for piece in pieces
        for ep_rank in ([0] if piece.expert is None else experts)
    }
    stages = gather_objects(list(sources), [view.pp])

    def stream() -> Iterator[tuple[str, Tensor]]:
        for stage, names in enumerate(stages):
            for name in names:
                whole = _assemble(view, *sources[name]) if stage == group_rank(view.pp) else None
                yield name, broadcast_tensor(whole, dist.get_global_rank(view.pp, stage), view.pp)

    return stream()


def _list_pieces(view: ModelView) -> list[Piece]:
    view.check_resident(training=False)
    unusual = settings_in_use(view.config, CHANGE_THE_TENSORS)
    if not view.config.gated_linear_unit:
        unusual.append("gated_linear_unit=False")
    if unusual:
        raise ValueError(f"with {', '.join(unusual)}, the model's tensors are not those of Llama or Qwen")
    tied = view.cores[0].share_embeddings_and_output_weights
    pieces = [piece for piece in local_pieces(view) if not (tied and piece.name == LM_HEAD)]
    for name, count in Counter(expert_name(piece, view) for piece in pieces).items():
        if count > 1:
            raise ValueError(f"{count} of the model's parameters would be named {name!r}")
    if buffers := sorted(set(_persistent_buffers(view))):
        warnings.warn(f"buffers have no Hugging Face name, and are left out: {', '.join(buffers)}", stacklevel=1)
    return pieces


def _persistent_buffers(view: ModelView) -> Iterator[str]:
    for module in view.modules():
        for name, _ in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:  # noqa: SLF001 (torch's)
                yield f"{type(module).__name__}.{name}"


def _check_same_model(view: ModelView, pieces: list[Piece]) -> None:
    """Ranks that were given a policy and a critic would wait for each other, or mix the two."""
    sizes = {name: getattr(view.config, name) for name in ("params_dtype", "num_layers", "hidden_size")}
    listing = repr([(piece.name, piece.shape, piece.view.dtype) for piece in pieces])
    tensors = {"the number of the model's tensors": f"{len(pieces)} (checksum {zlib.crc32(listing.encode()):08x})"}
    ranks = gather_objects((own_rank(), group_rank(view.pp), sizes, tensors), view.all_ranks)
    check_equal({rank: sizes for rank, _, sizes, _ in ranks})
    for wanted in range(group_size(view.pp)):
        check_equal({rank: tensors for rank, stage, _, tensors in ranks if stage == wanted})


def _assemble(view: ModelView, piece: Piece, ep_rank: int) -> Tensor:
    (parts,) = all_gather([piece.value()], piece.group)
    whole = torch.cat(list(parts), piece.dim).narrow(piece.dim, 0, piece.whole_shape[piece.dim])
    if piece.expert is None:
        return whole
    return broadcast_tensor(whole, dist.get_global_rank(view.groups.ep, ep_rank), view.groups.ep)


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
        _list_pieces(view)  # its refusals name the cause best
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
