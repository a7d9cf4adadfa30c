"""Counts of Python calls. Unlike times, they are the same on every machine."""

import contextlib
import sys
from types import SimpleNamespace

from rlcore._megatron import unwrap


def calls_of_a_step(engine, model):
    """As cProfile counts them: of Python functions, and of built-in ones from Python.

    `total` has them all, and `outside` those outside the stack of decoder layers.
    """
    counts, inside = SimpleNamespace(total=0, outside=0), []

    def count(frame, event, _):
        if event in ("call", "c_call"):
            counts.total += 1
            counts.outside += not inside

    with contextlib.ExitStack() as stack:
        for decoder in (unwrap(chunk).decoder for chunk in model):
            stack.enter_context(decoder.register_forward_pre_hook(lambda *_: inside.append(None)))
            stack.enter_context(decoder.register_forward_hook(lambda *_: inside.clear()))
        for _ in range(3):  # the prefill, and whatever is done only once
            engine.step()
        before = engine.usage.computed_tokens
        stack.callback(sys.setprofile, sys.getprofile())
        sys.setprofile(count)
        engine.step()
    assert engine.usage.computed_tokens - before > 0
    return counts
