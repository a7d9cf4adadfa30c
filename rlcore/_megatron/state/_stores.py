"""Reads and writes one weight's moments and master weights, in whichever form they are kept."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._entry import lasting_tensors

MASTER = "master"  # its name in checkpoints, beside those of the moments
_TE_MASTER = "master_param"  # its name in the state of FusedAdam and of the offloading optimizer


@dataclass
class Store:
    """Float32 tensors, on the device or the host, as most optimizers keep them."""

    weight: Tensor  # the flat part of the model's parameter
    stepper: Any  # the torch optimizer that updates it
    updated: Tensor  # what that one takes for the parameter
    # Under `optimizer_cpu_offload`, Megatron's own master weights, which each step overwrites.
    mirror: Tensor | None = None

    @property
    def _state(self) -> dict[str, Any]:
        return self.stepper.state[self.updated]

    @property
    def has_master(self) -> bool:
        """Whether the master weights say more than the weights do."""
        return self.weight.dtype != torch.float32

    def moments(self) -> list[str]:
        return [
            name
            for name, value in self._state.items()
            if name not in ("step", _TE_MASTER) and isinstance(value, Tensor)
        ]

    def tensors(self) -> list[Tensor]:
        return [self.updated, *(x for x in self._state.values() if isinstance(x, Tensor))]

    def read(self, name: str) -> Tensor:
        """The flat values of a moment, or of `MASTER`."""
        return (self.updated if name == MASTER else self._state[name]).detach().view(-1)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Tensor]:
        """Yields a flat tensor to fill, once the model has its new weights."""
        values = self.read(name)
        yield values
        if name == MASTER and self.mirror is not None:
            self.mirror.detach().view(-1).copy_(values)

    @lasting_tensors()
    def reset(self, moments: list[str]) -> None:
        """Adam makes its moments in its first step. Taking one to have them would decay the
        weights.
        """
        existing = {name: self._state[name] for name in self.moments()}
        self._state.clear()
        for name in moments:
            self._state[name] = (
                existing[name] if name in existing else torch.zeros_like(self.updated)
            )

    def reload_master(self) -> None:
        """From the weights. Even float32 ones have a copy, if they are updated on the host."""
        if self.has_master or self.updated.data_ptr() != self.weight.data_ptr():
            with self.writing(MASTER) as master:
                master.copy_(self.weight)


class PrecisionAwareStore(Store):
    """Transformer Engine's FusedAdam, which may keep any of them in 16 bits.

    Float16 comes with a scale for each shard, and the master of a bfloat16 weight may be only the
    bits that the weight lacks. Neither would mean anything to another layout or optimizer, so this
    reads and writes plain values.
    """

    def _keeps(self, name: str) -> bool:
        return name != MASTER or (self.has_master and self.stepper.master_weights)

    @property
    def _keeps_remainders(self) -> bool:
        return self.stepper.store_param_remainders and self.updated.dtype == torch.bfloat16

    def read(self, name: str) -> Tensor:
        if not self._keeps(name):
            return super().read(name)
        if name != MASTER:
            is_scaled = self._state[name].dtype == torch.float16
            return self._unscaled(name) if is_scaled else super().read(name)
        if _TE_MASTER not in self._state:  # the first step will make it from the weights
            return self.weight.float()
        master = self._unscaled(_TE_MASTER)
        return _with_remainders(self.weight, master) if self._keeps_remainders else master

    def _unscaled(self, name: str) -> Tensor:
        return self.stepper.get_unscaled_state(self.updated, name).view(-1)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Tensor]:
        if not self._keeps(name):
            yield super().read(name)
            return
        values = torch.empty_like(self.weight, dtype=torch.float32)
        yield values
        if name == MASTER and self._keeps_remainders:
            values = _remainders(values, self.weight)
        key = _TE_MASTER if name == MASTER else name
        if key in self._state:  # before the first step, there is no master to write
            self.stepper.set_scaled_state(self.updated, key, values)

    @lasting_tensors()
    def reset(self, moments: list[str]) -> None:
        if not moments:
            self._state.clear()
        elif not self._state:
            self.stepper.initialize_state(self.updated, self._keeps_remainders)


def _with_remainders(weight: Tensor, remainders: Tensor) -> Tensor:
    """A remainder is the signed distance from a weight to its master, in steps of float32."""
    return (weight.float().view(torch.int32) + remainders).view(torch.float32)


def _remainders(master: Tensor, weight: Tensor) -> Tensor:
    """FusedAdam rounds a tie away from zero, and torch to even.

    A master that torch has rounded down from a tie is one step out of reach, and loses that step.
    """
    distance = master.abs().view(torch.int32) - weight.float().abs_().view(torch.int32)
    return distance.clamp_(-(2**15), 2**15 - 1).to(torch.int16)
