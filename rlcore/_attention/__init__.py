"""Attention kernels and rotary positions, in plain torch. Private to rlcore."""

from ._rotary import Rotation
from ._sdpa import without_cudnn
