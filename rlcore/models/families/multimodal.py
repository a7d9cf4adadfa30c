"""Multimodal checkpoints whose text model is a family of its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from .gemma3_text import Gemma3Text
from .qwen3_5 import Qwen3_5MoeText, Qwen3_5Text


class Gemma3(Gemma3Text):
    model_type = "gemma3"
    text_config = "text_config"
    prefixes: ClassVar[Mapping[str, str]] = {
        "model.language_model.": "model.",
        # As on the hub, and as transformers saves it by default.
        "language_model.model.": "model.",
        "language_model.lm_head.": "lm_head.",
    }


class Qwen3_5(Qwen3_5Text):  # which has the prefix already
    model_type = "qwen3_5"
    text_config = "text_config"


class Qwen3_5Moe(Qwen3_5MoeText):
    model_type = "qwen3_5_moe"
    text_config = "text_config"
