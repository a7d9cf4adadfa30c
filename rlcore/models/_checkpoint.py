"""Reads a Hugging Face model folder, a slice of a tensor at a time."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json detects a BOM and UTF-16
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


class Checkpoint:
    def __init__(self, name_or_path: str | os.PathLike[str]) -> None:
        try:
            from huggingface_hub import snapshot_download
            from safetensors import SafetensorError, safe_open
        except ImportError as error:
            raise ImportError("loading Hugging Face weights needs rlcore's 'hf' extra") from error

        self.folder = Path(name_or_path).expanduser()
        if not self.folder.is_dir():
            if not isinstance(name_or_path, str) or name_or_path.startswith(("/", ".", "~")):
                raise FileNotFoundError(f"there is no model folder {name_or_path}")
            patterns = ["*.json", "model*.safetensors", "*.jinja", "merges.txt", "tokenizer.model"]
            self.folder = Path(snapshot_download(name_or_path, allow_patterns=patterns))
        self.config = read_json(self.folder / "config.json")
        index = self.folder / "model.safetensors.index.json"
        files = sorted(set(read_json(index)["weight_map"].values())) if index.exists() else ["model.safetensors"]
        self._files: dict[str, Any] = {}
        for file in files:
            if not (self.folder / file).exists():
                raise FileNotFoundError(f"{self.folder} has no {file}; rlcore reads safetensors weights only")
            try:
                handle = safe_open(self.folder / file, framework="pt")
            except SafetensorError as error:
                raise ValueError(f"{self.folder / file} is damaged: {error}") from error
            self._files |= dict.fromkeys(handle.keys(), handle)

    @property
    def dtype(self) -> torch.dtype:
        """As transformers' "auto": what the config says, or else what the weights are. float32 unless 16-bit."""
        stated = self.config.get("dtype") or self.config.get("torch_dtype")
        if stated is not None:
            return getattr(torch, stated) if stated in ("bfloat16", "float16") else torch.float32
        stored = (handle.get_slice(name).get_dtype() for name, handle in self._files.items())
        return _DTYPES.get(next(stored, ""), torch.float32)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, shape: list[int], dim: int, start: int, stop: int) -> Tensor:
        if name not in self._files:
            raise ValueError(f"{self.folder} has no tensor {name!r}")
        stored = self._files[name].get_slice(name)
        if stored.get_shape() != shape:
            raise ValueError(f"tensor {name!r} is {stored.get_shape()}, but config.json implies {shape}")
        return stored[(slice(None),) * dim + (slice(start, stop),)]
