"""verl's Megatron engines, with their passes through rlcore or else through their own method."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable
from typing import Any

from verl.workers.engine.megatron import MegatronEngineWithLMHead, MegatronEngineWithValueHead

from ... import __version__
from ..._distributed import collectively, own_rank
from ..._megatron import ModelView
from ...train import RefusedCallError
from ._call import VerlCall
from ._fallback import why_verl_must_run
from ._pass import run_pass
from ._rows import read_rows

_SAVED_METRIC = "rlcore/tokens_saved"
_SWITCH_VALUES = {"": None, "0": False, "false": False, "1": True, "true": True}
_logged: set[str] = set()


class _PassesThroughRlcore:
    """Goes before one of verl's engines among the bases."""

    module: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._switches = {
            "skip_zero_advantages": bool(_read_switch("RLCORE_SKIP_ZERO_ADVANTAGES")),
            "share_prefixes": _read_switch("RLCORE_SHARE_PREFIXES"),
        }
        super().__init__(*args, **kwargs)
        _log_once(f"rlcore {__version__} is on, and runs the passes of verl's Megatron engine")

    def forward_backward_batch(
        self, data: Any, loss_function: Callable[..., Any] | None, forward_only: bool = False
    ) -> dict[str, Any]:
        call = VerlCall(
            engine=self,
            view=ModelView(self.module),
            data=data,
            loss_function=loss_function,
            training=not forward_only,
            has_value_head=isinstance(self, MegatronEngineWithValueHead),
            **self._switches,  # type: ignore[arg-type]
        )
        with collectively(call.view.all_ranks) as ranks:
            ranks.compare({f"RLCORE_{name.upper()}": on for name, on in self._switches.items()})
            own_reason = why_verl_must_run(call)
            rows = [] if own_reason else read_rows(call)
            reasons = ranks.gather(own_reason)

        reason = next(filter(None, reasons), None)
        if reason is None:
            try:
                return _with_share_saved(call, *run_pass(call, rows))
            except RefusedCallError as error:
                reason = str(error)
        kind = "training" if call.training else "scoring"
        _log_once(f"rlcore leaves a {kind} pass to verl's own method: {reason}")
        output = super().forward_backward_batch(data, loss_function, forward_only)  # type: ignore[misc]
        return _with_share_saved(call, output, 0.0)


class RlcoreEngineWithLMHead(_PassesThroughRlcore, MegatronEngineWithLMHead):
    pass


class RlcoreEngineWithValueHead(_PassesThroughRlcore, MegatronEngineWithValueHead):
    pass


ENGINES = {"language_model": RlcoreEngineWithLMHead, "value_model": RlcoreEngineWithValueHead}


def _with_share_saved(call: VerlCall, output: dict[str, Any], share: float) -> dict[str, Any]:
    """Only for rollouts: verl's SFT trainer would hand it to its loggers as a list."""
    if "metrics" in output and call.option("responses") is not None:
        output["metrics"][_SAVED_METRIC] = [share]
    return output


def _read_switch(name: str) -> bool | None:
    value = os.environ.get(name, "").strip().lower()
    if value not in _SWITCH_VALUES:
        raise ValueError(f"{name} must be 1 or 0, not {value!r}")
    return _SWITCH_VALUES[value]


def _log_once(message: str) -> None:
    """As a warning, since verl shows nothing less. Another row's number makes no new message."""
    kind = re.sub(r"\d+", "", message)
    if own_rank() == 0 and kind not in _logged:
        _logged.add(kind)
        logging.getLogger("rlcore").warning(message)
