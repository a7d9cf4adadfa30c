"""Saves and loads adapters as PEFT's folders, on any layout."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._distributed import all_gather, collectively, gather_objects, group_rank
from ..._files import StagedFolder, as_path, read_json
from ..._hashing import digest
from ..._megatron import ModelView, record_of, view_or_raise
from ..._megatron.state import check_master_weights
from ..._megatron.step import gather_parameters
from ..._memory import as_bytes
from ._adapter import LoraSize
from ._model import Survey, install, survey
from ._peft import describe, read_sizes

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."  # of every tensor's name


class _Stored(NamedTuple):
    sizes: dict[str, LoraSize]
    tensors: dict[str, Tensor]  # whole, and named without the prefix
    dropout: float


def save_adapter(model: Any, path: str | os.PathLike[str]) -> None:
    """Writes the adapters, and a value head if there is one, for `PeftModel.from_pretrained` and
    `load_adapter`.

    Every rank of the model must call it, and the first writes. An earlier adapter in the folder
    stays whole until the new one is on disk.
    """
    view = view_or_raise(model)
    found = survey(view)

    with collectively(view.all_ranks):
        if not found.sizes:
            raise ValueError("the model has no adapters; call add_lora or load_adapter first")
        folder = as_path(path).resolve()
        if (folder / "config.json").exists():
            raise ValueError(
                f"{folder} holds a whole model, to which transformers would add the adapter; "
                "use another"
            )

    gather_parameters(view.chunks)
    stages = []
    if group_rank(view.dp) == group_rank(view.cp) == 0:
        tensors = _whole_tensors(view)
        if group_rank(view.tp) == 0:
            stages = gather_objects(tensors, [view.pp])

    with collectively(view.all_ranks):
        if not any(map(group_rank, view.all_ranks)):
            source = view.record.source
            config = describe(
                found.sizes, found.shapes, experts=bool(view.config.num_moe_experts)
            ) | {
                "lora_dropout": view.record.lora_dropout,
                "task_type": "TOKEN_CLS" if found.has_value_head else "CAUSAL_LM",
                "modules_to_save": ["score"] if found.has_value_head else None,
                "base_model_name_or_path": source and str(source.folder),
            }
            _write(
                folder,
                config,
                {_PREFIX + name: x for tensors in stages for name, x in tensors.items()},
            )


def _value_head(view: ModelView) -> dict[str, Tensor]:
    """Empty without one, and before the last stage."""
    parameters = view.cores[-1].output_layer.named_parameters() if view.has_value_head else ()
    return {f"score.{name}": parameter.detach() for name, parameter in parameters}


def _whole_tensors(view: ModelView) -> dict[str, Tensor]:
    """Of this stage, on the host. A collective over the tensor-parallel ranks."""
    factors = [factor for adapter in view.adapters() for factor in adapter.factors()]
    whole = {factor.name: factor.parameter.detach() for factor in factors} | _value_head(view)
    if cut := [(factor.name, factor.dim) for factor in factors if factor.dim is not None]:
        for (name, dim), parts in zip(cut, all_gather([whole[name] for name, _ in cut], view.tp)):
            whole[name] = torch.cat(list(parts), dim)
    # A copy leaves DDP's buffer behind.
    return {name: tensor.to("cpu", copy=True) for name, tensor in whole.items()}


def _write(folder: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """One rename brings a new folder, or new weights under the same config."""
    is_new = not folder.exists()
    staging = (
        folder.with_name(f".{folder.name}.incomplete") if is_new else folder / ".incomplete-adapter"
    )
    with StagedFolder(staging) as staged:
        staged.write_safetensors(WEIGHTS, tensors)
        staged.write_json(CONFIG, config)
        if is_new:
            staged.publish_as(folder)
        else:
            changed = (folder / CONFIG).exists() and (folder / CONFIG).read_bytes() != (
                staging / CONFIG
            ).read_bytes()
            staged.publish_into(folder, last=CONFIG, outdated=[CONFIG] if changed else [])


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
        stored = _read(as_path(path).resolve(), found)
        contents = [as_bytes(tensor).numpy() for _, tensor in sorted(stored.tensors.items())]
        ranks.compare(
            {"the checksum of the adapter": digest(repr(sorted(stored.sizes.items())), *contents)}
        )

    if not found.sizes:
        install(view, stored.sizes)
    gather_parameters(view.chunks)  # a gather that is still running would overwrite what is loaded
    for core in view.cores:
        record_of(core).lora_dropout = stored.dropout
    for adapter in view.adapters():
        for name, parameter, dim in adapter.factors():
            parameter.detach().copy_(adapter.own_part(stored.tensors[name], dim))
    if "score.weight" in stored.tensors:
        for name, value in _value_head(view).items():
            # A sequence classifier has no bias.
            value.copy_(stored.tensors.get(name, torch.zeros_like(value)))
    if hasattr(optimizer, "reload_model_params"):
        optimizer.reload_model_params()
    view.weights.note_change()


def _read(folder: Path, model: Survey) -> _Stored:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    for name in (CONFIG, WEIGHTS):
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder} has no {name}")
    config = read_json(folder / CONFIG)
    try:
        sizes = read_sizes(config, model.shapes)
    except (TypeError, ValueError, re.error) as error:
        raise ValueError(f"{folder / CONFIG}: {error}") from error
    try:
        tensors = {
            name.removeprefix(_PREFIX): tensor
            for name, tensor in load_file(folder / WEIGHTS).items()
        }
    except SafetensorError as error:
        raise ValueError(f"{folder / WEIGHTS} is damaged: {error}") from error
    _check_tensors(folder / WEIGHTS, tensors, sizes, model)
    if not sizes:
        raise ValueError(f"{folder / CONFIG}: target_modules names no projection of the model")
    if model.sizes:
        _check_same_sizes(folder, sizes, model.sizes)
    return _Stored(sizes, tensors, float(config.get("lora_dropout", 0)))


def _check_tensors(
    file: Path, tensors: dict[str, Tensor], sizes: dict[str, LoraSize], model: Survey
) -> None:
    shapes: dict[str, list[int]] = {}
    for name, size in sizes.items():
        rows, columns = model.shapes[name]
        shapes |= {
            f"{name}.lora_A.weight": [size.rank, columns],
            f"{name}.lora_B.weight": [rows, size.rank],
        }
    if model.has_value_head and "score.weight" in tensors:
        shapes["score.weight"] = [1, model.shapes["model.layers.0.self_attn.q_proj"][1]]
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
