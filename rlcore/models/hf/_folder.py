"""Reads a Hugging Face model folder: its tensors, a slice at a time, and its tokenizer's files."""

from __future__ import annotations

import math
import os
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._files import read_json
from ..._hashing import digest
from .._family import Family
from ..weights import inverted, is_beside_text_model, replace_prefix
from ._untouched import UntouchedTensor, hold_untouched

# The files that travel with the weights: the tokenizer, chat templates, the generation config and
# a multimodal model's processor.
GENERATION_CONFIG = "generation_config.json"
_TOKENIZER_FILES = (
    "tokenizer*",
    "*_tokens*.json",  # added and special ones
    "vocab.*",
    "merges.txt",
    "bpe.codes",
    "*.model",  # sentencepiece
    "*.tiktoken",
    "tekken.json",
    "*.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    GENERATION_CONFIG,
    "*processor_config.json",
)
# The fields of a multimodal config whose ids stand for an image or a video. Without its processor,
# Gemma 3's chat template writes only the token that begins an image.
_MEDIA_TOKENS = ("image_token_id", "video_token_id", "boi_token_id")

INDEX = "model.safetensors.index.json"

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}
_ROWS_AT_ONCE = 4096


class _TensorInfo(NamedTuple):
    file: Path
    key: str
    shape: list[int]
    dtype: str


def _identity(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_ino, status.st_mtime_ns


class ModelFolder:
    """Tensors go by their names in a causal LM."""

    def __init__(self, name_or_path: str | os.PathLike[str]) -> None:
        try:
            from huggingface_hub import snapshot_download
            from safetensors import SafetensorError
        except ImportError as error:
            raise ImportError("loading Hugging Face weights needs rlcore's 'hf' extra") from error

        self.path = Path(name_or_path).expanduser().absolute()
        self.name = str(self.path)
        if not self.path.is_dir():
            self.name = str(name_or_path)
            if not isinstance(name_or_path, str) or name_or_path.startswith(("/", ".", "~")):
                raise FileNotFoundError(f"there is no model folder {name_or_path}")
            patterns = ["*.json", "model*.safetensors", "tokenization*.py", *_TOKENIZER_FILES]
            self.path = Path(
                snapshot_download(
                    name_or_path, allow_patterns=patterns, ignore_patterns="original/*"
                )
            )
        self.config = read_json(self.path / "config.json")
        if (self.path / "adapter_config.json").exists():
            warnings.warn(
                f"rlcore ignores the adapter in {self.path}; merge it to use it", stacklevel=1
            )
        self._tensors: dict[str, _TensorInfo] = {}
        self._identities: dict[Path, tuple[int, int]] = {}
        self._open: dict[Path, Any] = {}
        self._mapped = 0  # elements of the open files that have been touched
        self._read: set[str] = set()
        self.indexed: set[str] = set()  # the tensors that an index lists
        self.prefixes: dict[str, str] = {}  # from how names begin here to how they do in the files
        self.transposed: set[str] = set()
        self.media_tokens: dict[int, str] = {}
        self._configs = [self.config]  # and then the text model's, if that is nested
        self._untouched: dict[Path, list[str]] = {}
        for file in self._weight_files():
            if not (self.path / file).exists():
                raise FileNotFoundError(
                    f"{self.path} has no {file}; rlcore reads safetensors weights only"
                )
            try:
                handle = self._handle(self.path / file)
            except SafetensorError as error:
                raise ValueError(f"{self.path / file} is damaged: {error}") from error
            for name in handle.keys():  # noqa: SIM118 (not a dict)
                # `AutoModel` saves its tensors without the prefix.
                without_head = name.startswith(("embed_tokens.", "layers.", "norm."))
                lazy = handle.get_slice(name)
                entry = _TensorInfo(self.path / file, name, lazy.get_shape(), lazy.get_dtype())
                self._tensors[f"model.{name}" if without_head else name] = entry
        self._largest = max((math.prod(entry.shape) for entry in self._tensors.values()), default=0)

    def keep_text_model(self, family: Family) -> None:
        """Sets the rest of a multimodal checkpoint apart, and takes the family's prefixes off."""
        stored, self._tensors = self._tensors, {}
        for name, entry in stored.items():
            if is_beside_text_model(name, family):
                self._untouched.setdefault(entry.file, []).append(entry.key)
                continue
            other = self._tensors.setdefault(replace_prefix(name, family.prefixes), entry)
            if other is not entry:
                raise ValueError(f"{self.path} has both {other.key!r} and {entry.key!r}")
        if family.text_config and not any(name.startswith("model.") for name in self._tensors):
            beginnings = sorted({".".join(name.split(".")[:2]) for name in stored})
            raise ValueError(
                f"{self.path} has no text model under {type(family).__name__}.prefixes, which are "
                f"{list(family.prefixes)}; its tensors' names begin with {', '.join(beginnings)}"
            )
        in_use = {
            old: new
            for old, new in family.prefixes.items()
            if any(name.startswith(old) for name in stored)
        }
        self.prefixes = inverted(in_use)
        self.transposed = {
            name for name, entry in self._tensors.items() if family.is_transposed(name, entry.shape)
        }
        if family.text_config:
            self._configs.append(self.config.get(family.text_config) or {})
            ids = {field: getattr(family.whole_config, field, None) for field in _MEDIA_TOKENS}
            self.media_tokens = {own: field for field, own in ids.items() if own is not None}

    def hold_untouched(self, *, first_rank: bool) -> list[UntouchedTensor] | None:
        """What `keep_text_model` set apart. Holding reads all of it, so other ranks get None."""
        if self._untouched and not first_rank:
            return None
        for file in self._untouched:
            self._check_not_replaced(file)
        return hold_untouched(self._untouched)

    def _handle(self, file: Path) -> Any:
        from safetensors import safe_open

        if file not in self._open:
            self._open[file] = safe_open(file, framework="pt")
            self._check_not_replaced(file)
        return self._open[file]

    def _check_not_replaced(self, file: Path) -> None:
        if self._identities.setdefault(file, _identity(file)) != _identity(file):
            raise ValueError(f"{file} was replaced while it was being loaded")

    @property
    def eos_token_ids(self) -> list[int]:
        """A chat model's generation config often has more of them than its config."""
        path = self.path / GENERATION_CONFIG
        configs = [*self._configs, read_json(path)] if path.exists() else self._configs
        ids: list[Any] = []
        for config in configs:
            entry = config.get("eos_token_id")
            ids += entry if isinstance(entry, list) else [entry]
        return sorted({own for own in ids if isinstance(own, int)})

    def _weight_files(self) -> list[str]:
        """In transformers' order: the file that the config names, else a single file, else the
        index.
        """
        sharded = (self.path / INDEX).exists() and not (self.path / "model.safetensors").exists()
        file = self.config.get("transformers_weights") or (
            INDEX if sharded else "model.safetensors"
        )
        if not file.endswith(".index.json"):
            return [file]
        weight_map = read_json(self.path / file).get("weight_map")
        if not isinstance(weight_map, dict) or not all(
            isinstance(name, str) for name in weight_map.values()
        ):
            raise ValueError(f"{self.path / file} needs a 'weight_map' from tensors to file names")
        self.indexed = set(weight_map)
        return sorted(set(weight_map.values()))

    @property
    def dtype(self) -> torch.dtype:
        """As transformers' "auto": what the config says, or else what the weights are. float32
        unless 16-bit.
        """
        fields = (own.get(name) for own in self._configs for name in ("dtype", "torch_dtype"))
        if stated := next(filter(None, fields), None):
            return getattr(torch, stated) if stated in ("bfloat16", "float16") else torch.float32
        stored = (entry.dtype for entry in self._tensors.values())
        return _DTYPES.get(next(stored, ""), torch.float32)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape(self, name: str) -> list[int]:
        if name not in self:
            raise ValueError(f"{self.path} has no tensor {replace_prefix(name, self.prefixes)!r}")
        return self._tensors[name].shape

    def read(self, name: str, shape: list[int], index: list[slice]) -> Tensor:
        """A part of a tensor that must have this shape. It may be a view of the file."""
        if self.shape(name) != shape:
            raise ValueError(
                f"tensor {name!r} is {self.shape(name)}, but config.json implies {shape}"
            )
        self._read.add(name)
        # A mapped file's pages count as this process's memory until it is closed.
        touched = (index[0].stop - index[0].start) * math.prod(shape[1:])
        if self._mapped + touched > self._largest:
            self._open, self._mapped = {}, 0
        self._mapped += touched
        entry = self._tensors[name]
        stored = self._handle(entry.file).get_slice(entry.key)[tuple(index)]
        has_scale = f"{name}_scale" in self or f"{name}_scale_inv" in self
        if not stored.is_floating_point() or (stored.element_size() == 1 and has_scale):
            raise ValueError(
                f"tensor {name!r} is {stored.dtype}; quantized weights are not supported"
            )
        return stored

    def unread(self) -> set[str]:
        """With * for an expert's number, so that the ranks of a pipeline stage give the same
        answer.
        """

        def any_expert(names: Any) -> set[str]:
            return {re.sub(r"\.experts\.\d+\.", ".experts.*.", name) for name in names}

        return any_expert(self._tensors) - any_expert(self._read)

    def are_equal(self, name: str, other: str, dtype: torch.dtype) -> bool:
        shape = self.shape(name)
        if shape != self.shape(other):
            return False
        blocks = (
            slice(row, min(row + _ROWS_AT_ONCE, shape[0]))
            for row in range(0, shape[0], _ROWS_AT_ONCE)
        )
        return all(
            torch.equal(*(self.read(own, shape, [rows]).to(dtype) for own in (name, other)))
            for rows in blocks
        )

    def sample_checksum(self, dtype: torch.dtype) -> int:
        """Of one row of each attention layer, which is enough to tell two steps of a training run
        apart.
        """
        stored = [
            self._tensors[name] for name in sorted(self._tensors) if name.endswith("o_proj.weight")
        ]
        rows = [self._handle(info.file).get_slice(info.key)[:1] for info in stored]
        return digest(*(row.to(dtype).float().numpy() for row in rows))


def list_tokenizer_files(folder: Path, patterns: tuple[str, ...] = _TOKENIZER_FILES) -> set[str]:
    files = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return {file.relative_to(folder).as_posix() for file in files}


def read_tokenizer_files(folder: Path) -> dict[str, bytes]:
    """By their paths within the folder. A tokenizer with code of its own brings that along."""
    configs = list_tokenizer_files(folder, ("config.json", "tokenizer_config.json"))
    has_code = any(b'"AutoTokenizer"' in (folder / name).read_bytes() for name in configs)
    names = list_tokenizer_files(
        folder, (*_TOKENIZER_FILES, "*.py") if has_code else _TOKENIZER_FILES
    )
    return {name: (folder / name).read_bytes() for name in sorted(names)}
