"""Argument checks that every package shares."""

import functools
import math
import numbers
import sys
import warnings
from typing import Any


def check_int(name: str, value: Any, minimum: int = 1, *, optional: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")


def check_positive(name: str, value: Any, *, optional: bool = False, or_zero: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not (0 < float(value) < math.inf or (or_zero and value == 0)):
        raise ValueError(
            f"{name} must be finite and {'at least' if or_zero else 'above'} 0, not {value}"
        )


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_type(name: str, value: Any, kind: type, *, optional: bool = False) -> None:
    if not isinstance(value, kind) and not (value is None and optional):
        raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")


@functools.cache
def warn_once(message: str) -> None:
    """For input that may be meant either way.

    Once in a process, whatever the warning filters say.
    """
    warnings.warn(message, stacklevel=2)


def is_dtensor(value: Any) -> bool:
    # The module is slow to import, and there is no DTensor without it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def subclasses(kind: type) -> list[Any]:
    """At any depth."""
    direct: list[Any] = type.__subclasses__(kind)
    return [each for child in direct for each in (child, *subclasses(child))]
