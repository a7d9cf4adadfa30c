"""Observers of what real code does: its collectives, its GEMMs and its temporaries."""

import sys

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.collectives = []  # (name, tensors)
        self.multiply_adds = 0
        self.ops = []
        self._storages = []
        self.made = []  # (dtype, shape) of each tensor with memory of its own

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        self.ops.append(func.__name__)
        if func.namespace == "c10d":
            self.collectives.append((func.__name__, inputs))
        elif func.overloadpacket in (aten.mm, aten.addmm, aten.addmm_, aten.bmm):
            *_, left, right = (x for x in args if isinstance(x, torch.Tensor))
            self.multiply_adds += left.numel() * right.shape[-1]
        known = {x.untyped_storage() for x in inputs}
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and x.untyped_storage() not in known:
                self.made.append((x.dtype, x.shape))
                self._storages.append((StorageWeakRef(x.untyped_storage()), x.untyped_storage().nbytes()))
        return result

    def live_bytes(self):
        """Of what was made under the watch, and is still held."""
        return sum(size for storage, size in self._storages if not storage.expired())

    def largest(self, dtype=None):
        return max((shape.numel() for kind, shape in self.made if dtype in (None, kind)), default=0)


NCCL_DTYPES = {
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
}
NCCL_CALLS = (
    "allreduce",
    "broadcast",
    "allgather",
    "_allgather",
    "reduce_scatter",
    "_reduce_scatter",
    "alltoall",
    "send",
    "recv_",
    "barrier",
)


class GpuRules(torch.overrides.TorchFunctionMode):
    """Fails on what a CPU forgives: rlcore making a tensor on the default device, or a collective that NCCL refuses."""

    FACTORIES = _device_constructors()

    def __init__(self):
        super().__init__()
        self.watch = Watch()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, caller = kwargs or {}, sys._getframe(1)
        module = caller.f_globals["__name__"]
        ours = module.startswith("rlcore") and module != "rlcore._megatron._cpu"  # Megatron's calls pass through it
        if func in self.FACTORIES and ours:
            assert kwargs.get("device") is not None, f"{caller.f_code.co_filename}:{caller.f_lineno} names no device"
        return func(*args, **kwargs)

    def __enter__(self):
        self.watch.__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self.watch.__exit__(*error)
        for name, tensors in self.watch.collectives if error[0] is None else ():
            assert name.startswith(NCCL_CALLS), name
            assert all(x.is_contiguous() and x.dtype in NCCL_DTYPES for x in tensors), name
            if name.startswith("allgather_.") or name.startswith("reduce_scatter_."):
                assert len({x.shape for x in tensors}) == 1, name
