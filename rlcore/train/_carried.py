"""Holds the tensors of carried pieces between microbatches, and the gradient that is owed to them.

A piece's first pass leaves its keys and values in each layer, and on the last stage its outputs. A
microbatch that reads the piece puts these before its own, and in backward leaves their gradient.
The piece's second pass adds that to its own gradient. It does so in its backward, since in a
pipeline its forward may come before the backward of its readers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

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
        piece = self._carry.piece
        if piece is not None and self._keeping is not None:
            self._kept_twice |= name in self._keeping
            own_part = own.detach()[: piece.length]
            self._keeping[name] = own_part.clone(memory_format=torch.contiguous_format)
        return _Join.apply(own, self, name)

    def extend(self, name: Hashable, own: Tensor) -> Tensor:
        """The forward of `join`."""
        if not self._kept:
            return own.view_as(own)
        return torch.cat([*(kept[name] for kept in self._kept), own])

    def settle(self, name: Hashable, grad: Tensor) -> Tensor:
        """Its backward. Many microbatches add to an owed gradient, so that is float32 at least."""
        carry, wide = self._carry, torch.promote_types(grad.dtype, torch.float32)
        lengths = [piece.length for piece in carry.reads]
        *of_pieces, own = grad.split([*lengths, len(grad) - sum(lengths)])
        for piece, kept, part in zip(carry.reads, self._kept, of_pieces):
            kept.pop(name, None)
            owed = self._owed[piece]
            owed[name] = owed[name].add_(part) if name in owed else part.to(wide, copy=True)
        if carry.piece is None or carry.keeps or name not in self._owed[carry.piece]:
            return own
        total = own.to(wide, copy=True)
        total[: carry.piece.length] += self._owed[carry.piece].pop(name)
        return total.to(grad.dtype)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, joiner: Joiner, name: Hashable) -> Tensor:
        ctx.joiner, ctx.output_name = joiner, name
        return joiner.extend(name, own)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.joiner.settle(ctx.output_name, grad), None, None
