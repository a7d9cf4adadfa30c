"""Runs a model up to its output layer, where that is known to change nothing."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._override import override
from .._record import record_of
from .._versions import installed_version, patch
from .._view import unwrap, wrappers

_HAS_OUTPUT_PROCESSOR = (0, 18, 0)


@dataclass
class DeferredHead:
    """A call of a plain output layer that has not been carried out."""

    layer: Any
    layer_input: Tensor  # [s, b, H], with s sharded under sequence parallelism
    weight: Tensor
    run_layer: Callable[[], Tensor]

    @functools.cached_property
    def hidden(self) -> Tensor:
        """[b, s, H], whole."""
        hidden = self.layer_input
        if self.layer.sequence_parallel:
            from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

            hidden = gather_from_sequence_parallel_region(hidden, group=self.layer.tp_group)
        return hidden.transpose(0, 1)

    def logits(self) -> Tensor:
        """[b, s, V/tp], as the model would have returned them."""
        return self.run_layer().transpose(0, 1)


@patch
def keep_autograd_weight_gradient(weight: Tensor) -> None:
    """Makes DDP add the fused head's gradient even if the layer itself has also added one to
    `main_grad`.

    With `gradient_accumulation_fusion`, DDP otherwise takes what autograd brings for a dummy, and
    drops it.
    """
    weight.zero_out_wgrad = True  # type: ignore[attr-defined]


def can_defer_head(chunk: Any) -> bool:
    """Whether the model's output is just `hidden @ weight.T + bias`."""
    *outer, core = wrappers(chunk)
    layer: Any = getattr(core, "output_layer", None)
    forward = getattr(layer, "forward", None)
    if (
        record_of(core).alters_logits
        or getattr(forward, "__qualname__", None) != "ColumnParallelLinear.forward"
    ):
        return False
    config = core.config
    return (
        all(map(_runs_only_megatrons_code, [layer, core, *outer]))
        and not (layer.gather_output or layer.skip_bias_add or layer.disable_grad_reduce)
        and not (config.defer_embedding_wgrad_compute or config.mtp_num_layers)
        and not getattr(config, "use_mup", False)
        and getattr(config, "gtp_weight_remat_size", 1) == 1
    )


def _runs_only_megatrons_code(module: Any) -> bool:
    methods = [module.forward, getattr(module, "_postprocess", module.forward)]
    homes = [getattr(method, "__globals__", {}).get("__name__", "") for method in methods]
    hooks = module._forward_hooks or module._backward_hooks or module._backward_pre_hooks
    return not hooks and all(home.startswith("megatron.core.") for home in homes)


def run_up_to_head(chunk: Any, arguments: dict[str, Any]) -> Tensor | DeferredHead:
    """For a chunk that `can_defer_head`.

    Returns logits after all if the model turns out to work on them.
    """
    core = unwrap(chunk)
    if _takes_output_processor(core) and "output_processor" not in arguments:
        return chunk(**arguments, output_processor=_defer_head)

    # Without that seam, the layer hands back a placeholder, which has to come out of the model
    # untouched.
    with skip_output_layer(core.output_layer) as calls:
        result = chunk(**arguments)
    if len(calls) == 1 and calls[0].came_through(result):
        return calls[0].head
    record_of(core).alters_logits = True
    return chunk(**arguments)


def _takes_output_processor(core: Any) -> bool:
    from megatron.core.models.gpt import GPTModel

    plain = all(
        getattr(getattr(core, name, None), "__func__", None) is getattr(GPTModel, name)
        for name in ("forward", "_postprocess")
    )
    return plain and installed_version() >= _HAS_OUTPUT_PROCESSOR


def _defer_head(
    *,
    hidden_states: Tensor,
    output_layer: Any,
    output_weight: Tensor | None,
    scale_logits: Any,
    **_: Any,
) -> Tensor | DeferredHead:
    with skip_output_layer(output_layer) as calls:
        placeholder = output_layer(hidden_states, weight=output_weight)[0]
    (call,) = calls
    return (
        call.head
        if call.came_through(scale_logits(placeholder))
        else scale_logits(call.head.logits())
    )


class _SkippedCall(NamedTuple):
    head: DeferredHead
    placeholder: Tensor
    version: int  # of the placeholder, as it was made

    def came_through(self, result: Tensor) -> bool:
        is_same = result.data_ptr() == self.placeholder.data_ptr()
        return is_same and self.placeholder._version == self.version


@patch
@contextlib.contextmanager
def skip_output_layer(layer: Any) -> Iterator[list[_SkippedCall]]:
    """Records the layer's calls instead of computing logits.

    The layer is still called, because its pre-hooks must run: under `overlap_param_gather`, DDP's
    gathers the weight.
    """
    calls: list[_SkippedCall] = []
    forward = layer.forward

    def record(hidden: Tensor, weight: Tensor | None = None, **options: Any) -> tuple[Tensor, None]:
        def run_layer() -> Tensor:
            logits, _bias = forward(hidden, weight, **options)
            return logits

        with torch.inference_mode(False):  # inference tensors do not count their versions
            placeholder = hidden.new_zeros(1, 1, 1, dtype=torch.float32)
        head = DeferredHead(layer, hidden, layer.weight if weight is None else weight, run_layer)
        calls.append(_SkippedCall(head, placeholder, placeholder._version))
        return placeholder, None

    with override(layer, forward=record):
        yield calls
