"""Makes a process without a GPU take rlcore's CUDA branch, on Transformer Engine's real Python.

`make test-te` installs that Python in a folder off the path, and names the folder in RLCORE_TEST_TE. On the path, and
without this module, it would break `import megatron.core`.
"""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import sys
import types
import warnings
from unittest import mock

import torch

from tests.te import apex, kernels, permutation

CPU = torch.device("cpu")
H100 = types.SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=132, total_memory=80 << 30)
# Megatron 0.21 imports these on first use, which would cost every rank a second.
_LATE_IMPORTS = ("megatron.core.models.gpt.experimental_attention_variant_module_specs", "megatron.core.models.mimo")


def install():
    """Must come before Megatron's import. Ranks call it again, since multiprocessing resets their path."""
    sys.path.append(os.environ["RLCORE_TEST_TE"])
    _install_once()


@functools.cache
def _install_once():
    assert "megatron.core" not in sys.modules, "Megatron has already looked for Transformer Engine"
    with_bridge = "RLCORE_TEST_BRIDGE" in os.environ
    if with_bridge:  # its defaults need this kernel
        sys.modules["fused_weight_gradient_mlp_cuda"] = apex
    _import_transformer_engine()
    _run_transformer_engine_on_cpu()
    _take_the_cuda_branch()
    with warnings.catch_warnings(action="ignore"):
        for name in _LATE_IMPORTS:
            importlib.import_module(name)
        if with_bridge:
            importlib.import_module("megatron.bridge")
            torch.nn.Module.cuda = lambda module, device=None: module  # it moves each model that it has built


class _Placeholder(type):
    """One of the extension's enums or classes. Its members spring up when asked for, and know only their `name`."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        member = _Placeholder(name, (), {"name": name})
        setattr(cls, name, member)
        return member

    def __int__(cls):
        return 0


class _Extension(types.ModuleType):
    """`transformer_engine_torch`. Every name can be imported, but only those in kernels.py can be called."""

    def __init__(self, name):
        super().__init__(name)
        # For `import *`. The RMSNorm layers look up LayerNorm's kernels too.
        self.__all__ = [key for key in vars(kernels) if not key.startswith("_")] + ["layernorm_fwd", "layernorm_bwd"]

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args, **kwargs):
            raise NotImplementedError(f"tests/te/kernels.py has no stand-in for {name}")

        default = _Placeholder(name, (), {"__init__": missing}) if name[0].isupper() else missing
        setattr(self, name, getattr(kernels, name, default))
        return getattr(self, name)


def _import_transformer_engine():
    os.environ["NVTE_PROJECT_BUILDING"] = "1"  # its own switch for not loading CUDA's libraries
    os.environ["NVTE_TORCH_COMPILE"] = "0"
    sys.modules["transformer_engine_torch"] = _Extension("transformer_engine_torch")
    torch.cuda.get_device_capability = lambda device=None: (H100.major, H100.minor)
    torch.cuda.get_device_properties = lambda device=None: H100

    # The package's __init__ goes last, since it would call the extension's loader before we could replace that.
    spec = importlib.util.find_spec("transformer_engine")
    package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.import_module("transformer_engine.common").load_framework_extension = lambda framework: None
    with mock.patch("torch.cuda.current_device", lambda: 0):
        importlib.import_module("transformer_engine.pytorch")  # the __init__ would hide an ImportError
        spec.loader.exec_module(package)

    launchers = sys.modules["transformer_engine.pytorch.triton.permutation"]
    for name, function in inspect.getmembers(permutation, inspect.isfunction):
        setattr(launchers, name, function)


def _run_transformer_engine_on_cpu():
    """As rlcore's CPU mode does for Megatron, shows its modules a `torch` in which "cuda" means the CPU."""
    from transformer_engine.pytorch.attention.dot_product_attention import utils
    from transformer_engine.pytorch.cpp_extensions import gemm

    from rlcore._megatron import _cpu

    proxy = _cpu._make_torch()
    proxy.cuda.is_available = lambda: True
    proxy.cuda.nvtx = types.SimpleNamespace(
        range=lambda name: contextlib.nullcontext(), range_push=lambda name: None, range_pop=lambda: None
    )
    _rebind("transformer_engine.", "torch", proxy)
    _rebind("transformer_engine.", "canonicalize_device", lambda device: CPU)
    _rebind("transformer_engine.", "_empty_tensor", torch.Tensor)
    is_cuda = torch.Tensor.is_cuda.__get__  # CPU mode has its own answer for Megatron's offloading optimizer
    torch.Tensor.is_cuda = property(lambda tensor: _caller().startswith("transformer_engine.") or is_cuda(tensor))
    torch.cuda.is_current_stream_capturing = lambda: False
    gemm.get_cublas_workspace = lambda device, overlap, grouped: [torch.empty(0)] if grouped else torch.empty(0)
    # It ends in `.to(device="cuda")`, which the proxy cannot see.
    utils.get_padding_mask = mock.patch.object(torch.Tensor, "to", lambda mask, device: mask)(utils.get_padding_mask)


def _take_the_cuda_branch():
    import rlcore.models  # noqa: F401

    _rebind("rlcore.", "on_cuda", lambda: True)
    _rebind("rlcore.", "own_device", lambda device_type: CPU)


def _caller():
    """The name of the module that called the function that asks."""
    return sys._getframe(2).f_globals.get("__name__", "")


def _rebind(package, name, value):
    """Replaces a global in each module of the package that defines or imports it."""
    modules = [module for key, module in sys.modules.items() if key.startswith(package) and name in vars(module)]
    assert modules, f"no module of {package} has {name}"
    for module in modules:
        setattr(module, name, value)
