"""Whole tensors under Hugging Face names, from any layout."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._checks import check_int
from .._distributed import all_gather, gather_objects, gather_or_raise, group_rank, group_size, run_or_raise
from .._megatron import ModelView, gather_parameters
from ..parallel import broadcast_tensor
from ._naming import Piece, expert_name, local_pieces

_TOKENIZER_FILES = ("tokenizer*", "vocab.json", "merges.txt", "*_tokens*.json", "*.jinja", "generation_config.json")


def export_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """`named_parameters()` of the Hugging Face model, one whole tensor at a time, as `load_weights` takes them.

    Every rank of the model must iterate to the end, and each gets every tensor, as a copy on its device.
    """
    view = ModelView(model)

    def list_pieces() -> list[Piece]:
        view.check_resident(training=False)
        tied = view.cores[0].share_embeddings_and_output_weights
        return [piece for piece in local_pieces(view) if not (tied and piece.name == "lm_head.weight")]

    pieces = run_or_raise(list_pieces, view.all_ranks)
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


def _assemble(view: ModelView, piece: Piece, ep_rank: int) -> Tensor:
    (parts,) = all_gather([piece.view.reshape(piece.shape)], piece.group)
    whole = torch.cat(list(parts), piece.dim).narrow(piece.dim, 0, piece.whole_shape[piece.dim])
    if piece.expert is None:
        return whole
    return broadcast_tensor(whole, dist.get_global_rank(view.groups.ep, ep_rank), view.groups.ep)


def save_pretrained(model: Any, path: str | os.PathLike[str], *, max_shard_bytes: int = 2 << 30) -> None:
    """Writes a folder for transformers and `load_pretrained`, with the tokenizer of the model that was loaded.

    Every rank of the model must call it, and the first writes. An earlier model in the folder stays whole until all
    the new weights are on disk.
    """
    view = ModelView(model)
    groups = view.all_ranks

    def check() -> None:
        check_int("max_shard_bytes", max_shard_bytes)
        if not hasattr(view.cores[0], "rlcore_source"):
            raise ValueError("save_pretrained needs a model from load_pretrained; for another, use export_weights")

    gather_or_raise(check, groups)
    weights = export_weights(model)

    def write() -> None:
        try:
            if not any(map(group_rank, groups)):
                _write_folder(Path(path), weights, view, max_shard_bytes)
        finally:
            for _ in weights:  # a writer that failed still takes part in the collectives
                pass

    gather_or_raise(write, groups)


def _write_folder(folder: Path, weights: Iterator[tuple[str, Tensor]], view: ModelView, max_shard_bytes: int) -> None:
    from safetensors.torch import save_file

    staging = folder / ".incomplete"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    files: dict[str, str] = {}
    total = 0
    for number, shard in enumerate(_shards(weights, max_shard_bytes), 1):
        files |= dict.fromkeys(shard, f"model-{number:05}.safetensors")
        total += sum(tensor.nbytes for tensor in shard.values())
        save_file(shard, staging / f"model-{number:05}.safetensors", {"format": "pt"})
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (staging / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    source, config = view.cores[0].rlcore_source
    config = {name: value for name, value in config.items() if name != "torch_dtype"}
    config["dtype"] = str(view.config.params_dtype).removeprefix("torch.")
    if "score.weight" in files:
        classes = config.get("architectures") or ()
        config["architectures"] = [name.replace("CausalLM", "TokenClassification") for name in classes]
        config |= {"id2label": {"0": "value"}, "label2id": {"value": 0}}
    (staging / "config.json").write_text(json.dumps(config, indent=2))
    for file in (file for pattern in _TOKENIZER_FILES for file in source.glob(pattern) if file.is_file()):
        shutil.copyfile(file, staging / file.name)

    # The index goes first and returns last, so a folder caught halfway fails to load instead of mixing two models.
    old_weights = [folder / "model.safetensors", *folder.glob("model-*.safetensors")]
    for old in [folder / "model.safetensors.index.json", *old_weights]:
        old.unlink(missing_ok=True)
    for file in sorted(staging.iterdir(), key=lambda file: file.name.endswith("index.json")):
        file.replace(folder / file.name)
    staging.rmdir()


def _shards(weights: Iterator[tuple[str, Tensor]], max_bytes: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in weights:
        if shard and size + tensor.nbytes > max_bytes:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor.cpu()
        size += tensor.nbytes
    yield shard
