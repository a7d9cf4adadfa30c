"""The files that travel with a model's weights: its tokenizer, chat templates and generation config."""

from __future__ import annotations

from pathlib import Path

GENERATION_CONFIG = "generation_config.json"
PATTERNS = (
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
)


def list_tokenizer_files(folder: Path, patterns: tuple[str, ...] = PATTERNS) -> set[str]:
    files = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return {file.relative_to(folder).as_posix() for file in files}


def read_tokenizer_files(folder: Path) -> dict[str, bytes]:
    """By their paths within the folder. A tokenizer with code of its own brings that along."""
    configs = list_tokenizer_files(folder, ("config.json", "tokenizer_config.json"))
    has_code = any(b'"AutoTokenizer"' in (folder / name).read_bytes() for name in configs)
    names = list_tokenizer_files(folder, (*PATTERNS, "*.py") if has_code else PATTERNS)
    return {name: (folder / name).read_bytes() for name in sorted(names)}
