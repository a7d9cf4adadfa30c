"""The files of one checkpoint: its manifest, its plain data, and how damage to them is found."""

from __future__ import annotations

import io
import json
import pickle
import zlib
from pathlib import Path
from typing import Any

import torch

from .._files import Seal, StagedFolder, seal_of

FORMAT = 2  # 1 is what examples/grpo.py wrote in rlcore 0.1.0
MANIFEST = "checkpoint.json"


def damaged(path: Path, how: str) -> ValueError:
    return ValueError(
        f"{path} is damaged: {how}. Restore it, or move its checkpoint away to use an earlier one"
    )


def check_file(path: Path, seal: Seal) -> None:
    size, wanted = seal
    if not path.is_file():
        raise damaged(path, "it is missing")
    if path.stat().st_size != size:
        raise damaged(path, f"it has {path.stat().st_size} bytes, not {size}")
    if seal_of(path) != [size, wanted]:
        raise damaged(path, "its checksum has changed")


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def write_manifest(staged: StagedFolder, manifest: dict[str, Any]) -> None:
    manifest = {"format": FORMAT} | manifest
    staged.write(MANIFEST, [json.dumps(manifest | {"checksum": _checksum(manifest)}).encode()])


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    path = checkpoint / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["format"]
    except FileNotFoundError:
        raise damaged(path, "it is missing") from None
    except (ValueError, KeyError, TypeError):
        raise damaged(path, "it is not a checkpoint's JSON") from None
    if version != FORMAT:
        raise ValueError(
            f"{path} has format {version!r}, and this rlcore reads formats up to {FORMAT}"
        )
    if manifest.pop("checksum", None) != _checksum(manifest):
        raise damaged(path, "its checksum has changed")
    return manifest


def plain_bytes(name: str, value: Any) -> bytes:
    """Refuses now what `read_plain` would refuse when the run needs it."""
    file = io.BytesIO()
    try:
        torch.save(value, file)
        torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        found = [line.strip() for line in str(error).splitlines() if "Unsupported" in line] or [
            str(error)
        ]
        what = found[0].partition(" was not an allowed")[0]
        raise TypeError(
            f"{name} must hold only tensors, numbers, strings and containers of them: {what}"
        ) from None
    return file.getvalue()


def read_plain(path: Path, content: bytes | None = None) -> Any:
    try:
        return torch.load(
            path if content is None else io.BytesIO(content), map_location="cpu", weights_only=True
        )
    except Exception as error:  # torch's reader raises many kinds
        raise damaged(path, f"it does not load as plain data ({type(error).__name__})") from error
