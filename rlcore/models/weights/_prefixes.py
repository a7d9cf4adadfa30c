"""Between the names of a causal LM, which rlcore uses within, and those of a multimodal model."""

from __future__ import annotations

from collections.abc import Mapping

from ..._megatron import ModelView
from .._family import Family

_OF_A_CAUSAL_LM = ("model.embed_tokens.", "model.layers.", "model.norm.", "lm_head.", "score.")


def replace_prefix(name: str, prefixes: Mapping[str, str]) -> str:
    """By the first that fits."""
    old = next(filter(name.startswith, prefixes), None)
    return name if old is None else prefixes[old] + name[len(old) :]


def inverted(prefixes: Mapping[str, str]) -> dict[str, str]:
    """Where several lead to the same, the first is the way back."""
    return {new: old for old, new in reversed(list(prefixes.items()))}


def prefixes_in_memory(family: Family | None) -> dict[str, str]:
    """From a causal LM's names to those of transformers' modules: the family's first prefix."""
    if family is None or not family.text_config:
        return {}
    return inverted(dict(list(family.prefixes.items())[:1]))


def exported_prefixes(view: ModelView, *, in_memory: bool) -> Mapping[str, str]:
    """From a causal LM's names to those of transformers' modules, or else of the source's files."""
    if (source := view.record.source) is None:
        return {}
    return prefixes_in_memory(source.family) if in_memory else source.prefixes


def is_beside_text_model(name: str, family: Family | None) -> bool:
    """As a multimodal model's vision tower is. `name` is as a file or transformers has it."""
    if family is None or not family.text_config:
        return False
    return not name.startswith((*family.prefixes, *_OF_A_CAUSAL_LM))
