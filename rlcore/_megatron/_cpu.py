"""Runs real Megatron on a CPU, by showing its modules a `torch` in which "cuda" means the CPU.

Only Megatron sees the change: other code that asks for CUDA still fails. Nothing here happens on
import.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .._distributed import enter_cpu_mode, in_cpu_mode
from .._import_hook import after_import
from ._importing import (
    allow_optimizer_config_without_te,
    define_router_gemm,
    ignore_warnings_about_megatron,
    import_megatron,
)
from ._versions import patch

_CPU = torch.device("cpu")
_FACTORIES = (
    *("arange", "as_tensor", "empty", "full", "ones", "rand", "randn", "tensor", "zeros"),
    *("empty_like", "ones_like", "zeros_like"),
)


class _Proxy(types.ModuleType):
    def __init__(self, real: types.ModuleType, **replacements: Any) -> None:
        super().__init__(real.__name__)
        vars(self).update(replacements, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _Idle:
    """A stream or an event.

    CPU work is finished when its call returns, so there is never anything to wait for.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _wait(self, *args: Any, **kwargs: Any) -> _Idle:
        return self

    wait_stream = wait_event = record_event = record = wait = synchronize = _wait


class _DeviceType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> torch.device:
        return _CPU if args and str(args[0]).startswith("cuda") else torch.device(*args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch.device)


def _on_cpu(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def make(*args: Any, pin_memory: bool = False, **kwargs: Any) -> Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = _CPU
        return factory(*args, **kwargs)

    return make


def _all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Any = None,
    input_split_sizes: Any = None,
    **kwargs: Any,
) -> Any:
    def as_ints(sizes: Any) -> Any:  # Megatron passes arrays, which gloo refuses
        return None if sizes is None else [int(size) for size in sizes]

    sizes = as_ints(output_split_sizes), as_ints(input_split_sizes)
    return torch.distributed.all_to_all_single(output, input, *sizes, **kwargs)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _make_torch() -> _Proxy:
    cuda = _Proxy(
        torch.cuda,
        current_device=lambda: _CPU,
        synchronize=_nothing,
        is_current_stream_capturing=lambda: False,
        **dict.fromkeys(("Stream", "Event", "current_stream", "default_stream"), _Idle),
        stream=lambda _: contextlib.nullcontext(),
        # The CPU generator stands in for CUDA's, which keeps dropout right under TP and recompute.
        manual_seed=torch.manual_seed,
        get_rng_state=lambda *_, **__: torch.get_rng_state(),
        random=_Proxy(torch.cuda.random, get_rng_state=lambda *_, **__: torch.get_rng_state()),
        FloatTensor=torch.FloatTensor,
    )
    return _Proxy(
        torch,
        cuda=cuda,
        device=_DeviceType("device", (), {}),
        distributed=_Proxy(torch.distributed, all_to_all_single=_all_to_all_single),
        **{name: _on_cpu(getattr(torch, name)) for name in _FACTORIES},
    )


def _adapt(module: types.ModuleType, proxy: _Proxy) -> None:
    if vars(module).get("torch") is torch:
        module.torch = proxy  # type: ignore[attr-defined]
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    own_classes = [kind for kind in classes if kind.__module__ == module.__name__]
    # Megatron's fusions are torch.compile, which would recompile for each length.
    for owner in (module, *own_classes):
        for name, value in list(vars(owner).items()):
            if isinstance(value, types.FunctionType) and hasattr(value, "get_compiler_config"):
                setattr(owner, name, value._torchdynamo_orig_callable)  # type: ignore[attr-defined]


def _replace_for_megatron(name: str, callers: str, replacement: Callable[..., Any]) -> None:
    """Tensor methods cannot go through the proxy, so these look at who is calling."""
    original = getattr(Tensor, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_globals.get("__name__", "").startswith(callers):
            return replacement(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(Tensor, name, method)


def _cuda_type_name(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = torch._C.TensorBase.type(tensor, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


class _TwoMemories(TorchFunctionMode):
    """Shows each tensor as a GPU's, unless it comes from `cpu()` or from another that does."""

    def __init__(self) -> None:
        super().__init__()
        self._on_host = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        from_host = bool(args) and isinstance(args[0], Tensor) and args[0] in self._on_host
        if func == Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            return not from_host
        result = args[0] if func is Tensor.pin_memory else func(*args, **kwargs or {})
        if isinstance(result, Tensor) and (from_host or func is Tensor.cpu):
            self._on_host[result] = True
        return result


def _adapt_cpu_offload() -> None:
    """`optimizer_cpu_offload` divides the weights by `is_cuda`, and pins copies of some."""
    from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer

    divide = HybridDeviceOptimizer._get_sub_optimizer_param_groups

    def divide_between_two_memories(*args: Any) -> Any:
        with _TwoMemories():
            return divide(*args)

    HybridDeviceOptimizer._get_sub_optimizer_param_groups = divide_between_two_memories
    allow_optimizer_config_without_te()


def on_cuda() -> bool:
    """Whether Megatron runs on GPUs in this process."""
    return (
        not in_cpu_mode()
        and torch.distributed.get_backend() != "gloo"
        and torch.cuda.is_available()
    )


@patch
@functools.cache
def run_megatron_on_cpu() -> None:
    """Lets Megatron, which names "cuda" throughout, run on the CPU and gloo for the rest of the
    process.

    `init_distributed` does this by itself where there is no GPU. A framework that sets up
    Megatron's process groups on its own calls it first. Calling it again does nothing.
    """
    import_megatron()
    ignore_warnings_about_megatron()
    define_router_gemm()
    from megatron.core.tensor_parallel import random

    adapt = functools.partial(_adapt, proxy=_make_torch())
    after_import(lambda name: name.startswith("megatron."), adapt)
    enter_cpu_mode()
    _replace_for_megatron("cuda", "megatron.", lambda tensor, *_, **__: tensor)
    _replace_for_megatron("record_stream", "megatron.", _nothing)
    _replace_for_megatron("type", "megatron.core.optimizer", _cuda_type_name)
    _adapt_cpu_offload()
    warnings.filterwarnings("ignore", ".*CUDA_DEVICE_MAX_CONNECTIONS", module="megatron")
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
