"""What the public calls that keep state or hold resources do on their way in and out."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import torch

_P = ParamSpec("_P")
_R = TypeVar("_R")

_LIBRARIES = ("rlcore.", "megatron.", "torch.", "transformer_engine.", "contextlib")


def entry_point(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """The call's error holds no resource, and no copy of a weight outlives the call."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        earlier_error = sys.exception()
        # Autocast keeps its copy of a weight, even once the weight or the grad mode has changed.
        torch.clear_autocast_cache()
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            _release_frames(error, earlier_error)
            raise
        finally:
            torch.clear_autocast_cache()

    return call


@contextlib.contextmanager
def lasting_tensors() -> Iterator[None]:
    """For code that makes tensors for later calls.

    Made under `torch.inference_mode()`, they could not be changed or trained outside it.
    """
    if not torch.is_inference_mode_enabled():
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        yield


def _release_frames(error: BaseException, earlier_error: BaseException | None) -> None:
    """A traceback holds the variables of its frames, and with them activations, files and sockets.

    A caller who tries again inside `except` needs those to be free. The lines of the traceback
    stay, and so do the variables of the caller's own code, such as a loss.
    """
    pending: list[BaseException | None] = [error]
    seen = {id(None), id(earlier_error)}
    while pending:
        link = pending.pop()
        if link is None or id(link) in seen:
            continue
        seen.add(id(link))
        pending += [link.__cause__, link.__context__]
        for frame, _ in traceback.walk_tb(link.__traceback__):
            module = frame.f_globals.get("__name__", "")
            if module == "torch.nn.modules.module" and frame.f_code.co_name == "_call_impl":
                _empty_cells(frame)
            if module.startswith(_LIBRARIES):
                with contextlib.suppress(RuntimeError):  # it is still running
                    frame.clear()


def _empty_cells(frame: types.FrameType) -> None:
    """A module with hooks runs in a closure over its inputs, which even a cleared frame holds."""
    if frame.f_code.co_freevars:  # those cells would not be this call's alone
        return
    for referent in gc.get_referents(frame):
        if isinstance(referent, types.CellType):
            referent.cell_contents = None
