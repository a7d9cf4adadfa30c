"""LoRA adapters that PEFT made, and what it computes with them."""

import contextlib
import tempfile
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import load_file

import rlcore
from tests import tiny as t

ALL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def base_model(folder, dtype=torch.float64):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, experts_implementation="eager").eval()


def save_with_peft(folder, path, **config):
    """A random adapter, with values that bfloat16 holds exactly."""
    import peft

    config = {"r": 4, "lora_alpha": 6, "target_modules": ALL, "task_type": "CAUSAL_LM"} | config
    model = peft.get_peft_model(base_model(folder, torch.float32), peft.LoraConfig(**config))
    generator = torch.Generator().manual_seed(1)
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data.copy_((0.1 * torch.randn(parameter.shape, generator=generator)).bfloat16())
    model.save_pretrained(path)
    return str(path)


def load_with_peft(folder, path, dtype=torch.float64):
    import peft

    options = {"is_trainable": True, "autocast_adapter_dtype": False}
    return peft.PeftModel.from_pretrained(base_model(folder, dtype), path, **options).eval()


def expected(folder, path, batch, dtype=torch.float64):
    """As `tiny.expected`, with only the adapter's gradients, by their names in its file."""
    result = t.expected(folder, batch, model=load_with_peft(folder, path, dtype))
    gradients = {name.replace(".default", ""): x for name, x in result["gradients"].items() if ".lora_" in name}
    return result | {"gradients": gradients}


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        folders = [own]
        dist.broadcast_object_list(folders)
        yield folders[0]
        dist.barrier()


def saved_tensors(model):
    with shared_folder() as folder:
        rlcore.save_adapter(model, folder)
        return {name: x.clone() for name, x in load_file(f"{folder}/adapter_model.safetensors").items()}


def whole_gradients(model):
    """What is saved of a model whose adapters are their own `main_grad`. The first TP rank's copies count."""
    with contextlib.ExitStack() as stack:
        for module in (module for chunk in model for module in chunk.modules()):
            gradients = {name: x.main_grad for name, x in module._parameters.items() if hasattr(x, "main_grad")}
            stack.enter_context(mock.patch.dict(module._parameters, gradients))
        return saved_tensors(model)
