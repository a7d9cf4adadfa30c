"""Process groups, pretrained models, their weights under Hugging Face names, and LoRA."""

from typing import TYPE_CHECKING

from .._forwarding import forwarding
from .._megatron import run_megatron_on_cpu
from ._data_parallel import DataParallel
from ._family import Family, StoredTensor
from ._launch import init_distributed
from ._layers import ValueHead, layer_spec
from ._load import load_pretrained
from ._vocabulary import set_vocab_size
from ._wrap import wrap_ddp
from .families import register_family
from .hf import save_pretrained
from .lora import add_lora, load_adapter, save_adapter, without_lora
from .weights import export_weights, load_weights

# Release 0.2.0 had weight sync here.
if TYPE_CHECKING:
    from ..sync import receive_weights, send_weights, weight_group
else:
    __getattr__ = forwarding(
        __name__, dict.fromkeys(["receive_weights", "send_weights", "weight_group"], "sync")
    )

__all__ = [
    "DataParallel",
    "Family",
    "StoredTensor",
    "ValueHead",
    "add_lora",
    "export_weights",
    "init_distributed",
    "layer_spec",
    "load_adapter",
    "load_pretrained",
    "load_weights",
    "receive_weights",
    "register_family",
    "run_megatron_on_cpu",
    "save_adapter",
    "save_pretrained",
    "send_weights",
    "set_vocab_size",
    "weight_group",
    "without_lora",
    "wrap_ddp",
]
