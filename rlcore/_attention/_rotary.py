"""RoPE at any positions, with sines and cosines that all layers share.

Megatron recomputes them twice in each.
"""

import torch
from torch import Tensor


class Rotation:
    def __init__(self, angles: Tensor, interleaved: bool, dtype: torch.dtype) -> None:
        """`angles` is [tokens, 1, 1, rotated columns], as Megatron's rotary embedding lays them
        out.
        """
        self._width = width = angles.shape[-1]
        columns = torch.arange(width, device=angles.device)
        self._partners = columns ^ 1 if interleaved else columns.roll(width // 2)
        self._cos = angles.cos().to(dtype)
        self._sin = (angles.sin() * (columns - self._partners).sign()).to(dtype)

    def __call__(self, heads: Tensor) -> Tensor:
        if heads.shape[-1] > self._width:
            return torch.cat([self(heads[..., : self._width]), heads[..., self._width :]], -1)
        return torch.addcmul(heads * self._cos, heads.index_select(-1, self._partners), self._sin)
