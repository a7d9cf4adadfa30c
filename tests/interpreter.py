"""Spares Triton's interpreter the work that changes no result, which is half of its time in these tests."""

import dataclasses
import importlib.util
import os


def speed_up_interpreter():
    if os.environ.get("TRITON_INTERPRET") != "1" or importlib.util.find_spec("triton") is None:
        return
    import triton

    if not triton.__version__.startswith("3.9."):  # what follows is private to Triton
        return
    from triton.runtime import interpreter

    _patch_the_language_once_per_launch(interpreter)
    # It repeats each integer operation in 64 bits, for an assertion that it only makes with `debug`.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_the_language_once_per_launch(interpreter):
    """It searches `triton.language` for builtins at each call of a device function, though they stay patched."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)  # what gets patched depends on the module's imports
        return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
