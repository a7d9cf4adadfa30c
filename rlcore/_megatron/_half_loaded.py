"""The mark of a model whose load stopped halfway."""

from __future__ import annotations

from typing import Any

_MARK = "rlcore_half_loaded"  # on the model, the handle of the hook that refuses


def set_half_loaded(cores: list[Any], half_loaded: bool) -> None:
    """While it is set, rlcore's calls and the model's own `forward` refuse."""
    for core in cores:
        if handle := vars(core).pop(_MARK, None):
            handle.remove()
        if half_loaded:
            setattr(core, _MARK, core.register_forward_pre_hook(check_loaded_whole, prepend=True))


def check_loaded_whole(core: Any, _inputs: Any = None) -> None:
    if _MARK in vars(core):
        raise RuntimeError("the model is half loaded, since a load failed midway; load all its weights again")
