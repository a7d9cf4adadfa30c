"""The random streams that dropout draws from: torch's on the host and the device, and Megatron's
named ones.
"""

from __future__ import annotations

import hashlib

import torch
from torch import Tensor

from .._versions import patch

# Keys in checkpoints' rank files, beside the names of Megatron's streams.
HOST_STREAM_KEY = "torch on the host"
DEVICE_STREAM_KEY = "torch on the device"


def random_states(device: torch.device) -> dict[str, Tensor]:
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    states = {HOST_STREAM_KEY: torch.get_rng_state()}
    if device.type == "cuda":
        states[DEVICE_STREAM_KEY] = torch.cuda.get_rng_state(device)
    for name, state in get_cuda_rng_tracker().get_states().items():
        states[name] = state.get_state() if isinstance(state, torch.Generator) else state
    return states


@patch
def set_random_states(states: dict[str, Tensor], device: torch.device) -> None:
    """Megatron's tracker holds tensors or, for CUDA graphs, generators, which must stay the same
    objects.
    """
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    torch.set_rng_state(states[HOST_STREAM_KEY])
    if device.type == "cuda":
        torch.cuda.set_rng_state(states[DEVICE_STREAM_KEY], device)
    tracker = get_cuda_rng_tracker()
    tracked = dict(tracker.get_states())
    for name in tracked.keys() & states.keys():
        if isinstance(tracked[name], torch.Generator):
            tracked[name].set_state(states[name])
        else:
            tracked[name] = states[name]
    if tracked:
        tracker.set_states(tracked)


def branch_random_states(step: int, device: torch.device) -> None:
    """Seeds each stream from its state and the step.

    Ranks that draw alike still do, but not what step 0 drew.
    """
    states = {}
    for name, state in random_states(device).items():
        source = torch.Generator("cpu" if name == HOST_STREAM_KEY else device)
        source.set_state(state)
        draw = torch.randint(1 << 62, (), generator=source, device=source.device).item()
        seed = int.from_bytes(hashlib.sha256(f"{draw} {step}".encode()).digest()[:7], "little")
        states[name] = source.manual_seed(seed).get_state()
    set_random_states(states, device)
