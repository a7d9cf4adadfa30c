"""Moves a model's state off the device and back, to make room for generation."""

from ._moving import (
    memory_report,
    offload_after_refit,
    offload_before_refit,
    prepare_for_lp_inference,
    prepare_for_training,
)
from ._storage import release_storage, restore_storage, return_memory, storages_of

__all__ = [
    "memory_report",
    "offload_after_refit",
    "offload_before_refit",
    "prepare_for_lp_inference",
    "prepare_for_training",
]
