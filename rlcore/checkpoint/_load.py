"""Reads a checkpoint."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._checks import warn_once
from .._distributed import collectively, gather_objects, group_rank, group_size
from .._entry import entry_point
from .._hashing import digest, tensor_checksums
from .._megatron import ModelView, view_or_raise
from .._megatron.state import (
    OptimizerPart,
    Shard,
    branch_random_states,
    check_master_weights,
    overwriting_weights,
    set_adam_steps,
    weight_shards,
)
from .._megatron.step import optimizer_kind
from . import _format1
from ._contents import other_with, save_to_resume_from
from ._folder import find_checkpoint
from ._identity import Identity, check_same_model, join, layout_of, own_identity, place_of
from ._manifest import check_file, read_manifest, read_plain
from ._tensors import Blocks, read_index
from ._training import (
    checked_parts,
    restore_random,
    restore_scheduler,
    restore_settings,
    restore_state,
    state_names,
    state_shards,
)


@dataclass(frozen=True)
class Checkpoint:
    """What `load_checkpoint` returns."""

    step: int
    state: Any  # this data-parallel replica's, or None if the number of replicas has changed
    states: list[Any]  # of all the replicas that saved


# Release 0.2.0 pickled it under this name, which `torch.serialization.safe_globals` compares with
# the class's.
Checkpoint.__module__ = "rlcore.train._checkpoint._load"


@entry_point
def load_checkpoint(
    folder: str | os.PathLike[str], model: Any, optimizer: Any = None, *, scheduler: Any = None
) -> Checkpoint | None:
    """Loads the newest checkpoint in `folder`, on any layout, or returns None if there is none.

    Every rank of the model must call it. A damaged file or another model's checkpoint raises on all
    of them, before the model is touched. `folder` may also be one checkpoint. With `model=None`,
    this rank reads only `step` and `states`.
    """
    given = {"optimizer": optimizer, "scheduler": scheduler}
    needed = [name for name, value in given.items() if value is not None]
    if model is None and not needed:
        path = _choose(folder, needed, resumes=True)
        return None if path is None else _read_states(path)
    view = view_or_raise(model)

    with collectively(view.all_ranks) as ranks:
        path = _choose(folder, needed, resumes=bool(needed))
        if path is not None and optimizer is None:
            check_master_weights(view, None)
        ranks.compare({"the newest checkpoint": path and path.name})
        ranks.compare({f"`{name} is None`": value is None for name, value in given.items()})
    if path is None:
        return None

    with collectively(view.all_ranks):
        parts = checked_parts(view, optimizer, loading=True)
        manifest = None if _format1.is_format1(path) else read_manifest(path)
        saved = _read_states(path)
    if manifest is None:
        _format1.load(path, saved.step, view, optimizer, parts, scheduler)
    else:
        _load(path, manifest, view, optimizer, parts, scheduler)
        _warn_of_parts_left_out(path, manifest, saved, needed)
    state = saved.states[group_rank(view.dp)] if len(saved.states) == group_size(view.dp) else None
    return Checkpoint(saved.step, state, saved.states)


def _choose(folder: str | os.PathLike[str], needed: list[str], *, resumes: bool) -> Path | None:
    asked = Path(folder).expanduser()
    path = find_checkpoint(asked)
    names_one_repeat = path == asked and bool(asked.suffix)  # such as step-000005.1
    if path is None or names_one_repeat or not resumes:
        return path
    return save_to_resume_from(path, needed)


def _warn_of_parts_left_out(
    path: Path, manifest: dict[str, Any], saved: Checkpoint, needed: list[str]
) -> None:
    if needed == ["optimizer"] and manifest["scheduler"]:
        warn_once(
            f"{path} also holds the state of a {manifest['scheduler']}; "
            "pass scheduler= to go on with its schedule"
        )
    if all(state is None for state in saved.states) and (other := other_with(path, "state")):
        warn_once(f"{path} was saved with no state; the last that has one is {other}")


def _read_states(path: Path) -> Checkpoint:
    if _format1.is_format1(path):
        step, states = _format1.read_states(path)
        return Checkpoint(step, None, states)
    manifest = read_manifest(path)
    names = [f"state-{replica}.pt" for replica in range(manifest["layout"]["dp"])]
    for name in names:
        check_file(path / name, manifest["files"][name])
    return Checkpoint(manifest["step"], None, [read_plain(path / name) for name in names])


def _load(
    path: Path,
    manifest: dict[str, Any],
    view: ModelView,
    optimizer: Any,
    parts: list[OptimizerPart],
    scheduler: Any,
) -> None:
    rank, ranks = place_of(view)
    with collectively(view.all_ranks) as readers:
        weights = weight_shards(view)
        readers.compare({"the checksum of the checkpoint": digest(repr(manifest))})
    shards = list(itertools.chain(*weights.values()))
    identity = join(gather_objects(own_identity(view, shards), [view.pp]))
    same_layout = manifest["layout"] == layout_of(view)

    # 1. Find all that can be refused. The ranks share the work of reading every file once.
    with collectively(view.all_ranks):
        check_same_model(path, Identity(**manifest["model"]), identity)
        _check_trainers(path, manifest, optimizer, scheduler)
        by_size = sorted(manifest["files"].items(), key=lambda item: item[1])
        for name, seal in by_size[rank::ranks]:
            check_file(path / name, seal)
    with collectively(view.all_ranks):
        stored = read_index(path, manifest["ranks"])
        own = read_plain(path / f"rank-{rank if same_layout else 0}.pt")
        for part in parts:
            _check_stored(path, part, manifest["optimizer"]["moments"], stored, weights)
    with collectively(view.all_ranks):
        if scheduler is not None:
            restore_scheduler(scheduler, own["scheduler"])

    # 2. Each rank copies what it holds, from whichever blocks overlap that.
    with overwriting_weights(view), collectively(view.all_ranks):
        with _noting_a_new_base(view):
            for shard in shards:
                stored[shard.key].fill(shard)
        for part in parts:
            restore_state(part, manifest["optimizer"]["moments"], stored, weights)
        if optimizer is not None:
            set_adam_steps(optimizer, manifest["optimizer"]["steps"])
            restore_settings(optimizer, scheduler, own)
        if same_layout:
            restore_random(view, own)
        else:
            branch_random_states(manifest["step"], view.device)
        if read_manifest(path) != manifest:
            raise ValueError(f"{path} was saved again while it was being loaded; load it again")


def _check_stored(
    path: Path,
    part: OptimizerPart,
    moments: list[str],
    stored: dict[str, Blocks],
    weights: dict[int, list[Shard]],
) -> None:
    for name in state_names(part, moments):
        for shard in state_shards(part, name, part.store.weight, weights):  # only for its keys
            if shard.key not in stored:
                raise ValueError(
                    f"{path} lacks {shard.key}: that parameter trains now, but was frozen then"
                )


@contextlib.contextmanager
def _noting_a_new_base(view: ModelView) -> Iterator[None]:
    """Under LoRA, the frozen weights are usually those that the model has already."""
    frozen = [p for p in view.parameters() if view.record.has_lora and not p.requires_grad]
    before = frozen and tensor_checksums(frozen, view.device)
    yield
    if frozen and tensor_checksums(frozen, view.device) != before:
        view.record.base_has_changed = True


def _check_trainers(path: Path, manifest: dict[str, Any], optimizer: Any, scheduler: Any) -> None:
    for name, stored, given in (
        (
            "optimizer",
            (manifest["optimizer"] or {}).get("kind"),
            optimizer and optimizer_kind(optimizer),
        ),
        ("scheduler", manifest["scheduler"], scheduler and type(scheduler).__name__),
    ):
        if given and stored is None:
            remedy = f"load it without one, and make the {name} afterwards"
            if other := other_with(path, name):
                remedy += f". To resume from {other}, which has one, move the later ones away"
            raise ValueError(f"{path} was saved with no {name}; {remedy}")
        if given and stored != given:
            raise ValueError(f"the {name} is {given}, but {path} was saved with {stored}")
