"""Checkpoints that survive a kill and load on any layout."""

from ._load import Checkpoint, load_checkpoint
from ._save import save_checkpoint

__all__ = ["Checkpoint", "load_checkpoint", "save_checkpoint"]
