"""Makes room on the device, and takes it back. Each call is idempotent, and they are safe in any order.

Under `overlap_param_gather`, those that need whole parameters are data-parallel collectives.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._checks import check_choice
from ..train._model import chunks_of, gradient_buffers, whole_parameters, wrappers
from . import _storage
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
    memory.gather_parameters()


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
    for kind in ("parameters", "gradients", "optimizer"):
        sizes = [(storage.nbytes(), *_storage.host_bytes(storage)) for storage in getattr(memory, kind)]
        report[kind] = dict(zip(("device", "host", "reserved"), map(sum, zip((0, 0, 0), *sizes))))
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
        for inner in _torch_optimizers(optimizer):
            masters += [parameter for group in inner.param_groups for parameter in group["params"]]
            states += [value for state in inner.state.values() for value in state.values() if isinstance(value, Tensor)]
        gradients += [master.grad for master in masters if master.is_leaf]
        self._seen: set[torch.UntypedStorage] = set()
        self.parameters = self._claim(weights + buffers)
        self.gradients = self._claim(gradients)
        self.optimizer = self._claim(masters + states)

    def _claim(self, tensors: list[Any]) -> dict[torch.UntypedStorage, torch.dtype]:
        found = _storage.storages_of(
            tensor for tensor in tensors if tensor is not None and tensor.device == self.device
        )
        claimed = {storage: dtype for storage, dtype in found.items() if storage not in self._seen}
        self._seen.update(claimed)
        return claimed

    def gather_parameters(self) -> None:
        with whole_parameters(self.chunks):
            pass

    def offload(self, grads: str, *, parameters: bool) -> None:
        check_choice("grads", grads, ("keep", "discard"))
        if not any(map(_storage.is_away, self.parameters)):
            self.gather_parameters()  # also waits for a gather that is still writing to them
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
            guard(wrappers(chunk)[-1], ("forward", *_SAVING), self.parameters, "prepare_for_lp_inference(model)")
            guard(chunk, ("zero_grad_buffer",), self.gradients, "prepare_for_training(model, optimizer)")
        for methods, storages in ((("step",), self.gradients), (_SAVING, {})):
            needed = storages | self.parameters | self.optimizer
            guard(self._optimizer, methods, needed, "prepare_for_training(model, optimizer)")


def _torch_optimizers(optimizer: Any) -> Iterator[Any]:
    if hasattr(optimizer, "chained_optimizers"):
        for link in optimizer.chained_optimizers:
            yield from _torch_optimizers(link)
    elif hasattr(optimizer, "optimizer"):
        yield from _torch_optimizers(optimizer.optimizer)
    elif hasattr(optimizer, "param_groups"):
        yield optimizer
    elif optimizer is not None:
        raise TypeError(f"optimizer must be Megatron's or torch's, not {type(optimizer).__name__}")
