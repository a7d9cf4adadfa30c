"""Reads a Hugging Face model folder, a slice of a tensor at a time."""

from __future__ import annotations

import json
import os
import re
import warnings
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import _tokenizer

EMBEDDING, LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
INDEX = "model.safetensors.index.json"

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}
_EXPERT = re.compile(r"(?P<experts>.+\.experts)\.(?P<index>\d+)\.(?P<matrix>gate|up|down)_proj\.weight")
_ROWS_AT_ONCE = 4096


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json detects a BOM and UTF-16
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


class Checkpoint:
    """Tensors go by their names in a causal LM with separate experts, however the files hold them."""

    def __init__(self, name_or_path: str | os.PathLike[str]) -> None:
        try:
            from huggingface_hub import snapshot_download
            from safetensors import SafetensorError, safe_open
        except ImportError as error:
            raise ImportError("loading Hugging Face weights needs rlcore's 'hf' extra") from error

        self.folder = Path(name_or_path).expanduser().absolute()
        if not self.folder.is_dir():
            if not isinstance(name_or_path, str) or name_or_path.startswith(("/", ".", "~")):
                raise FileNotFoundError(f"there is no model folder {name_or_path}")
            patterns = ["*.json", "model*.safetensors", "tokenization*.py", *_tokenizer.PATTERNS]
            self.folder = Path(snapshot_download(name_or_path, allow_patterns=patterns, ignore_patterns="original/*"))
        self.config = read_json(self.folder / "config.json")
        if (self.folder / "adapter_config.json").exists():
            warnings.warn(f"rlcore ignores the adapter in {self.folder}; merge it to use it", stacklevel=1)
        self._tensors: dict[str, Any] = {}  # safetensors' lazy slices
        self._read: set[str] = set()
        for file in self._weight_files():
            if not (self.folder / file).exists():
                raise FileNotFoundError(f"{self.folder} has no {file}; rlcore reads safetensors weights only")
            try:
                handle = safe_open(self.folder / file, framework="pt")
            except SafetensorError as error:
                raise ValueError(f"{self.folder / file} is damaged: {error}") from error
            for name in handle.keys():  # noqa: SIM118 (not a dict)
                without_head = name.startswith(("embed_tokens.", "layers.", "norm."))  # as `AutoModel` saves
                self._tensors[f"model.{name}" if without_head else name] = handle.get_slice(name)

    @property
    def eos_token_ids(self) -> list[int]:
        """A chat model's generation config often has more of them than its config."""
        path = self.folder / "generation_config.json"
        entries = [config.get("eos_token_id") for config in (self.config, read_json(path) if path.exists() else {})]
        ids = [own for entry in entries for own in (entry if isinstance(entry, list) else [entry])]
        return sorted({own for own in ids if isinstance(own, int)})

    def _weight_files(self) -> list[str]:
        """In transformers' order: the file that the config names, else a single file, else the index."""
        sharded = (self.folder / INDEX).exists() and not (self.folder / "model.safetensors").exists()
        file = self.config.get("transformers_weights") or (INDEX if sharded else "model.safetensors")
        if not file.endswith(".index.json"):
            return [file]
        weight_map = read_json(self.folder / file).get("weight_map")
        if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
            raise ValueError(f"{self.folder / file} needs a 'weight_map' from tensors to file names")
        return sorted(set(weight_map.values()))

    @property
    def dtype(self) -> torch.dtype:
        """As transformers' "auto": what the config says, or else what the weights are. float32 unless 16-bit."""
        stated = self.config.get("dtype") or self.config.get("torch_dtype")
        if stated is not None:
            return getattr(torch, stated) if stated in ("bfloat16", "float16") else torch.float32
        stored = (tensor.get_dtype() for tensor in self._tensors.values())
        return _DTYPES.get(next(stored, ""), torch.float32)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape(self, name: str) -> list[int]:
        if name not in self:
            raise ValueError(f"{self.folder} has no tensor {name!r}")
        return self._tensors[name].get_shape()

    def read(self, name: str, shape: list[int], dim: int, start: int, stop: int) -> Tensor:
        """Rows or columns `start` to `stop` of a tensor that must have this shape."""
        index: list[Any] = [slice(0, size) for size in shape]
        index[dim] = slice(start, stop)
        if name not in self and (expert := _EXPERT.fullmatch(name)):
            # Stacked experts are [expert, rows, columns], with the rows of gate before those of up.
            is_down = expert["matrix"] == "down"
            stacked = f"{expert['experts']}.{'down_proj' if is_down else 'gate_up_proj'}"
            if stacked in self:
                number, offset = int(expert["index"]), shape[0] if expert["matrix"] == "up" else 0
                index = [number, slice(index[0].start + offset, index[0].stop + offset), index[1]]
                count = max(self.shape(stacked)[0], number + 1)
                name, shape = stacked, [count, shape[0] if is_down else 2 * shape[0], shape[1]]
        if self.shape(name) != shape:
            raise ValueError(f"tensor {name!r} is {self.shape(name)}, but config.json implies {shape}")
        self._read.add(name)
        stored = self._tensors[name][tuple(index)]
        if not stored.is_floating_point():
            raise ValueError(f"tensor {name!r} is {stored.dtype}; quantized weights are not supported")
        return stored

    def unread(self) -> set[str]:
        """With * for an expert's number, so that the ranks of a pipeline stage give the same answer."""

        def any_expert(names: Any) -> set[str]:
            return {re.sub(r"\.experts\.\d+\.", ".experts.*.", name) for name in names}

        return any_expert(self._tensors) - any_expert(self._read)

    def are_equal(self, name: str, other: str, dtype: torch.dtype) -> bool:
        shape = self.shape(name)
        if shape != self.shape(other):
            return False
        blocks = (slice(row, min(row + _ROWS_AT_ONCE, shape[0])) for row in range(0, shape[0], _ROWS_AT_ONCE))
        return all(self._tensors[name][rows].to(dtype).equal(self._tensors[other][rows].to(dtype)) for rows in blocks)

    def sample_checksum(self, dtype: torch.dtype) -> int:
        """Of one row of each attention layer, which is enough to tell two steps of a training run apart."""
        checksum = 0
        for name in sorted(name for name in self._tensors if name.endswith("o_proj.weight")):
            checksum = zlib.crc32(self._tensors[name][:1].to(dtype).float().numpy().tobytes(), checksum)
        return checksum
