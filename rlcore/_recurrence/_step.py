"""One more token for each of many sequences, whose states are updated where they lie.

On CUDA, a Triton kernel reads and writes each state once. Elsewhere, neighbouring states are taken
a few at a time, so that the passes over them stay in the processor's cache.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import silu

from ._chunked import KEY_NORM_EPS
from ._recur import RecurrentStates

_BLOCK_BYTES = 2 << 20


class StepSlots:
    """The slot of each sequence's state. No two are the same."""

    def __init__(self, slots: Sequence[int], device: torch.device) -> None:
        self.on_device = torch.tensor(slots, device=device)
        self.blocks = functools.cache(functools.partial(_blocks, slots))


def _blocks(slots: Sequence[int], longest: int) -> tuple[list[int], list[int]]:
    """Cuts them into ranges. Returns each one's first slot, and its length."""
    firsts, lengths = [slots[0]], [1]
    for slot in slots[1:]:
        if slot == firsts[-1] + lengths[-1] and lengths[-1] < longest:
            lengths[-1] += 1
        else:
            firsts.append(slot)
            lengths.append(1)
    return firsts, lengths


@functools.cache
def _has_kernel(device_type: str) -> bool:
    return device_type == "cuda" and importlib.util.find_spec("triton") is not None


def step(
    inputs: Tensor,
    decay: Tensor,
    beta: Tensor,
    filters: Tensor,
    cache: RecurrentStates,
    slots: StepSlots,
) -> Tensor:
    """As `recur`, where each token is a sequence of its own."""
    tails, matrices = cache
    newest = inputs.flatten(1)[:, None].to(tails.dtype)
    window = torch.cat([tails.index_select(0, slots.on_device), newest], 1)
    tails.index_copy_(0, slots.on_device, window[:, 1:])
    taps = filters.flatten(0, 1).T.to(matrices.dtype).contiguous()
    mixed = silu((window * taps).sum(1)).view(inputs.shape)
    if _has_kernel(inputs.device.type):
        from ._step_kernel import delta_step

        return delta_step(mixed, decay, beta, matrices, slots.on_device, inputs.dtype)
    with torch.autocast(inputs.device.type, enabled=False):
        return _delta_step(mixed, decay, beta, matrices, slots).to(inputs.dtype)


def _delta_step(
    mixed: Tensor, decay: Tensor, beta: Tensor, matrices: Tensor, slots: StepSlots
) -> Tensor:
    tokens, key_heads, _ = mixed.shape
    _, heads, key_size, value_size = matrices.shape
    pairs = mixed[..., : 2 * key_size].unflatten(2, (2, key_size))  # a query and a key
    pairs = pairs * (pairs.square().sum(3, keepdim=True) + KEY_NORM_EPS).rsqrt()
    if heads > key_heads:
        pairs = pairs.repeat_interleave(heads // key_heads, 1)
    query, key = pairs.split(1, 2)
    retained, beta = decay.exp()[..., None, None], beta[..., None, None]
    written = mixed[..., 2 * key_size :].reshape(tokens, heads, 1, value_size) * beta
    read = mixed.new_empty(tokens, heads, 2, value_size)  # by the query and by the key

    firsts, lengths = slots.blocks(max(1, _BLOCK_BYTES // matrices[0].nbytes))
    terms = (retained, pairs, read, read[:, :, 1:], beta, written, key.mT)
    for first, *block in zip(firsts, *(term.split(lengths) for term in terms)):
        own_retained, own_pairs, own_read, by_key, own_beta, own_written, own_key = block
        states = matrices[first : first + len(own_pairs)].mul_(own_retained)
        torch.matmul(own_pairs, states, out=own_read)
        states.addcmul_(own_key, own_written.addcmul_(by_key, own_beta, value=-1))

    # The query has read the state before this token's write, and so adds its share of that.
    output = read[:, :, :1].addcmul(written, (query * key).sum(3, keepdim=True))
    return output.squeeze(2).mul_(key_size**-0.5)
