"""Reads a checkpoint."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..._distributed import check_equal, gather_objects, gather_or_raise, group_rank, group_size, own_rank, run_or_raise
from ..._megatron import (
    ModelView,
    Slot,
    branch_random_states,
    check_master_weights,
    optimizer_kind,
    overwriting_weights,
    set_adam_steps,
    view_or_raise,
    weight_shards,
)
from . import _format1
from ._files import check_file, read_manifest, read_plain
from ._folder import find_checkpoint
from ._model import Identity, check_same_model, join, layout_of, own_identity, place_of
from ._tensors import read_index
from ._training import (
    checked_slots,
    moments_of,
    reset_moments,
    restore_random,
    restore_scheduler,
    restore_settings,
    slot_shards,
)


@dataclass(frozen=True)
class Checkpoint:
    """What `load_checkpoint` returns."""

    step: int
    state: Any  # this data-parallel replica's, or None if the number of replicas has changed
    states: list[Any]  # of all the replicas that saved


def load_checkpoint(
    folder: str | os.PathLike[str], model: Any, optimizer: Any = None, *, scheduler: Any = None
) -> Checkpoint | None:
    """Loads the newest checkpoint in `folder`, on any layout, or returns None if there is none.

    Every rank of the model must call it. A damaged file or another model's checkpoint raises on all of them, before the
    model is touched. `folder` may also be one checkpoint. With `model=None`, this rank reads only `step` and `states`.
    """
    if model is None and optimizer is None and scheduler is None:
        path = find_checkpoint(Path(folder).expanduser())
        return None if path is None else _read_states(path)
    view = view_or_raise(model)

    def find() -> tuple[int, dict[str, Any]]:
        path = find_checkpoint(Path(folder).expanduser())
        if path is not None and optimizer is None:
            check_master_weights(view, None)
        return own_rank(), {"the newest checkpoint": path and path.name, "`optimizer is None`": optimizer is None}

    check_equal(dict(gather_or_raise(find, view.all_ranks)))
    if (path := find_checkpoint(Path(folder).expanduser())) is None:
        return None
    slots = run_or_raise(lambda: checked_slots(view, optimizer, loading=True), view.all_ranks)
    saved = run_or_raise(lambda: _read_states(path), view.all_ranks)
    if _format1.is_format1(path):
        _format1.load(path, saved.step, view, optimizer, slots, scheduler)
    else:
        _load(path, view, optimizer, slots, scheduler)
    state = saved.states[group_rank(view.dp)] if len(saved.states) == group_size(view.dp) else None
    return Checkpoint(saved.step, state, saved.states)


def _read_states(path: Path) -> Checkpoint:
    if _format1.is_format1(path):
        step, states = _format1.read_states(path)
        return Checkpoint(step, None, states)
    manifest = read_manifest(path)
    names = [f"state-{replica}.pt" for replica in range(manifest["layout"]["dp"])]
    for name in names:
        check_file(path / name, manifest["files"][name])
    return Checkpoint(manifest["step"], None, [read_plain(path / name) for name in names])


def _load(path: Path, view: ModelView, optimizer: Any, slots: list[Slot], scheduler: Any) -> None:
    rank, ranks = place_of(view)
    manifest, weights = run_or_raise(lambda: (read_manifest(path), weight_shards(view)), view.all_ranks)
    shards = [shard for parts in weights.values() for shard in parts]
    identity = join(gather_objects(own_identity(view, shards), [view.pp]))
    same_layout = manifest["layout"] == layout_of(view)

    def check() -> None:
        check_same_model(path, Identity(**manifest["model"]), identity)
        _check_trainers(path, manifest, optimizer, scheduler)
        by_size = sorted(manifest["files"].items(), key=lambda item: item[1])
        for name, seal in by_size[rank::ranks]:
            check_file(path / name, seal)

    def plan() -> tuple[Any, dict[str, Any]]:
        stored = read_index(path, manifest["ranks"])
        for slot in slots:
            stand_ins = dict.fromkeys(manifest["optimizer"]["moments"], slot.master)
            for shard in slot_shards(slot, stand_ins, weights):
                if shard.key not in stored:
                    raise ValueError(f"{path} lacks {shard.key}: that parameter trains now, but was frozen then")
        return stored, read_plain(path / f"rank-{rank if same_layout else 0}.pt")

    def fill() -> None:
        for shard in shards:
            stored[shard.key].fill(shard)
        for slot in slots:
            reset_moments(slot, manifest["optimizer"]["moments"])
            for shard in slot_shards(slot, moments_of(slot), weights):
                stored[shard.key].fill(shard)
        if optimizer is not None:
            set_adam_steps(optimizer, manifest["optimizer"]["steps"])
            restore_settings(optimizer, scheduler, own)
        if same_layout:
            restore_random(view, own)
        else:
            branch_random_states(manifest["step"], view.device)

    # 1. Find all that can be refused. The ranks share the work of reading every file once.
    run_or_raise(check, view.all_ranks)
    stored, own = run_or_raise(plan, view.all_ranks)
    run_or_raise(lambda: None if scheduler is None else restore_scheduler(scheduler, own["scheduler"]), view.all_ranks)
    # 2. Each rank copies what it holds, from whichever blocks overlap that.
    with overwriting_weights(view):
        run_or_raise(fill, view.all_ranks)


def _check_trainers(path: Path, manifest: dict[str, Any], optimizer: Any, scheduler: Any) -> None:
    for name, stored, given in (
        ("optimizer", (manifest["optimizer"] or {}).get("kind"), optimizer and optimizer_kind(optimizer)),
        ("scheduler", manifest["scheduler"], scheduler and type(scheduler).__name__),
    ):
        if given and stored is None:
            raise ValueError(f"{path} was saved with no {name}; load it without one, and make the {name} afterwards")
        if given and stored != given:
            raise ValueError(f"the {name} is {given}, but {path} was saved with {stored}")
