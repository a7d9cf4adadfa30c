"""Generation with the training model's own weights."""

from ._generation import MegatronGeneration
