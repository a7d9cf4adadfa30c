"""Reads PEFT's folders into a model, on any layout."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._distributed import collectively
from ..._entry import entry_point
from ..._files import as_path, read_json
from ..._hashing import digest
from ..._megatron import ModelView, view_or_raise
from ..._megatron.state import check_master_weights, reload_master_weights
from ..._megatron.step import gather_parameters
from ..._memory import as_bytes
from .._family import Family
from ..weights import family_of, is_beside_text_model, replace_prefix
from ._adapter import LoraSize
from ._model import Survey, install, set_dropout, survey, value_head
from ._peft import CLASSIFIER_TASKS, CONFIG, PREFIX, WEIGHTS, read_sizes, saved_whole

# What a model has besides its projections and its head.
_OTHER_MODULES = """model.embed_tokens model.norm model.layers.0.input_layernorm
    model.layers.0.post_attention_layernorm"""


class _Stored(NamedTuple):
    sizes: dict[str, LoraSize]
    tensors: dict[str, Tensor]  # whole, and named without the prefix
    dropout: float
    task: str | None


@entry_point
def load_adapter(model: Any, path: str | os.PathLike[str], *, optimizer: Any = None) -> None:
    """Reads a LoRA adapter that PEFT or `save_adapter` wrote.

    If it refuses, it has changed nothing.

    Every rank of the model must call it. A model without adapters gets the folder's, which must
    happen before `wrap_ddp`. Otherwise targets, ranks and alphas must match. An `optimizer` with
    float32 master weights must be passed, and takes the new values too.
    """
    view = view_or_raise(model)
    found = survey(view)

    with collectively(view.all_ranks) as ranks:
        check_master_weights(view, optimizer)
        stored = _read(as_path(path).resolve(), found, view)
        contents = [as_bytes(tensor).numpy() for _, tensor in sorted(stored.tensors.items())]
        settings = repr((sorted(stored.sizes.items()), stored.dropout))
        ranks.compare({"the checksum of the adapter": digest(settings, *contents)})

    if not found.sizes:
        install(view, stored.sizes)
    gather_parameters(view.chunks)  # a gather that is still running would overwrite what is loaded
    set_dropout(view, stored.dropout)
    view.record.adapter_task = stored.task
    for adapter in view.adapters():
        adapter.fill(stored.tensors)
    if "score.weight" in stored.tensors:
        for name, value in value_head(view).items():
            # A sequence classifier has no bias.
            value.copy_(stored.tensors.get(name, torch.zeros_like(value)))
    reload_master_weights(optimizer)
    view.weights.note_change()


def _read(folder: Path, model: Survey, view: ModelView) -> _Stored:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    for name in (CONFIG, WEIGHTS):
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder} has no {name}")
    config = read_json(folder / CONFIG)
    try:
        tensors = {
            name.removeprefix(PREFIX): tensor
            for name, tensor in load_file(folder / WEIGHTS).items()
        }
    except SafetensorError as error:
        raise ValueError(f"{folder / WEIGHTS} is damaged: {error}") from error
    prefix, tensors = _as_in_a_causal_lm(folder / WEIGHTS, tensors, family_of(view))
    try:
        sizes = read_sizes(config, model.shapes, prefix)
        _check_modules_to_save(config, tensors, model)
    except (TypeError, ValueError, re.error) as error:
        raise ValueError(f"{folder / CONFIG}: {error}") from error
    if model.has_value_head and not any(name.startswith("score.lora_") for name in tensors):
        base = view.record.source.config if view.record.source else None
        for name in _promised_head(config, base):
            if name not in tensors:
                raise ValueError(
                    f"{folder / WEIGHTS} has no tensor {name!r}, which {CONFIG} calls for"
                )
    _check_tensors(folder / WEIGHTS, tensors, sizes, model, view.config.hidden_size)
    if not sizes:
        raise ValueError(f"{folder / CONFIG}: target_modules names no projection of the model")
    if model.sizes:
        _check_same_sizes(folder, sizes, model.sizes)
    return _Stored(sizes, tensors, float(config.get("lora_dropout") or 0), config.get("task_type"))


def _as_in_a_causal_lm(
    file: Path, tensors: dict[str, Tensor], family: Family | None
) -> tuple[str, dict[str, Tensor]]:
    """Also returns what stands for "model." in the class that the adapter was made for."""
    if any(name.startswith("layers.") for name in tensors):  # an `AutoModel`
        return "", {f"model.{name}": tensor for name, tensor in tensors.items()}
    prefixes = family.prefixes if family else {}
    own = {}
    for name, tensor in tensors.items():
        if not is_beside_text_model(name, family):
            own[replace_prefix(name, prefixes)] = tensor
        # PEFT's targets often fit the vision tower too. Training on text leaves its B at zero.
        elif ".lora_A." not in name and (".lora_B." not in name or tensor.any()):
            raise ValueError(f"{file} holds {name!r}, which changes more than the text model")
    in_use = (old for old in prefixes if any(name.startswith(f"{old}layers.") for name in tensors))
    return next(in_use, "model."), own


def _check_modules_to_save(
    config: dict[str, Any], tensors: dict[str, Tensor], model: Survey
) -> None:
    """A name that matches no module means nothing."""
    modules = [*model.shapes, *_OTHER_MODULES.split()]
    modules += [] if model.has_value_head else ["lm_head"]
    modules += [name.rpartition(".")[0] for name in tensors if not name.startswith("score.")]
    if names := sorted({name for module in modules for name in saved_whole(config, module)}):
        raise ValueError(
            f"modules_to_save={names} is not supported; only a value head, 'score', "
            "can be saved whole"
        )


def _promised_head(config: dict[str, Any], base: dict[str, Any] | None) -> list[str]:
    """The tensors of a value head that trained with the adapter. `base` is the model's config."""
    task = config.get("task_type")
    if task not in CLASSIFIER_TASKS and not saved_whole(config, "score"):
        return []
    has_bias = task == "TOKEN_CLS" and base and base.get("token_classification_bias", True)
    return ["score.weight", "score.bias"] if has_bias else ["score.weight"]


def _check_tensors(
    file: Path,
    tensors: dict[str, Tensor],
    sizes: dict[str, LoraSize],
    model: Survey,
    hidden_size: int,
) -> None:
    shapes: dict[str, list[int]] = {}
    for name, size in sizes.items():
        rows, columns = model.shapes[name]
        shapes |= {
            f"{name}.lora_A.weight": [size.rank, columns],
            f"{name}.lora_B.weight": [rows, size.rank],
        }
    if model.has_value_head and "score.weight" in tensors:
        shapes["score.weight"] = [1, hidden_size]
        shapes |= {"score.bias": [1]} if "score.bias" in tensors else {}
    for name in sorted(tensors.keys() - shapes.keys()):
        if ".experts." in name:
            reason = "experts cannot take adapters"
        elif name.startswith("score."):
            reason = "only a model with head='value' takes a head, and only a whole one"
        elif name.partition(".lora_")[0] in model.shapes:
            reason = f"{CONFIG} does not call for it"
        else:
            reason = "it belongs to no attention or MLP projection of the model"
        raise ValueError(f"{file} holds {name!r}, but {reason}")
    for name, shape in shapes.items():
        if name not in tensors:
            raise ValueError(f"{file} has no tensor {name!r}, which {CONFIG} calls for")
        if list(tensors[name].shape) != shape:
            raise ValueError(
                f"{file}: {name!r} is {list(tensors[name].shape)}, "
                f"but the model and config imply {shape}"
            )
        if not tensors[name].is_floating_point():
            raise ValueError(
                f"{file}: {name!r} is {tensors[name].dtype}; quantized adapters are not supported"
            )


def _check_same_sizes(folder: Path, stored: dict[str, LoraSize], own: dict[str, LoraSize]) -> None:
    def words(size: LoraSize | None) -> str:
        return "no adapter" if size is None else f"rank {size.rank} and scale {size.scale:g}"

    for name in sorted(stored.keys() | own.keys()):
        theirs, ours = stored.get(name), own.get(name)
        if not (
            theirs and ours and theirs.rank == ours.rank and math.isclose(theirs.alpha, ours.alpha)
        ):
            raise ValueError(
                f"{name} has {words(theirs)} in {folder}, but {words(ours)} in the model; "
                "load it into a model without adapters"
            )
