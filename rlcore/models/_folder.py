"""Writes a Hugging Face model folder, on one rank."""

from __future__ import annotations

import json
import shutil
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from ._checkpoint import INDEX, LM_HEAD, read_json
from ._saved_config import describe_lm_head, describe_value_head, drops_bias
from ._tokenizer import GENERATION_CONFIG, list_tokenizer_files

_COPIED = "rlcore_copied_files"  # in the index's metadata, so that the next save tells them from the user's own


def write_folder(
    folder: Path,
    weights: Iterable[tuple[str, Tensor]],
    config: dict[str, Any],
    tokenizer_files: dict[str, bytes],
    max_shard_bytes: int,
) -> None:
    """`config` describes the decoder. The weights tell which head it has."""
    from safetensors.torch import save_file

    staging = folder / ".incomplete"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    kept = ((name, tensor) for name, tensor in weights if not (name == "score.bias" and drops_bias(config, tensor)))
    files: dict[str, str] = {}
    total = 0
    for number, shard in enumerate(_shards(kept, max_shard_bytes), 1):
        files |= dict.fromkeys(shard, f"model-{number:05}.safetensors")
        total += sum(tensor.nbytes for tensor in shard.values())
        save_file(shard, staging / f"model-{number:05}.safetensors", {"format": "pt"})
    index = {"metadata": {"total_size": total, _COPIED: list(tokenizer_files)}, "weight_map": files}
    (staging / INDEX).write_text(json.dumps(index, indent=2))

    if "score.weight" in files:
        saved = describe_value_head(config, has_bias="score.bias" in files)
    else:
        saved = describe_lm_head(config, tied=LM_HEAD not in files)
    (staging / "config.json").write_text(json.dumps(saved, indent=2))
    for name, content in tokenizer_files.items():
        (staging / name).parent.mkdir(exist_ok=True)
        (staging / name).write_bytes(content)
    _replace_model(folder, staging, _stale_tokenizer_files(folder, set(tokenizer_files)))


def _stale_tokenizer_files(folder: Path, new: set[str]) -> set[str]:
    """Those that an earlier save copied for another model. The rest may be the user's, and stay."""
    left = list_tokenizer_files(folder) - new
    try:
        stale = left & set(read_json(folder / INDEX)["metadata"][_COPIED])
    except (OSError, ValueError, KeyError):
        stale = set()
    if (foreign := left - stale) and new - {GENERATION_CONFIG}:
        names = ", ".join(sorted(foreign))
        warnings.warn(f"{folder} also holds {names}, which transformers will read with the saved model", stacklevel=1)
    return stale


def _replace_model(folder: Path, staging: Path, stale: set[str]) -> None:
    """The index goes first and returns last, so a folder caught halfway fails to load instead of mixing two models."""
    for old in [folder / INDEX, folder / "model.safetensors", *folder.glob("model-*.safetensors")]:
        old.unlink(missing_ok=True)
    for name in stale:
        (folder / name).unlink()
    for file in sorted(filter(Path.is_file, staging.rglob("*")), key=lambda file: file.name == INDEX):
        target = folder / file.relative_to(staging)
        target.parent.mkdir(exist_ok=True)
        file.replace(target)
    shutil.rmtree(staging)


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
