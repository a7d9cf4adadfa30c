"""Models of which only a part trains."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._checks import warn_once
from ..._distributed import gather_objects, group_rank, group_size
from ..._hashing import digest
from .._versions import patch
from .._view import ModelView


@patch
@contextlib.contextmanager
def recompute_after_frozen_layers(core: Any) -> Iterator[None]:
    """Megatron's checkpoints get a backward only if their input needs a gradient, whatever weights
    they hold.

    After a frozen embedding it needs none, and no recomputed layer of the first stage would train.
    """
    decoder: Any = getattr(core, "decoder", None)
    recomputes = (
        torch.is_grad_enabled() and core.config.recompute_granularity and decoder is not None
    )
    if not (recomputes and getattr(core, "pre_process", False)):
        yield
        return

    def require_grad(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden = args[0] if args else kwargs.get("hidden_states")
        if not isinstance(hidden, Tensor) or hidden.requires_grad:
            return None
        if not any(parameter.requires_grad for parameter in decoder.parameters()):
            return None
        hidden = hidden.detach().requires_grad_()
        return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})

    with decoder.register_forward_pre_hook(require_grad, with_kwargs=True):
        yield


def tied_copies(view: ModelView) -> list[Tensor]:
    """This rank's copy, if a pipeline holds the tied embedding on its first stage and again on its
    last.
    """
    if group_size(view.pp) == 1:
        return []
    tied = [
        core for core in view.cores if getattr(core, "share_embeddings_and_output_weights", False)
    ]
    return [
        core.shared_embedding_or_output_weight()
        for core in tied
        if core.pre_process or core.post_process
    ]


def freeze_tied_copies_alike(view: ModelView) -> None:
    """The embedding decides, as it does without a pipeline. A collective over the stages."""
    copies = tied_copies(view)
    on_first_stage = gather_objects([copy.requires_grad for copy in copies], [view.pp])[0]
    for copy, trains in zip(copies, on_first_stage):
        if trains and not copy.requires_grad:
            warn_once(
                "the head is tied to the embedding, which trains, so the head trains too; "
                "freeze the embedding"
            )
        copy.requires_grad_(trains)


def trainable_settings(view: ModelView) -> dict[str, Any]:
    """What ranks that reduce gradients together must agree on, or they would wait for
    each other.
    """
    # Under expert parallelism, ranks hold different experts.
    parameters = [p for p in view.parameters() if getattr(p, "allreduce", True)]
    trainable = [(index, p.shape, p.dtype) for index, p in enumerate(parameters) if p.requires_grad]
    which = f"{len(trainable)} of {len(parameters)} (checksum {digest(repr(trainable)):x})"
    settings: dict[str, Any] = {
        f"the set of parameters that train on stage {group_rank(view.pp)}": which
    }
    for copy in tied_copies(view):
        settings[
            "requires_grad of the tied embedding, which the first and the last stage hold,"
        ] = copy.requires_grad
    return settings
