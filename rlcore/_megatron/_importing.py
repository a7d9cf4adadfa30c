"""Importing Megatron without its optional packages, and without its notes on them."""

import contextlib
import warnings
from collections.abc import Iterator

from ._versions import installed_version, patch, patch_before

_FALLBACK_NOTES = r"(?is).*(apex|transformer.?engine|absl|falling back|not installed|deprecated)"
_DEPRECATED_COLLECTIVES = (
    r"`torch\.distributed\.(reduce_scatter_tensor|all_gather_into_tensor)` is deprecated"
)


@contextlib.contextmanager
def quiet_fallbacks() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _FALLBACK_NOTES)
        yield


def import_megatron() -> None:
    with quiet_fallbacks():
        import megatron.core.models.gpt.gpt_layer_specs
        import megatron.core.optimizer  # noqa: F401
    installed_version()  # for its warning


def ignore_warnings_about_megatron() -> None:
    """For the rest of the process: torch's complaints about calls that only Megatron can change."""
    warnings.filterwarnings(
        "ignore", "The .grad attribute of a Tensor that is not a leaf", module="megatron"
    )
    warnings.filterwarnings("ignore", _DEPRECATED_COLLECTIVES)


@patch_before((0, 17, 0))
def define_router_gemm() -> None:
    """Without Transformer Engine, the router reads the name `te_general_gemm`, which was never
    defined.
    """
    from megatron.core.transformer.moe import moe_utils

    vars(moe_utils).setdefault("te_general_gemm", None)


@patch
def allow_optimizer_config_without_te() -> None:
    """A precision-aware `OptimizerConfig` compares Transformer Engine's version, which may be None,
    though under `optimizer_cpu_offload` it does not need that package.
    """
    from megatron.core import utils
    from megatron.core.optimizer import optimizer_config

    if utils.get_te_version() is None:
        optimizer_config.is_te_min_version = lambda *_: False
