"""Generation, and the way from its rollouts to a training batch."""

from .._forwarding import keep_module
from ..offload import (
    memory_report,
    offload_after_refit,
    offload_before_refit,
    prepare_for_lp_inference,
    prepare_for_training,
)
from ._batch import rollouts_to_batch
from ._collector import RolloutCollector
from ._replay import ReplayBuffer
from ._types import Generation, Rollout, check_colocated
from .engine import MegatronGeneration

# Release 0.2.0 had the engine directly in this package, and offloading too.
keep_module("rollout._generation", {"Usage": "rollout.engine._generation"})

__all__ = [
    "Generation",
    "MegatronGeneration",
    "ReplayBuffer",
    "Rollout",
    "RolloutCollector",
    "check_colocated",
    "memory_report",
    "offload_after_refit",
    "offload_before_refit",
    "prepare_for_lp_inference",
    "prepare_for_training",
    "rollouts_to_batch",
]
