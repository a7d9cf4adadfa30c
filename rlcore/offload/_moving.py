"""Makes room on the device, and takes it back.

Each call is idempotent, and they are safe in any order.

Under `overlap_param_gather`, all but `prepare_for_training` are data-parallel collectives.
Otherwise they are local.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._checks import check_choice
from .._distributed import collectively
from .._entry import entry_point, lasting_tensors
from .._megatron import chunks_of
from .._megatron.state import refuse_while_offloaded
from .._megatron.step import (
    ddp_setting,
    gather_parameters,
    gradient_buffers,
    parameter_gather_groups,
    placement_of,
    torch_optimizers,
)
from .._memory import is_offloaded
from ._guards import guard_tensors, unguard_tensors
from ._storage import (
    all_zero,
    host_bytes,
    is_away,
    release_storage,
    restore_storage,
    return_memory,
    storages_of,
)

_FOR_TRAINING = "rlcore.prepare_for_training(model, optimizer)"
_FOR_ANY_USE = f"rlcore.prepare_for_lp_inference(model) or {_FOR_TRAINING}"


@entry_point
@lasting_tensors()
def offload_before_refit(model: Any, optimizer: Any = None, *, grads: str = "keep") -> None:
    """Moves gradients and optimizer state to the host. The parameters stay where they are.

    `grads="keep"` holds gradients that are not all zero on the host; "discard" brings them back as
    zeros.
    """
    _offload(model, optimizer, grads, parameters=False)


@entry_point
@lasting_tensors()
def offload_after_refit(model: Any, optimizer: Any = None, *, grads: str = "keep") -> None:
    """As `offload_before_refit`, and the parameters and buffers leave too."""
    _offload(model, optimizer, grads, parameters=True)


@entry_point
@lasting_tensors()
def prepare_for_lp_inference(model: Any) -> None:
    """Brings the parameters back, whole, for scoring, generation or export."""
    memory = _Memory(model, None)

    with collectively(parameter_gather_groups(memory.chunks)) as ranks:
        memory.restore(memory.parameters)
        resident = ranks.gather(True)
    if all(resident):
        gather_parameters(memory.chunks)


@entry_point
@lasting_tensors()
def prepare_for_training(model: Any, optimizer: Any = None) -> None:
    """Brings parameters, gradients and optimizer state back."""
    memory = _Memory(model, optimizer)
    memory.restore(memory.parameters | memory.gradients | memory.optimizer)


def memory_report(model: Any, optimizer: Any = None) -> dict[str, dict[str, int]]:
    """This rank's bytes of "parameters", "gradients" and "optimizer" state.

    Each has "device", "host", and "reserved" for host copies that hold nothing now but are kept for
    the next offload. What `optimizer_cpu_offload` keeps on the host counts as "host", and its
    buffers for gradients as "reserved".
    """
    memory, report = _Memory(model, optimizer), {}
    kinds = {
        "parameters": memory.parameters,
        "gradients": memory.gradients,
        "optimizer": memory.optimizer,
    }
    for kind, storages in kinds.items():
        on_host = list(map(host_bytes, storages))
        report[kind] = {
            "device": sum(storage.nbytes() for storage in storages),
            "host": sum(size.used for size in on_host),
            "reserved": sum(size.reserved for size in on_host),
        }
    report["gradients"]["reserved"] += sum(x.nbytes() for x in memory.host_gradients)
    report["optimizer"]["host"] += sum(x.nbytes() for x in memory.host_optimizer)
    return report


def _offload(model: Any, optimizer: Any, grads: str, *, parameters: bool) -> None:
    chunks = chunks_of(model)

    with collectively(parameter_gather_groups(chunks)) as ranks:
        check_choice("grads", grads, ("keep", "discard"))
        list(torch_optimizers(optimizer))  # refuses what is none
        if any(ddp_setting(chunk, "nccl_ub") for chunk in chunks):
            raise ValueError(
                "nccl_ub registers DDP's buffers with NCCL, and they would come back unregistered"
            )
        resident = ranks.gather(
            not any(is_offloaded(x) for chunk in chunks for x in chunk.parameters())
        )

    if all(resident):  # if a rank lacks its parameters, they were made whole before they left
        gather_parameters(chunks)
    _Memory(chunks, optimizer).release(grads, parameters=parameters)


def _tensors_of(optimizers: list[Any]) -> tuple[list[Tensor], list[Tensor | None]]:
    """Their master weights and state, and the gradients that they have been given."""
    masters = [x for inner in optimizers for group in inner.param_groups for x in group["params"]]
    state = [
        value
        for inner in optimizers
        for of_master in inner.state.values()
        for value in of_master.values()
        if isinstance(value, Tensor)
    ]
    return masters + state, [master.grad for master in masters if master.is_leaf]


class _Memory:
    """The storages of a model and its optimizer.

    One that serves twice counts as the first of the three kinds.
    """

    def __init__(self, model: Any, optimizer: Any) -> None:
        self.chunks, self._optimizer = chunks_of(model), optimizer
        weights = [parameter for chunk in self.chunks for parameter in chunk.parameters()]
        self.device = weights[0].device
        buffers = [buffer for chunk in self.chunks for _, buffer in chunk.named_buffers()]
        gradients = [
            buffer.grad_data for chunk in self.chunks for buffer in gradient_buffers(chunk)
        ]
        gradients += [
            getattr(weight, name, None) for weight in weights for name in ("grad", "main_grad")
        ]
        placement = placement_of(optimizer)
        # What is on the host for good. The optimizer on the device lists that state too.
        host_state, host_gradients = _tensors_of(placement.host)
        self.host_optimizer = storages_of(host_state)
        self.host_gradients = storages_of(host_gradients)
        state, its_gradients = _tensors_of(placement.device)
        self._seen = {*self.host_optimizer, *self.host_gradients}
        self.parameters = self._claim(weights + buffers)
        self.gradients = self._claim(gradients + its_gradients)
        self.optimizer = self._claim(state)

    def _claim(self, tensors: list[Any]) -> dict[torch.UntypedStorage, torch.dtype]:
        on_device = [
            tensor for tensor in tensors if tensor is not None and tensor.device == self.device
        ]
        found = storages_of(on_device)
        claimed = {storage: dtype for storage, dtype in found.items() if storage not in self._seen}
        self._seen.update(claimed)
        return claimed

    def release(self, grads: str, *, parameters: bool) -> None:
        resident = [storage for storage in self._seen if not is_away(storage)]
        try:
            for storage, dtype in self.gradients.items():
                keep = grads == "keep" and (is_away(storage) or not all_zero(storage, dtype))
                release_storage(storage, keep=keep)
            for storage in self.optimizer:
                release_storage(storage)
            if parameters:
                for storage in self.parameters:
                    release_storage(storage)
        finally:  # the host may run out of memory halfway
            refusals = {storage: self._refusal(storage) for storage in resident if is_away(storage)}
            guard_tensors(refusals, [self.chunks, self._optimizer])
            self._guard_methods()
        return_memory(self.device)

    def restore(self, storages: Iterable[torch.UntypedStorage]) -> None:
        try:
            for storage in storages:
                restore_storage(storage)
        finally:
            unguard_tensors()
            self._guard_methods()

    def _refusal(self, storage: torch.UntypedStorage) -> str:
        if storage in self.parameters:
            return f"the parameters are offloaded; call {_FOR_ANY_USE} first"
        what = "the gradients are" if storage in self.gradients else "the optimizer's state is"
        return f"{what} offloaded; call {_FOR_TRAINING} first"

    def _guard_methods(self) -> None:
        parameters, gradients, state = (
            {storage: self._refusal(storage) for storage in storages if is_away(storage)}
            for storages in (self.parameters, self.gradients, self.optimizer)
        )
        refuse_while_offloaded(
            self.chunks, self._optimizer, parameters=parameters, gradients=gradients, state=state
        )
