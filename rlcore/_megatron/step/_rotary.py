"""Rotary angles for tokens whose places in a pass are not their positions, and for layers with
frequencies of their own.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..._override import override
from .._versions import patch


@patch
def rotate_at_positions(core: Any, positions: Tensor) -> contextlib.AbstractContextManager[None]:
    """Megatron's RoPE ignores `position_ids`.

    For `runs_params`, this hands it each token's own row of the table.
    """
    if core.position_embedding_type not in ("rope", "yarn"):
        return contextlib.nullcontext()
    make_table = core.rotary_pos_emb.forward

    def rows_of_table(longest: int, **options: Any) -> Any:
        length = 1 << max(longest - 1, 255).bit_length()  # Megatron keeps a table for each length
        # As packed, the table is not sliced for context parallelism.
        table = make_table(length, **options | {"packed_seq": True})
        if isinstance(table, tuple):  # YaRN's, with its scale
            return table[0][positions], *table[1:]
        return table[positions]

    return override(core.rotary_pos_emb, forward=rows_of_table)


@dataclass(frozen=True)
class OwnAngles:
    """A pre-hook that leaves an attention layer its own columns of the model's rotary table."""

    frequencies: range  # among the model's
    interleaved: bool

    def of(self, table: Tensor) -> Tensor:
        """A table has each frequency twice: in two halves, or side by side."""
        start, count = self.frequencies.start, len(self.frequencies)
        if self.interleaved:
            return table.narrow(-1, 2 * start, 2 * count).contiguous()
        return table.unflatten(-1, (2, -1)).narrow(-1, start, count).flatten(-2).contiguous()

    def __call__(self, _module: Any, args: Any, options: dict[str, Any]) -> Any:
        if (table := options.get("rotary_pos_emb")) is None:
            return None
        return args, options | {"rotary_pos_emb": self.of(table)}


@patch
def take_own_angles(attention: Any, frequencies: range) -> None:
    """`GPTModel` makes one rotary table for all layers.

    So it gets the frequencies of every type of layer, and each layer takes its columns. The table
    stays one tensor, which context parallelism cuts and recomputation keeps as usual.
    """
    hook = OwnAngles(frequencies, attention.config.rotary_interleaved)
    attention.register_forward_pre_hook(hook, with_kwargs=True)


def own_angles_of(attention: Any) -> OwnAngles | None:
    """None if it takes the whole table."""
    hooks = attention._forward_pre_hooks.values()
    return next((hook for hook in hooks if isinstance(hook, OwnAngles)), None)
