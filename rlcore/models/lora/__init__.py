"""LoRA adapters, and PEFT's folders of them."""

from ._load import load_adapter
from ._model import add_lora, without_lora
from ._save import save_adapter
