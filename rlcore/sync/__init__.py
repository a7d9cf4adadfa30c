"""Carries weights to another job.

Only `send_weights` needs a model, so it is imported when it is first used.
"""

from typing import TYPE_CHECKING

from .._forwarding import forwarding
from ._group import weight_group
from ._receive import receive_weights

if TYPE_CHECKING:
    from ._send import send_weights
else:
    __getattr__ = forwarding(__name__, {"send_weights": "sync._send"})

__all__ = ["receive_weights", "send_weights", "weight_group"]
