"""Multimodal checkpoints whose text model is a family of its own."""

from __future__ import annotations

from .qwen3_5 import Qwen3_5MoeText, Qwen3_5Text


class Qwen3_5(Qwen3_5Text):  # which has the prefix already
    model_type = "qwen3_5"
    text_config = "text_config"


class Qwen3_5Moe(Qwen3_5MoeText):
    model_type = "qwen3_5_moe"
    text_config = "text_config"
