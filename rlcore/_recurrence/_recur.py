"""All that a gated delta net does across tokens."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import silu

from . import _chunked, _fla
from ._convolution import convolve
from ._strands import Strands


class RecurrentStates(NamedTuple):
    """What a layer remembers of some sequences, each up to one of its tokens."""

    tails: Tensor  # [states, the convolution's width - 1, channels]: the last inputs
    matrices: Tensor  # float32 [states, heads, key size, value size]


def recur(
    inputs: Tensor,
    decay: Tensor,
    beta: Tensor,
    filters: Tensor,
    *,
    key_size: int,
    strands: Strands,
    given: RecurrentStates | None = None,
) -> tuple[Tensor, RecurrentStates | None]:
    """The convolution, SiLU and the delta rule. Returns the outputs and the kept states.

    `inputs` are [tokens, key heads, channels]: a query, a key, and the values of the heads that
    share them. `filters` are [key heads, channels, width]. `decay`, a logarithm, and `beta` are
    [tokens, heads], and the outputs [tokens, heads, value size].
    """
    tails, matrices = given or (None, None)
    mixed, tails = convolve(inputs.flatten(1), filters.flatten(0, 1), strands, tails)
    sizes = [key_size, key_size, inputs.shape[2] - 2 * key_size]
    query, key, value = silu(mixed).view(inputs.shape).split(sizes, 2)
    value = value.reshape(*decay.shape, -1)
    backend = _fla if _fla.can_use_fla(value) else _chunked
    output, matrices = backend.delta_rule(query, key, value, decay, beta, strands, matrices)
    return output, None if matrices is None else RecurrentStates(tails, matrices)
