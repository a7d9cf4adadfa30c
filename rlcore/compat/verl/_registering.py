"""Puts rlcore's engines into verl's registry, and makes any failure heard."""

from __future__ import annotations

import logging
from typing import Any

from ..._import_hook import after_import

_TESTED_VERSION = "0.9.1"
_DEVICES = ["cuda", "cpu"]
_logger = logging.getLogger("rlcore")


def register_engines() -> None:
    """Now, or once verl has imported its own.

    Importing them takes Megatron and Transformer Engine along. A rollout server or a reward worker
    imports verl too, and must not load those.
    """
    import verl

    if verl.__version__ != _TESTED_VERSION:
        _logger.warning(
            "rlcore's plug-in is tested with verl %s, but this is verl %s; compare a few steps "
            "with and without VERL_ENGINE_VENDOR=rlcore",
            _TESTED_VERSION,
            verl.__version__,
        )
    after_import(lambda name: name == "verl.workers.engine", lambda _: _register_or_log())


def _register_or_log() -> None:
    """verl would hide an exception."""
    try:
        _register()
    except Exception:
        _logger.exception("VERL_ENGINE_VENDOR=rlcore is set, but rlcore's plug-in cannot load")


def _register() -> None:
    from verl.utils.device import get_device_name
    from verl.workers.engine import EngineRegistry

    def register(model_type: str, engine: type) -> None:
        EngineRegistry.register(model_type, "megatron", _DEVICES, "rlcore")(engine)

    try:
        from ._engine import ENGINES
    except Exception as error:
        # Without an entry, verl would take its own engine. A process that builds none may go on.
        for model_type in ("language_model", "value_model"):
            register(model_type, _failing_engine(error))
        raise
    for model_type, engine in ENGINES.items():
        register(model_type, engine)
    if (device := get_device_name()) not in _DEVICES:
        raise RuntimeError(f"rlcore does not run on {device!r} devices")


def _failing_engine(cause: Exception) -> type:
    from verl.workers.engine import BaseEngine

    class FailingEngine(BaseEngine):
        def __init__(self, *_: Any, **__: Any) -> None:
            raise RuntimeError(
                f"rlcore's plug-in cannot load: {cause!r}; mend that, or unset VERL_ENGINE_VENDOR"
            ) from cause

    return FailingEngine
