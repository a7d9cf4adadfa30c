"""One view of whatever the caller passes as a model: a module or a list of chunks,
wrapped or not.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from .._checks import check_int
from .._distributed import collectively, group_size, megatron_group
from .._memory import is_offloaded
from ._record import record_of
from ._versions import installed_version
from ._weight_state import WeightState


def wrappers(chunk: Any) -> list[Any]:
    """The chunk and each `.module` within it, ending in the model itself."""
    layers = [chunk]
    while isinstance(getattr(layers[-1], "module", None), nn.Module):
        layers.append(layers[-1].module)
    return layers


def unwrap(chunk: Any) -> Any:
    return wrappers(chunk)[-1]


def chunks_of(model: Any) -> list[Any]:
    chunks = list(model) if isinstance(model, list | tuple | nn.ModuleList) else [model]
    if not chunks or not all(isinstance(chunk, nn.Module) for chunk in chunks):
        raise TypeError(
            f"model must be a Megatron model or a list of its chunks, not {type(model).__name__}"
        )
    return chunks


def _bridge_vocab_size(chunk: Any) -> int | None:
    """The size before Megatron-Bridge padded it, if it did.

    Its providers are the model's `config`. Its builders leave a `model_config` on the outermost
    wrapper of theirs.
    """
    for layer in wrappers(chunk):
        for name in ("model_config", "config"):
            config: Any = getattr(layer, name, None)
            if getattr(config, "should_pad_vocab", False):
                return config.vocab_size
    return None


class ModelView:
    """`chunks` are this rank's virtual-pipeline stages as the caller wrapped them, and `cores` the
    bare models.
    """

    def __init__(
        self, model: Any, pg_collection: Any = None, vocab_size: int | None = None
    ) -> None:
        self.chunks = chunks_of(model)
        self.cores = list(map(unwrap, self.chunks))
        core = self.cores[0]
        if not hasattr(getattr(core, "config", None), "sequence_parallel"):
            raise TypeError(
                "model must be a Megatron model, with a TransformerConfig, "
                f"not {type(core).__name__}"
            )
        installed_version()  # for its warning
        self.config = core.config
        self.groups: Any = pg_collection or getattr(core, "pg_collection", None)
        if self.groups is None:
            from megatron.core.process_groups_config import ProcessGroupCollection

            self.groups = ProcessGroupCollection.use_mpu_process_groups()
        self.tp, self.cp, self.pp = self.groups.tp, self.groups.cp, self.groups.pp
        self.dp: Any = getattr(self.groups, "dp", None)
        self.replica = [self.tp, self.cp, self.pp]  # the ranks that share a batch
        self.all_ranks = [*self.replica, self.dp]
        self.device = next(core.parameters()).device
        self.record = record_of(core)  # the first chunk's, which speaks for the model
        self.weights = WeightState(self.cores)
        self._vocab_size = vocab_size

    @property
    def vocab_size(self) -> int:
        """Of the ids that get any probability."""
        size = self._vocab_size if self._vocab_size is not None else self.record.vocab_size
        if size is None:
            return self.stored_vocab_size
        self.check_vocab_size(size)
        return size

    @property
    def stored_vocab_size(self) -> int:
        """The rows of the embedding in a file: all but Megatron's padding, if the model tells."""
        core = self.cores[0]
        size = (
            getattr(core, "unpadded_vocab_size", None)
            or _bridge_vocab_size(self.chunks[0])
            or getattr(core, "vocab_size", None)
        )
        if size is None:
            raise ValueError("the model has no vocab_size; pass vocab_size=")
        self.check_vocab_size(size)
        return size

    def check_vocab_size(self, size: int) -> None:
        check_int("vocab_size", size)
        padded = getattr(self.cores[0], "vocab_size", None)
        if padded is not None and size > padded:
            raise ValueError(f"vocab_size is {size}, but the model has only {padded} embeddings")

    @property
    def is_last_stage(self) -> bool:
        return bool(self.cores[-1].post_process)

    @property
    def sequence_shards(self) -> int:
        """Into how many parts sequence parallelism cuts the tokens."""
        return group_size(self.tp) if self.config.sequence_parallel else 1

    @property
    def has_value_head(self) -> bool:
        """On the last stage."""
        layer = getattr(self.cores[-1], "output_layer", None)
        return 1 in (getattr(layer, "out_features", None), getattr(layer, "output_size", None))

    @property
    def output_weight(self) -> Tensor:
        """On the last stage: [V/tp, H], padding included. A tied head may hold none of its own."""
        core = self.cores[-1]
        own = core.output_layer.weight
        return core.shared_embedding_or_output_weight() if own is None else own

    def modules(self) -> Iterator[Any]:
        for chunk in self.chunks:
            yield from chunk.modules()

    def parameters(self) -> Iterator[Any]:
        for core in self.cores:
            yield from core.parameters()

    def layers(self) -> list[Any]:
        """This rank's decoder layers, or none if the model keeps them in another place than
        `GPTModel` does.
        """
        return [
            layer
            for core in self.cores
            for layer in getattr(getattr(core, "decoder", None), "layers", ())
        ]

    def attention_layers(self) -> list[Any]:
        """Those of `layers` that attend to keys."""
        return [
            layer
            for layer in self.layers()
            if hasattr(getattr(layer, "self_attention", None), "core_attention")
        ]

    def configs(self) -> list[Any]:
        """The model's, and those that its layers on this rank have of their own."""
        found = [self.config, *(getattr(layer, "config", None) for layer in self.layers())]
        return list({id(each): each for each in found if hasattr(each, "window_size")}.values())

    def adapters(self) -> list[Any]:
        """This rank's."""
        return [adapter for core in self.cores for adapter in record_of(core).adapters]

    def has_module(self, class_name: str) -> bool:
        return any(type(module).__name__ == class_name for module in self.modules())

    def check_not_decoding(self) -> None:
        if self.record.is_decoding:
            raise RuntimeError(
                "an engine is generating with this model, so a stop function cannot score or "
                "train it; do that after the engine's call has returned"
            )

    def check_resident(self, *, training: bool, loading: bool = False) -> None:
        """That the weights are fit for use.

        A call that is `loading` all of them may find them half loaded.
        """
        if not loading:
            self.weights.check_whole()
        for parameter in self.parameters():
            gradient = getattr(parameter, "main_grad", parameter.grad) if training else None
            if is_offloaded(parameter) or (gradient is not None and is_offloaded(gradient)):
                call = (
                    "prepare_for_training(model, optimizer)"
                    if training
                    else "prepare_for_lp_inference(model)"
                )
                raise RuntimeError(f"the model is offloaded; call rlcore.{call} first")


def view_or_raise(
    model: Any,
    pg_collection: Any = None,
    vocab_size: int | None = None,
    *,
    all_replicas: bool = True,
) -> ModelView:
    """For a call that begins `collectively`, over the replica or over all ranks of the model."""
    with contextlib.suppress(TypeError):
        return ModelView(model, pg_collection, vocab_size)
    # With no model to name its groups, this rank takes its error to the others on Megatron's own.
    kinds = ["tensor_model", "context", "pipeline_model"] + (["data"] if all_replicas else [])
    with collectively(list(map(megatron_group, kinds))):
        return ModelView(model)
