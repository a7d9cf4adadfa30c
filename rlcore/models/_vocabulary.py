"""Keeps a model from predicting ids that its tokenizer lacks."""

from __future__ import annotations

from typing import Any

from .._megatron import ModelView, record_of


def set_vocab_size(model: Any, vocab_size: int) -> None:
    """From now on, the trainer and the engine give ids from `vocab_size` on no probability.

    Many models have more embeddings than their tokenizer has ids. Call it on every rank, before you
    make an engine. The weights stay as they are, and are saved and exported whole.
    """
    view = ModelView(model)
    view.check_vocab_size(vocab_size)
    for core in view.cores:
        record_of(core).vocab_size = int(vocab_size)
