"""What rlcore notes on a model."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.hooks import RemovableHandle


class Source(NamedTuple):
    """What `load_pretrained` made a model from."""

    name: str  # on the hub, or else the folder's path
    folder: Path
    config: dict[str, Any]  # as config.json has it
    family: Any  # a `Family`
    eos_token_ids: list[int]
    tokenizer_files: dict[str, bytes]  # only on rank 0, which writes them again
    prefixes: dict[str, str]  # from how names begin in a causal LM to how they do in the files
    transposed: set[str]  # the stacks of experts whose last two axes the files swap
    # Of a multimodal checkpoint: the tensors beside the text model, or None if only rank 0 has
    # them, and the ids that stand for an image or a video, each with its field in the config.
    untouched: list[Any] | None
    media_tokens: dict[int, str]


@dataclass
class ModelRecord:
    """Each chunk has one.

    It holds nothing that refers to the chunk, so a dropped model is freed at once.
    """

    source: Source | None = None
    vocab_size: int | None = None  # from `set_vocab_size`
    # The `vocab_size` and `softcap` of each engine that has been made for the model.
    samplers: set[tuple[int | None, float | None]] = field(default_factory=set)
    # The model works on its output layer's result, so the head cannot be fused.
    alters_logits: bool = False
    gradients_are_reduced: bool = False  # its last backward ended in a reduction
    gradients_await_reduction: bool = False  # nobody has reduced or zeroed them since a backward
    # Its optimizer has `optimizer_cpu_offload`, and so a copy even of float32 weights.
    is_updated_on_host: bool = False
    is_decoding: bool = False  # an engine's call is under way, with the attention replaced

    has_lora: bool = False  # also true on a pipeline stage that has no adapter
    adapters: list[Any] = field(default_factory=list)
    lora_dropout: float = 0.0
    adapter_task: str | None = None  # the `task_type` of the adapter that was loaded
    base_has_changed: bool = False  # the weights under the adapters are no longer the source's

    # Only `WeightState` reads and writes these.
    weight_changes: int = 0
    adapters_off: bool = False
    half_loaded: RemovableHandle | None = None  # of the hook that refuses a forward pass


def record_of(core: Any) -> ModelRecord:
    """`core` is a chunk without its wrappers."""
    if "rlcore_record" not in vars(core):
        core.rlcore_record = ModelRecord()
    return core.rlcore_record
