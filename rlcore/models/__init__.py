"""Optional start-up help: process groups, Hugging Face weights, and layers that need no Transformer Engine."""

from .._megatron import run_megatron_on_cpu
from ._adapter_folder import load_adapter, save_adapter
from ._lora import add_lora, without_lora
from ._export import export_weights, save_pretrained
from ._launch import init_distributed
from ._layers import ValueHead
from ._load import load_pretrained
from ._spec import layer_spec
from ._wrap import wrap_ddp

__all__ = [
    "ValueHead",
    "export_weights",
    "init_distributed",
    "layer_spec",
    "load_pretrained",
    "run_megatron_on_cpu",
    "save_pretrained",
    "add_lora",
    "load_adapter",
    "save_adapter",
    "without_lora",
    "wrap_ddp",
]
