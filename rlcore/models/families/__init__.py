"""The families that `load_pretrained` knows, one in each file."""

from __future__ import annotations

from typing import TypeVar

from .._family import Family
from .deepseek_v3 import DeepseekV3
from .gemma3_text import Gemma3Text
from .glm4_moe import Glm4Moe
from .gpt_oss import GptOss
from .llama import Llama
from .mistral import Mistral
from .multimodal import Gemma3, Qwen3_5, Qwen3_5Moe
from .olmo3 import Olmo3
from .phi3 import Phi3
from .qwen2 import Qwen2
from .qwen3 import Qwen3
from .qwen3_5 import Qwen3_5MoeText, Qwen3_5Text, Qwen3Next
from .qwen3_moe import Qwen3Moe
from .qwen3_vl import Qwen3VL, Qwen3VLMoe

__all__: list[str] = []

_F = TypeVar("_F", bound=type[Family])

_DENSE = (Llama, Mistral, Qwen2, Qwen3, Qwen3_5Text, Gemma3Text, Olmo3, Phi3)
_WITH_EXPERTS = (Qwen3Moe, Qwen3Next, Qwen3_5MoeText, Glm4Moe, DeepseekV3, GptOss)
_MULTIMODAL = (Gemma3, Qwen3_5, Qwen3_5Moe, Qwen3VL, Qwen3VLMoe)

FAMILIES: dict[str, type[Family]] = {
    family.model_type: family for family in (*_DENSE, *_WITH_EXPERTS, *_MULTIMODAL)
}


def register_family(family: _F) -> _F:
    """Lets `load_pretrained` read a subclass's `model_type`, in place of any earlier family.

    Also a class decorator.
    """
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise TypeError(f"family must be a subclass of rlcore.Family, not {family!r}")
    for name in ("model_type", "class_name"):
        if not isinstance(getattr(family, name, None), str):
            raise TypeError(f"{family.__name__} must set {name} to a string")
    FAMILIES[family.model_type] = family
    return family
