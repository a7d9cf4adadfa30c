"""What one forward pass takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Microbatch:
    """This rank's tokens, already packed and CP-sharded: [b, s], where b is 1 when packed.

    `targets[i, j]` is the token that follows `input_ids[i, j]` in its sequence, and `mask` says
    where it is scored. `fields` holds further per-token tensors that a post-processor reads,
    aligned with `targets`.
    """

    input_ids: Tensor
    targets: Tensor
    mask: Tensor | None = None
    position_ids: Tensor | None = None
    packed_seq_params: Any = None
    fields: Mapping[str, Tensor] = field(default_factory=dict)
