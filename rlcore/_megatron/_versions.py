"""Which Megatron is installed, and the list of patches that rlcore applies to it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Version = tuple[int, int, int]
NEWEST_TESTED: Version = (0, 21, 0)

# Each patch's name, and the first version that no longer needs it. docs/architecture.md has the
# same list.
PATCHES: dict[str, Version | None] = {}

_P = ParamSpec("_P")
_R = TypeVar("_R")


@functools.cache
def installed_version() -> Version:
    """Warns, once, if it is newer than those tested."""
    from megatron.core import package_info

    version = (package_info.MAJOR, package_info.MINOR, package_info.PATCH)
    if version > NEWEST_TESTED:
        installed, tested = (".".join(map(str, each)) for each in (version, NEWEST_TESTED))
        warnings.warn(
            f"megatron-core {installed} is newer than {tested}, "
            "the newest that rlcore was tested with. "
            "rlcore relies on some of its internals, "
            "so compare a few results with a tested version.",
            stacklevel=1,
        )
    return version


def patch(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Marks a function that reaches inside every version of Megatron.

    Its docstring gives the reason.
    """
    PATCHES[function.__name__] = None
    return function


def patch_before(fixed_in: Version) -> Callable[[Callable[_P, None]], Callable[_P, None]]:
    """Marks a workaround for a fault that `fixed_in` has mended.

    From that version on, the function does nothing.
    """

    def decorate(function: Callable[_P, None]) -> Callable[_P, None]:
        PATCHES[function.__name__] = fixed_in

        @functools.wraps(function)
        def apply_if_needed(*args: _P.args, **kwargs: _P.kwargs) -> None:
            if installed_version() < fixed_in:
                function(*args, **kwargs)

        return apply_if_needed

    return decorate
