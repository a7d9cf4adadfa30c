"""Optional start-up help: process groups, Hugging Face weights, and layers that need no Transformer Engine."""

from .._megatron import run_megatron_on_cpu
from ._adapter_folder import load_adapter, save_adapter
from ._export import export_weights, save_pretrained
from ._family import Family, StoredTensor
from ._launch import init_distributed
from ._layers import ValueHead
from ._load import load_pretrained
from ._lora import add_lora, without_lora
from ._refit import load_weights
from ._spec import layer_spec
from ._sync import receive_weights, send_weights
from ._weight_group import weight_group
from ._wrap import wrap_ddp
from .families import register_family

__all__ = [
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
    "weight_group",
    "without_lora",
    "wrap_ddp",
]
