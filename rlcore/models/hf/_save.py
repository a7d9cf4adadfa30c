"""Writes a Hugging Face model folder."""

from __future__ import annotations

import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from ..._checks import check_int
from ..._distributed import collectively, group_rank
from ..._entry import entry_point
from ..._files import StagedFolder, as_path, read_json, seal_of
from ..._megatron import Source, view_or_raise
from ..weights import LM_HEAD, export_weights, exportable_pieces, replace_prefix
from ._folder import GENERATION_CONFIG, INDEX, list_tokenizer_files, read_tokenizer_files
from ._saved_config import describe_decoder, describe_lm_head, describe_value_head, drops_bias
from ._untouched import UntouchedTensor, as_safetensors, check_untouched

# Keys in the index's metadata, by which the next save tells rlcore's files from the user's.
COPIED_FILES_KEY = "rlcore_copied_files"
SEALS_KEY = "rlcore_file_checksums"  # the size and CRC-32 of the copied files and the config
SHARDS_KEY = "rlcore_shard_sizes"

_SHARD_NAME = "model-{:05}.safetensors"  # transformers adds "-of-" and their number
_SHARD = re.compile(r"model-[0-9]{5}\.safetensors")

_T = TypeVar("_T", Tensor, UntouchedTensor)


@entry_point
def save_pretrained(
    model: Any, path: str | os.PathLike[str], *, max_shard_bytes: int = 2 << 30
) -> None:
    """Writes a folder for transformers and `load_pretrained`, with the tokenizer of the model that
    was loaded.

    Every rank of the model must call it, and the first writes. Overrides go into the config; one
    that changes the function and has no field there is refused. An earlier model in the folder
    stays whole until all the new weights are on disk. Files that are in the way, and that rlcore
    did not write, move to the folder `<path>.replaced-by-rlcore`. A multimodal checkpoint's other
    tensors, such as its vision tower, are copied from the files that were loaded.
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
        if writes := not any(map(group_rank, view.all_ranks)):
            check_untouched(source.untouched)

    weights = export_weights(model)
    with collectively(view.all_ranks):
        try:
            if writes:
                _write_folder(folder, weights, config, source, max_shard_bytes)
        finally:
            for _ in weights:  # a writer that failed still takes part in the collectives
                pass


def _write_folder(
    folder: Path,
    weights: Iterable[tuple[str, Tensor]],
    config: dict[str, Any],
    source: Source,
    max_shard_bytes: int,
) -> None:
    """`config` describes the decoder. The weights tell which head it has."""
    # The source may be gone by now, as an old checkpoint or a temporary folder often is.
    tokenizer_files = read_tokenizer_files(source.folder) or source.tokenizer_files
    kept = (
        (name, tensor)
        for name, tensor in weights
        if not (name == "score.bias" and drops_bias(config, tensor))
    )
    assert source.untouched is not None
    with StagedFolder.within(folder, "model") as staged:
        files, sizes, total = _write_shards(staged, kept, source.untouched, max_shard_bytes)
        if "score.weight" in files:
            config = describe_value_head(config, has_bias="score.bias" in files)
        else:
            tied = replace_prefix(LM_HEAD, source.prefixes) not in files
            config = describe_lm_head(config, tied=tied)
        small_files = tokenizer_files | {"config.json": json.dumps(config, indent=2).encode()}

        staged.take_turn(folder)
        earlier = _read_earlier_model(folder)
        seals = {
            name: staged.write(name, [content])
            for name, content in small_files.items()
            if name in earlier.own or not _holds(folder / name, content)
        }
        copied = [name for name in seals if name in tokenizer_files]
        metadata = {
            "total_size": total,
            COPIED_FILES_KEY: copied,
            SEALS_KEY: seals,
            SHARDS_KEY: sizes,
        }
        staged.write_json(INDEX, {"metadata": metadata, "weight_map": files})

        # transformers would read `model.safetensors` in place of the index.
        outdated = {INDEX, "model.safetensors", *earlier.shards}
        outdated |= earlier.copied - tokenizer_files.keys()
        _warn_of_other_tokenizer(folder, set(tokenizer_files), outdated)
        staged.publish_into(folder, last=INDEX, own=earlier.own, outdated=outdated)


class _EarlierModel(NamedTuple):
    """The files of a model that is in the folder already."""

    shards: set[str]
    copied: set[str]  # by rlcore, from the folder that the model was loaded from
    own: set[str]  # of all files, those that rlcore wrote


def _read_earlier_model(folder: Path) -> _EarlierModel:
    try:
        index = read_json(folder / INDEX)
        shards, metadata = set(index["weight_map"].values()), index.get("metadata") or {}
        copied, seals = set(metadata.get(COPIED_FILES_KEY, ())), dict(metadata.get(SEALS_KEY, {}))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return _EarlierModel(set(), set(), set())
    # An index may name files outside the folder, which are not this save's to move.
    present = {file.name for file in folder.iterdir()} | list_tokenizer_files(folder)
    own = {name for name in present & seals.keys() if seal_of(folder / name) == seals[name]}
    if SHARDS_KEY in metadata:
        sizes = {name: (folder / name).stat().st_size for name in shards & present}
        own |= {name for name, size in sizes.items() if metadata[SHARDS_KEY].get(name) == size}
    elif COPIED_FILES_KEY in metadata:  # as release 0.2.0 wrote it
        own |= {name for name in shards & present if _SHARD.fullmatch(name)}
    if COPIED_FILES_KEY in metadata and own >= shards:
        own.add(INDEX)
    return _EarlierModel(shards & present, copied & present, own)


def _holds(file: Path, content: bytes) -> bool:
    return file.is_file() and file.read_bytes() == content


def _warn_of_other_tokenizer(folder: Path, new: set[str], outdated: set[str]) -> None:
    if (foreign := list_tokenizer_files(folder) - new - outdated) and new - {GENERATION_CONFIG}:
        names = ", ".join(sorted(foreign))
        warnings.warn(
            f"{folder} also holds {names}, which transformers will read with the saved model",
            stacklevel=1,
        )


def _write_shards(
    staged: StagedFolder,
    weights: Iterable[tuple[str, Tensor]],
    untouched: Sequence[UntouchedTensor],
    max_bytes: int,
) -> tuple[dict[str, str], dict[str, int], int]:
    """Returns each tensor's file, each file's size, and the bytes of all tensors."""
    files: dict[str, str] = {}
    sizes: dict[str, int] = {}
    total = sum(tensor.nbytes for tensor in untouched)
    for shard in _shards(((name, tensor.cpu()) for name, tensor in weights), max_bytes):
        name = _SHARD_NAME.format(len(sizes) + 1)
        files |= dict.fromkeys(shard, name)
        total += sum(tensor.nbytes for tensor in shard.values())
        sizes[name] = staged.write_safetensors(name, shard)
    # These come last, so that the other ranks' collectives do not wait for them.
    for copied in _shards(((tensor.name, tensor) for tensor in untouched), max_bytes):
        name = _SHARD_NAME.format(len(sizes) + 1)
        files |= dict.fromkeys(copied, name)
        sizes[name], _ = staged.write(name, as_safetensors(list(copied.values())))
    return files, sizes, total


def _shards(weights: Iterable[tuple[str, _T]], max_bytes: int) -> Iterator[dict[str, _T]]:
    shard: dict[str, _T] = {}
    size = 0
    for name, tensor in weights:
        if shard and size + tensor.nbytes > max_bytes:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor
        size += tensor.nbytes
    if shard:
        yield shard
