"""The pieces for generating and training on the same devices."""

from ._batch import rollouts_to_batch
from ._collector import RolloutCollector
from ._generation import MegatronGeneration
from ._offload import (
    memory_report,
    offload_after_refit,
    offload_before_refit,
    prepare_for_lp_inference,
    prepare_for_training,
)
from ._replay import ReplayBuffer
from ._types import Generation, Rollout, check_colocated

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
