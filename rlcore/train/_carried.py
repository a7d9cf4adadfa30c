"""Holds the tensors of carried pieces between microbatches, and the gradient that is owed to them.

A piece's first pass leaves its keys and values in each layer, and on the last stage its outputs. A
microbatch that reads the piece puts these before its own, and in backward leaves their gradient.
The piece's second pass adds that to its own gradient. It does so in its backward, since in a
pipeline its forward may come before the backward of its readers.

A recurrent layer leaves its states instead, one for each of the piece's exits.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._recurrence import RecurrentStates
from ..batching import CarriedPiece, Carry

Named = dict[Hashable, Tensor]


class CarriedTensors:
    """Of one model chunk, for one call."""

    def __init__(self) -> None:
        self._kept: dict[CarriedPiece, Named] = {}
        self._owed: dict[CarriedPiece, Named] = defaultdict(dict)

    def joiner(self, carry: Carry) -> Joiner:
        """From its last reader on, only the readers hold a piece, so it is freed as they end."""
        kept = [dict(self._kept[piece]) for piece in carry.reads]
        for piece in carry.last_reads:
            del self._kept[piece]
        keeping = None
        if carry.piece is not None and carry.keeps:
            keeping = self._kept[carry.piece] = {}
        return Joiner(carry, kept, keeping, self._owed)

    def unclaimed(self) -> list[Hashable]:
        """The names of the gradients that no second pass has taken."""
        return [name for owed in self._owed.values() for name in owed]


class Joiner:
    """One microbatch's way to the carried tensors. It lasts through recomputation and backward."""

    def __init__(
        self,
        carry: Carry,
        kept: list[Named],
        keeping: Named | None,
        owed: dict[CarriedPiece, Named],
    ) -> None:
        self._carry, self._kept, self._keeping, self._owed = carry, kept, keeping, owed
        self._kept_twice = False

    def restart(self) -> None:
        """Call it if the forward starts over."""
        if self._keeping is not None:
            self._keeping.clear()

    def end_forward(self) -> None:
        """A recomputation must keep nothing."""
        self._keeping = None
        if self._kept_twice:
            raise ValueError(
                "the model calls one attention layer twice in a pass, so its keys cannot be "
                "carried; pass share_prefixes=False"
            )

    def join_all(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Of a post-processor, which may be the user's own."""
        for name, own in outputs.items():
            if any(
                name not in kept or kept[name].shape[1:] != own.shape[1:] for kept in self._kept
            ):
                raise ValueError(
                    f"the post-processor's output {name!r} must be there in every microbatch, with "
                    "the same last dimensions; or else pass share_prefixes=False"
                )
        return {name: self.join(name, own) for name, own in outputs.items()}

    def join(self, name: Hashable, own: Tensor) -> Tensor:
        """From [own places, ...] to [carried and own places, ...]."""
        if (piece := self._carry.piece) is not None:
            self._keep(name, own[: piece.length])
        return _Join.apply(own, self, name)

    def read_states(self, layer: Hashable, sources: Sequence[Tensor]) -> RecurrentStates:
        """A recurrent layer's states at the exits of the pieces that it reads.

        They need a gradient if any of the `sources` does, of which the layer makes its own states.
        """
        names = [(layer, name) for name in RecurrentStates._fields]
        return RecurrentStates(*(_ReadStates.apply(self, name, *sources) for name in names))

    def keep_states(self, layer: Hashable, states: RecurrentStates, output: Tensor) -> Tensor:
        """Of its own piece. The `output` that it returns brings them their gradient."""
        for name, own in states._asdict().items():
            self._keep((layer, name), own)
            output = _ClaimGradient.apply(output, own, self, (layer, name))
        return output

    def _keep(self, name: Hashable, own: Tensor) -> None:
        if self._keeping is not None:
            self._kept_twice |= name in self._keeping
            self._keeping[name] = own.detach().clone(memory_format=torch.contiguous_format)

    def kept(self, name: Hashable) -> list[Tensor]:
        """Of each piece that it reads."""
        return [kept[name] for kept in self._kept]

    def owe(self, name: Hashable, grads: Sequence[Tensor]) -> None:
        """To those pieces. Many microbatches add to an owed gradient, so it is float32 at least."""
        for piece, kept, grad in zip(self._carry.reads, self._kept, grads):
            kept.pop(name, None)
            owed, wide = self._owed[piece], torch.promote_types(grad.dtype, torch.float32)
            owed[name] = owed[name].add_(grad) if name in owed else grad.to(wide, copy=True)

    def claim(self, name: Hashable) -> Tensor | None:
        """What is owed to its own piece, if this is the piece's second pass."""
        carry = self._carry
        if carry.piece is None or carry.keeps:
            return None
        return self._owed[carry.piece].pop(name, None)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, joiner: Joiner, name: Hashable) -> Tensor:
        parts = [*joiner.kept(name), own]
        ctx.joiner, ctx.kept_as, ctx.lengths = joiner, name, list(map(len, parts))
        return torch.cat(parts) if len(parts) > 1 else own.view_as(own)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        *of_pieces, own = grad.split(ctx.lengths)
        ctx.joiner.owe(ctx.kept_as, of_pieces)
        if (owed := ctx.joiner.claim(ctx.kept_as)) is None:
            return own, None, None
        total = own.to(owed.dtype, copy=True)
        total[: len(owed)] += owed
        return total.to(grad.dtype), None, None


class _ReadStates(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joiner: Joiner, name: Hashable, *_sources: Tensor) -> Tensor:
        parts = joiner.kept(name)
        ctx.joiner, ctx.kept_as, ctx.lengths = joiner, name, list(map(len, parts))
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        ctx.joiner.owe(ctx.kept_as, grad.split(ctx.lengths))
        return (None,) * len(ctx.needs_input_grad)


class _ClaimGradient(torch.autograd.Function):
    """Nothing in its own microbatch may read a kept state, so it hangs on the layer's output."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, _states: Tensor, joiner: Joiner, name: Hashable
    ) -> Tensor:
        ctx.joiner, ctx.kept_as = joiner, name
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        return grad, ctx.joiner.claim(ctx.kept_as), None, None
