"""Writes adapters as PEFT's folders, from any layout."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._checks import warn_once
from ..._distributed import all_gather, collectively, gather_objects, group_rank
from ..._entry import entry_point
from ..._files import StagedFolder, as_path, seal_of
from ..._megatron import ModelView, view_or_raise
from ..._megatron.step import gather_parameters
from ..hf import changed_settings, is_saved_as
from ..weights import family_of, prefixes_in_memory, replace_prefix
from ._model import survey, value_head
from ._peft import CLASSIFIER_TASKS, CONFIG, PREFIX, WEIGHTS, describe

# A key in the weights' metadata. By it, the next save tells rlcore's files from the user's.
CONFIG_KEY = "rlcore_config_checksum"


@entry_point
def save_adapter(model: Any, path: str | os.PathLike[str]) -> None:
    """Writes the adapters, and a value head if there is one, for `PeftModel.from_pretrained` and
    `load_adapter`.

    Every rank of the model must call it, and the first writes. An earlier adapter in the folder
    stays whole until the new one is on disk. If rlcore did not write it, it then moves to the
    folder `<path>.replaced-by-rlcore`.
    """
    view = view_or_raise(model)
    found = survey(view)

    with collectively(view.all_ranks) as ranks:
        if not found.sizes:
            raise ValueError("the model has no adapters; call add_lora or load_adapter first")
        folder = as_path(path).resolve()
        if (folder / "config.json").exists():
            raise ValueError(
                f"{folder} holds a whole model, to which transformers would add the adapter; "
                "use another"
            )
        omissions = ranks.gather(_omissions(view))

    gather_parameters(view.chunks)
    stages = []
    if group_rank(view.dp) == group_rank(view.cp) == 0:
        tensors = _whole_tensors(view)
        if group_rank(view.tp) == 0:
            stages = gather_objects(tensors, [view.pp])

    with collectively(view.all_ranks):
        if not any(map(group_rank, view.all_ranks)):
            for omission in dict.fromkeys(text for of_rank in omissions for text in of_rank):
                warn_once(f"the saved adapter does not give the model that ran: {omission}")
            whole = {name: tensor for of_stage in stages for name, tensor in of_stage.items()}
            task = _choose_task(view, whole) if found.has_value_head else "CAUSAL_LM"
            source, prefixes = view.record.source, prefixes_in_memory(family_of(view))
            config = describe(
                {replace_prefix(name, prefixes): size for name, size in found.sizes.items()},
                [replace_prefix(name, prefixes) for name in found.shapes],
                experts=bool(view.config.num_moe_experts),
                multimodal=bool(prefixes),
            )
            config |= {
                "lora_dropout": view.record.lora_dropout,
                "task_type": task,
                "modules_to_save": ["score"] if found.has_value_head else None,
                "base_model_name_or_path": source and source.name,
            }
            named = {PREFIX + replace_prefix(name, prefixes): whole[name] for name in whole}
            _write(folder, config, named)


def _omissions(view: ModelView) -> list[str]:
    """How this rank's model differs from its source by more than an adapter's folder holds."""
    source, found = view.record.source, []
    saved = {factor.parameter for adapter in view.adapters() for factor in adapter.factors()}
    if view.has_value_head:
        saved.update(view.cores[-1].output_layer.parameters())
    if any(parameter.requires_grad and parameter not in saved for parameter in view.parameters()):
        found.append("other weights train too; save_pretrained writes them all")
    if source is not None and view.record.base_has_changed:
        found.append(f"the weights under it may no longer be those of {source.name}")
    if source is not None and (settings := changed_settings(view, source.config)):
        found.append(f"{source.name} does not have {', '.join(settings)}")
    return found


def _choose_task(view: ModelView, tensors: dict[str, Tensor]) -> str:
    """As in `save_pretrained`, a sequence classifier stays one if it can.

    A bias of zero is taken out of `tensors` where transformers' class has none.
    """
    base = view.record.source.config if view.record.source else {}
    per_sequence = is_saved_as(base, "ForSequenceClassification")
    if view.record.adapter_task in CLASSIFIER_TASKS:
        per_sequence = view.record.adapter_task == "SEQ_CLS"
    token_class_has_bias = base.get("token_classification_bias", True)
    if "score.bias" not in tensors or not tensors["score.bias"].any():
        if per_sequence or not token_class_has_bias:
            tensors.pop("score.bias", None)
        return "SEQ_CLS" if per_sequence else "TOKEN_CLS"
    if per_sequence or not token_class_has_bias:
        warn_once(
            "the value head's bias is not zero, and the base model's class has none, so the "
            "adapter is saved as TOKEN_CLS, for a token classifier with "
            "token_classification_bias=True; to keep the class, "
            "freeze output_layer.bias before training"
        )
    return "TOKEN_CLS"


def _whole_tensors(view: ModelView) -> dict[str, Tensor]:
    """Of this stage, on the host. A collective over the tensor-parallel ranks."""
    factors = [factor for adapter in view.adapters() for factor in adapter.factors()]
    cut = [factor.parameter for factor in factors if factor.dim is not None]
    gathered = iter(all_gather(cut, view.tp) if cut else ())
    parts: dict[str, list[Tensor]] = {}
    for name, parameter, dim in factors:
        part = parameter.detach() if dim is None else torch.cat(list(next(gathered)), dim)
        parts.setdefault(name, []).append(part)
    whole = {name: torch.cat(own) for name, own in parts.items()} | value_head(view)
    # A copy leaves DDP's buffer behind.
    return {name: tensor.to("cpu", copy=True) for name, tensor in whole.items()}


def _write(folder: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """One rename brings a new folder, or new weights under the same config."""
    is_new = not folder.exists()
    with StagedFolder.within(folder.parent if is_new else folder, "adapter") as staged:
        seal = staged.write_json(CONFIG, config)
        staged.write_safetensors(WEIGHTS, tensors, **{CONFIG_KEY: str(seal)})
        if is_new and staged.publish_as(folder):
            return
        staged.take_turn(folder)
        own = _own_files(folder)
        same_config = CONFIG in own and seal_of(folder / CONFIG) == seal
        staged.publish_into(folder, last=CONFIG, own=own, outdated=[] if same_config else [CONFIG])


def _own_files(folder: Path) -> list[str]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(folder / WEIGHTS, "pt") as file:
            seal = (file.metadata() or {})[CONFIG_KEY]
    except (OSError, SafetensorError, KeyError):
        return []
    is_unchanged = (folder / CONFIG).is_file() and str(seal_of(folder / CONFIG)) == seal
    return [WEIGHTS, CONFIG] if is_unchanged else [WEIGHTS]
