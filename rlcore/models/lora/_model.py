"""Adds LoRA adapters to a model, and switches them off."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..._checks import check_int, check_positive
from ..._distributed import collectively, group_size
from ..._entry import entry_point, lasting_tensors
from ..._megatron import ModelView, record_of, view_or_raise
from ..._megatron.build import attach_adapter
from ._adapter import Adapter, LoraSize
from ._peft import check_dropout, ends_with
from ._projections import fused_linears

_EXPERT_PARTS = ("gate_proj", "up_proj", "down_proj")


class Survey(NamedTuple):
    """Of the whole model, by Hugging Face's module names."""

    shapes: dict[str, tuple[int, int]]  # of each projection that can take an adapter
    sizes: dict[str, LoraSize]  # of those that have one
    has_value_head: bool


def survey(view: ModelView) -> Survey:
    """A collective over all ranks of the model."""
    with collectively(view.all_ranks) as ranks:
        view.check_resident(training=False)
        tp = group_size(view.tp)
        shapes = ranks.gather(
            {
                x.prefix + name: x.whole_shape(name, tp)
                for x in fused_linears(view)
                for name in x.projections
            }
        )
        sizes = ranks.gather(
            {x.prefix + name: size for x in view.adapters() for name, size in x.sizes.items()}
        )
        value_heads = ranks.gather(view.has_value_head)
    return Survey(
        {name: shape for of_rank in shapes for name, shape in of_rank.items()},
        {name: size for of_rank in sizes for name, size in of_rank.items()},
        any(value_heads),
    )


def value_head(view: ModelView) -> dict[str, Tensor]:
    """Empty without one, and before the last stage."""
    parameters = view.cores[-1].output_layer.named_parameters() if view.has_value_head else ()
    return {f"score.{name}": parameter.detach() for name, parameter in parameters}


@entry_point
def add_lora(
    model: Any,
    *,
    rank: int,
    alpha: float,
    targets: Iterable[str] | None = None,
    dropout: float = 0.0,
) -> None:
    """`peft.get_peft_model`, in place: adds `alpha / rank * B @ A` to projections, and freezes the
    base model.

    Every rank of the model must call it, before `wrap_ddp`. A target is the end of a Hugging Face
    module's name, such as "q_proj" or "layers.0.mlp.up_proj". By default, all attention and dense
    MLP projections are. Experts are refused. B starts at zero, and A at values that depend on
    neither the layout nor any seed. A value head goes on training. `dropout` is PEFT's
    `lora_dropout`; with it, a training call shares no prefixes.
    """
    view = view_or_raise(model)
    found = survey(view)

    with collectively(view.all_ranks) as ranks:
        check_int("rank", rank)
        check_positive("alpha", alpha)
        check_dropout("dropout", dropout)
        if found.sizes:
            raise ValueError("the model already has adapters")
        names = (
            list(found.shapes) if targets is None else _select(view, targets, list(found.shapes))
        )
        ranks.compare({"rank": int(rank), "alpha": float(alpha), "the list of targets": names})
        ranks.compare({"dropout": float(dropout)})

    install(view, dict.fromkeys(names, LoraSize(int(rank), float(alpha))))
    set_dropout(view, float(dropout))


def set_dropout(view: ModelView, dropout: float) -> None:
    view.record.lora_dropout = dropout
    for adapter in view.adapters():
        adapter.dropout.p = dropout


def _select(view: ModelView, targets: Iterable[str], projections: list[str]) -> list[str]:
    if isinstance(targets, str) or not isinstance(targets, Iterable):
        raise TypeError(f"targets must be a list of names, such as ['q_proj'], not {targets!r}")
    targets = list(targets)
    if not targets or not all(isinstance(target, str) for target in targets):
        raise ValueError(f"targets must be one or more names, such as ['q_proj'], not {targets!r}")
    for target in targets:
        if view.config.num_moe_experts and ("expert" in target or target in _EXPERT_PARTS):
            raise ValueError(
                f"the target {target!r} names experts, which cannot take adapters; "
                "'mlp.gate_proj', 'mlp.up_proj' and 'mlp.down_proj' name only the dense layers"
            )
        if not any(ends_with(name, [target]) for name in projections):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in projections))
            raise ValueError(
                f"the target {target!r} names no projection that can take an adapter: {known}"
            )
    return [name for name in projections if ends_with(name, targets)]


@lasting_tensors()
def install(view: ModelView, sizes: Mapping[str, LoraSize]) -> None:
    """A collective over all ranks of the model. If it refuses, it has changed nothing."""
    linears = [
        x for x in fused_linears(view) if any(x.prefix + name in sizes for name in x.projections)
    ]

    with collectively(view.all_ranks):
        # The caller may still hold the bare model, so look at the parameters too.
        buffered = any(hasattr(parameter, "main_grad") for parameter in view.parameters())
        if buffered or any(hasattr(chunk, "finish_grad_sync") for chunk in view.chunks):
            raise ValueError("the model is already wrapped in DDP; add adapters before wrap_ddp")
        for linear in linears:
            linear.check()

    view.record.base_has_changed = view.weights.changes > 0
    for core in view.cores:
        record_of(core).has_lora = True
        # An expert bias is part of the base, though no parameter.
        core.config.moe_router_bias_update_rate = 0.0
        for name, parameter in core.named_parameters():
            if not (view.has_value_head and name.startswith("output_layer.")):
                parameter.requires_grad_(False)
                parameter.grad = None
    for linear in linears:
        adapter = Adapter(linear, sizes, view.tp)
        attach_adapter(linear.parent, linear.attribute, adapter)
        record_of(linear.core).adapters.append(adapter)
    view.weights.note_change()  # so that an engine watches the new tensors too


@contextlib.contextmanager
def without_lora(model: Any) -> Iterator[None]:
    """PEFT's `disable_adapter`: inside, the model scores, generates and exports as its base does,
    and cannot train.

    It makes no collective, but the ranks of a replica must all be inside or all outside. A value
    head stays as it is.
    """
    view = ModelView(model)
    if not view.record.has_lora:
        raise ValueError("the model has no adapters; call add_lora or load_adapter first")
    with view.weights.without_adapters():
        yield
