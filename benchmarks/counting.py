"""Counts what a GPU would be asked to do, by running CUDA's code path on meta tensors.

A launch is a Triton launch or a torch operator, although some operators, such as `sort`, are several
kernels. Each is taken to pass once over its operands. So a Triton kernel counts all of every tensor that
it is given, whether it reads a few elements or reads them twice.

Meta tensors have no values: `nonzero` and `unique` find every element, and a read by the host finds 0.
"""

from __future__ import annotations

import collections
import contextlib
import importlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx.experimental import _config as meta_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from rlcore.ops import _kernels

_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
# These never read their first argument.
_FILLS = {"copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_GATHERS = {"gather", "index", "index_select", "embedding", "take"}
_SCATTERS = {"scatter_", "index_copy_", "index_fill_", "index_put_"}
_ADDING_SCATTERS = {"scatter_add_", "scatter_reduce_", "index_add_"}


@dataclass
class Counts:
    by_name: collections.Counter[str] = field(default_factory=collections.Counter)  # launches
    triton_launches: int = 0
    syncs: int = 0
    bytes_moved: int = 0

    @property
    def launches(self) -> int:
        return self.by_name.total()


def _on_device(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_meta]


def _covered(values: Any) -> int:
    """The tensors' bytes. An expanded dimension counts once."""
    return sum(
        x.itemsize * math.prod(size if stride else min(size, 1) for size, stride in zip(x.shape, x.stride()))
        for x in _on_device(values)
    )


def _scattered(name: str, args: tuple[Any, ...]) -> int:
    """The bytes of its destination that a scatter touches."""
    destination = args[0]
    if name == "index_put_":
        return torch.ops.aten.index(destination, args[1]).nbytes
    dim, index = args[1:3]
    per_index = 1 if name.startswith("scatter") else destination.numel() // max(1, destination.shape[dim])
    return index.numel() * per_index * destination.itemsize


def _traffic(name: str, args: tuple[Any, ...], inputs: dict[str, Any], result: Any) -> int:
    first, others, written = _covered(args[:1]), _covered((args[1:], inputs)), _covered(result)
    if name in _FILLS:
        first = 0
    elif name in _GATHERS:
        first = min(first, written)
    elif name == "searchsorted":
        first = min(first, result.numel() * args[0].shape[-1].bit_length() * args[0].itemsize)
    elif name in _SCATTERS | _ADDING_SCATTERS:
        written = _scattered(name, args)
        first = written if name in _ADDING_SCATTERS else 0
    return first + others + written


def _waits(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> bool:
    """Whether the host needs a value from the device, or makes a blocking copy."""
    if name in ("index", "index_put", "index_put_"):
        return any(index.dtype == torch.bool for index in _on_device(args[1]))
    if name == "_to_copy":
        return args[0].device != result.device and not kwargs.get("non_blocking")
    if name == "copy_":
        return args[0].device != args[1].device and args[1].ndim > 0 and not any(args[2:])
    depends_on_data = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(func.tags)
    return bool(depends_on_data) and kwargs.get("output_size") is None


def _answer(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs an operator, standing in where meta tensors have no answer."""
    if not _on_device(args):
        return func(*args, **kwargs)
    first = args[0]
    if name == "_local_scalar_dense":
        return torch.zeros((), dtype=first.dtype).item()
    if name == "_to_copy" and kwargs.get("device") == torch.device("cpu"):
        return torch.zeros(first.shape, dtype=kwargs.get("dtype", first.dtype))
    if name in ("_unique2", "unique_consecutive"):
        inverse = torch.empty_like(first, dtype=torch.int64)
        return first.new_empty(first.numel()), inverse, inverse.new_empty(first.numel())
    if name in ("mm", "addmm", "bmm") and isinstance(args[-1], torch.dtype):  # `out_dtype`
        *_, left, right, dtype = args
        return kwargs.get("out", left.new_empty(*left.shape[:-1], right.shape[-1], dtype=dtype))
    return func(*args, **kwargs)


class _Operators(TorchDispatchMode):
    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        result = _answer(func, name, args, kwargs)
        is_free = func.is_view or torch.Tag.inplace_view in func.tags or name in _FREE
        if is_free or not _on_device((args, result)):
            return result
        self.counts.syncs += _waits(func, name, args, kwargs, result)
        if _covered(result):
            outputs = {argument.name for argument in func._schema.arguments if argument.is_out}
            inputs = {key: value for key, value in kwargs.items() if key not in outputs}
            self.counts.by_name[name] += 1
            self.counts.bytes_moved += _traffic(name, args, inputs, result)
        return result


@contextlib.contextmanager
def counting() -> Iterator[Counts]:
    """Inside, meta tensors pass for CUDA's, the ops default to Triton, and its kernels do not run."""
    counts = Counts()
    triton_backend = importlib.import_module("rlcore.ops._kernels._triton")

    def launcher(kernel: Any, grid: Any) -> Callable[..., None]:
        def launch(*args: Any, **kwargs: Any) -> None:
            counts.by_name[kernel.fn.__name__] += 1
            counts.triton_launches += 1
            counts.bytes_moved += _covered((args, kwargs))

        return launch

    def no_context(*_: Any, **__: Any) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    with (
        mock.patch.object(KernelInterface, "__getitem__", launcher),  # compiled or interpreted
        mock.patch.object(_kernels, "_default", lambda _: triton_backend),
        mock.patch.object(Tensor, "is_cuda", Tensor.is_meta),
        mock.patch.object(meta_config, "meta_nonzero_assume_all_nonzero", True),
        # These three refuse the meta device.
        mock.patch.object(torch.cuda, "device", no_context),
        mock.patch.object(torch, "autocast", no_context),
        mock.patch.object(torch, "is_autocast_enabled", lambda *_: False),
        _Operators(counts),
    ):
        yield counts
