"""Rotary angles for tokens whose places in a pass are not their positions."""

from __future__ import annotations

import contextlib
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
