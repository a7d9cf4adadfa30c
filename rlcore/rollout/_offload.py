"""Makes room on the device, and takes it back. Each call is idempotent, and they are safe in any order.

Under `overlap_param_gather`, those that need whole parameters are data-parallel collectives.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _storage
from .._checks import check_choice
from .._megatron import chunks_of, ddp_setting, gather_parameters, gradient_buffers, torch_optimizers, unwrap
from ._guards import guard, guard_main_grads

_SAVING = ("state_dict", "sharded_state_dict", "load_state_dict")


def offload_before_refit(model: Any, optimizer: Any = None, *, grads: str = "keep") -> None:
    """Moves gradients and optimizer state to the host. The parameters stay where they are.

    `grads="keep"` holds gradients that are not all zero on the host; "discard" brings them back as zeros.
    """
    _Memory(model, optimizer).offload(grads, parameters=False)


def offload_after_refit(model: Any, optimizer: Any = None, *, grads: str = "keep") -> None:
    """As `offload_before_refit`, and the parameters and buffers leave too."""
    _Memory(model, optimizer).offload(grads, parameters=True)


def prepare_for_lp_inference(model: Any) -> None:
    """Brings the parameters back, whole, for scoring, generation or export."""
    memory = _Memory(model, None)
    for storage in memory.parameters:
        _storage.restore(storage)
    memory.update_guards()
    gather_parameters(memory.chunks)


def prepare_for_training(model: Any, optimizer: Any = None) -> None:
    """Brings parameters, gradients and optimizer state back."""
    memory = _Memory(model, optimizer)
    for storage in memory.parameters | memory.gradients | memory.optimizer:
        _storage.restore(storage)
    memory.update_guards()


def memory_report(model: Any, optimizer: Any = None) -> dict[str, dict[str, int]]:
    """This rank's bytes of "parameters", "gradients" and "optimizer" state.

    Each has "device", "host", and "reserved" for host copies that hold nothing now but are kept for the next offload.
    """
    memory, report = _Memory(model, optimizer), {}
    kinds = {"parameters": memory.parameters, "gradients": memory.gradients, "optimizer": memory.optimizer}
    for kind, storages in kinds.items():
        on_host = list(map(_storage.host_bytes, storages))
        report[kind] = {
            "device": sum(storage.nbytes() for storage in storages),
            "host": sum(size.used for size in on_host),
            "reserved": sum(size.reserved for size in on_host),
        }
    return report


class _Memory:
    """The storages of a model and its optimizer. One that serves twice counts as the first of the three kinds."""

    def __init__(self, model: Any, optimizer: Any) -> None:
        self.chunks, self._optimizer = chunks_of(model), optimizer
        weights = [parameter for chunk in self.chunks for parameter in chunk.parameters()]
        self.device = weights[0].device
        buffers = [buffer for chunk in self.chunks for _, buffer in chunk.named_buffers()]
        gradients = [buffer.grad_data for chunk in self.chunks for buffer in gradient_buffers(chunk)]
        gradients += [getattr(weight, name, None) for weight in weights for name in ("grad", "main_grad")]
        masters, states = [], []
        for inner in torch_optimizers(optimizer):
            masters += [parameter for group in inner.param_groups for parameter in group["params"]]
            states += [value for state in inner.state.values() for value in state.values() if isinstance(value, Tensor)]
        gradients += [master.grad for master in masters if master.is_leaf]
        self._seen: set[torch.UntypedStorage] = set()
        self.parameters = self._claim(weights + buffers)
        self.gradients = self._claim(gradients)
        self.optimizer = self._claim(masters + states)

    def _claim(self, tensors: list[Any]) -> dict[torch.UntypedStorage, torch.dtype]:
        on_device = [tensor for tensor in tensors if tensor is not None and tensor.device == self.device]
        found = _storage.storages_of(on_device)
        claimed = {storage: dtype for storage, dtype in found.items() if storage not in self._seen}
        self._seen.update(claimed)
        return claimed

    def offload(self, grads: str, *, parameters: bool) -> None:
        check_choice("grads", grads, ("keep", "discard"))
        if any(ddp_setting(chunk, "nccl_ub") for chunk in self.chunks):
            raise ValueError("nccl_ub registers DDP's buffers with NCCL, and they would come back unregistered")
        if not any(map(_storage.is_away, self.parameters)):
            gather_parameters(self.chunks)
        for storage, dtype in self.gradients.items():
            keep = grads == "keep" and (_storage.is_away(storage) or not _storage.all_zero(storage, dtype))
            _storage.release(storage, keep=keep)
        for storage in self.optimizer:
            _storage.release(storage)
        for storage in self.parameters if parameters else ():
            _storage.release(storage)
        self.update_guards()
        _storage.return_memory(self.device)

    def update_guards(self) -> None:
        for chunk in self.chunks:
            guard_main_grads(chunk.parameters())
            guard(unwrap(chunk), ("forward", *_SAVING), self.parameters, "prepare_for_lp_inference(model)")
            guard(chunk, ("zero_grad_buffer",), self.gradients, "prepare_for_training(model, optimizer)")
        for methods, storages in ((("step",), self.gradients), (_SAVING, {})):
            needed = storages | self.parameters | self.optimizer
            guard(self._optimizer, methods, needed, "prepare_for_training(model, optimizer)")
