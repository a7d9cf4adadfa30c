"""Keeps Megatron's notes on optional packages from burying a job's output."""

import contextlib
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def quiet_fallbacks() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"(?is).*(apex|transformer.?engine|absl|falling back|not installed|deprecated)")
        yield


def import_megatron() -> None:
    with quiet_fallbacks():
        import megatron.core.models.gpt.gpt_layer_specs
        import megatron.core.optimizer  # noqa: F401
