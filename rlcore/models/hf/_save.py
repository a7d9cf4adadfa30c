"""Writes a Hugging Face model folder."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from ..._checks import check_int
from ..._distributed import collectively, group_rank
from ..._files import StagedFolder, as_path, read_json
from ..._megatron import view_or_raise
from ..weights import LM_HEAD, export_weights, exportable_pieces
from ._folder import GENERATION_CONFIG, INDEX, list_tokenizer_files, read_tokenizer_files
from ._saved_config import describe_decoder, describe_lm_head, describe_value_head, drops_bias

# A key in the index's metadata. By it, the next save tells copied files from the user's own.
COPIED_FILES_KEY = "rlcore_copied_files"


def save_pretrained(
    model: Any, path: str | os.PathLike[str], *, max_shard_bytes: int = 2 << 30
) -> None:
    """Writes a folder for transformers and `load_pretrained`, with the tokenizer of the model that
    was loaded.

    Every rank of the model must call it, and the first writes. Overrides go into the config; one
    that changes the function and has no field there is refused. An earlier model in the folder
    stays whole until all the new weights are on disk.
    """
    view = view_or_raise(model)
    with collectively(view.all_ranks):
        check_int("max_shard_bytes", max_shard_bytes)
        folder, source = as_path(path), view.record.source
        if source is None:
            raise ValueError(
                "save_pretrained needs a model from load_pretrained; for another, "
                "use export_weights"
            )
        # Listing the pieces comes first, since its refusals name the cause best.
        merges = any(piece.adapter for piece in exportable_pieces(view))
        if merges and (folder / "adapter_config.json").exists():
            raise ValueError(
                f"{path} holds an adapter, which transformers would add to the merged model; "
                "use another"
            )
        config = describe_decoder(view, source.config)

    weights = export_weights(model)
    with collectively(view.all_ranks):
        try:
            if not any(map(group_rank, view.all_ranks)):
                # The source may be gone by now, as an old checkpoint or a temporary folder often
                # is.
                tokenizer_files = read_tokenizer_files(source.folder) or source.tokenizer_files
                _write_folder(folder, weights, config, tokenizer_files, max_shard_bytes)
        finally:
            for _ in weights:  # a writer that failed still takes part in the collectives
                pass


def _write_folder(
    folder: Path,
    weights: Iterable[tuple[str, Tensor]],
    config: dict[str, Any],
    tokenizer_files: dict[str, bytes],
    max_shard_bytes: int,
) -> None:
    """`config` describes the decoder. The weights tell which head it has."""
    kept = (
        (name, tensor)
        for name, tensor in weights
        if not (name == "score.bias" and drops_bias(config, tensor))
    )
    with StagedFolder(folder / ".incomplete") as staged:
        files: dict[str, str] = {}
        total = 0
        for number, shard in enumerate(_shards(kept, max_shard_bytes), 1):
            files |= dict.fromkeys(shard, f"model-{number:05}.safetensors")
            total += sum(tensor.nbytes for tensor in shard.values())
            staged.write_safetensors(f"model-{number:05}.safetensors", shard)
        metadata = {"total_size": total, COPIED_FILES_KEY: list(tokenizer_files)}
        staged.write_json(INDEX, {"metadata": metadata, "weight_map": files})

        if "score.weight" in files:
            staged.write_json(
                "config.json", describe_value_head(config, has_bias="score.bias" in files)
            )
        else:
            staged.write_json("config.json", describe_lm_head(config, tied=LM_HEAD not in files))
        for name, content in tokenizer_files.items():
            staged.write(name, [content])

        outdated = {
            INDEX,
            "model.safetensors",
            *(file.name for file in folder.glob("model-*.safetensors")),
        }
        staged.publish_into(
            folder,
            last=INDEX,
            outdated=outdated | _stale_tokenizer_files(folder, set(tokenizer_files)),
        )


def _stale_tokenizer_files(folder: Path, new: set[str]) -> set[str]:
    """Those that an earlier save copied for another model. The rest may be the user's, and stay."""
    left = list_tokenizer_files(folder) - new
    try:
        stale = left & set(read_json(folder / INDEX)["metadata"][COPIED_FILES_KEY])
    except (OSError, ValueError, KeyError):
        stale = set()
    if (foreign := left - stale) and new - {GENERATION_CONFIG}:
        names = ", ".join(sorted(foreign))
        warnings.warn(
            f"{folder} also holds {names}, which transformers will read with the saved model",
            stacklevel=1,
        )
    return stale


def _shards(weights: Iterable[tuple[str, Tensor]], max_bytes: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in weights:
        if shard and size + tensor.nbytes > max_bytes:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor.cpu()
        size += tensor.nbytes
    yield shard
