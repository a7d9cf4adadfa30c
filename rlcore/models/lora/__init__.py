"""LoRA adapters, and PEFT's folders of them."""

from ._folder import load_adapter, save_adapter
from ._model import add_lora, without_lora
