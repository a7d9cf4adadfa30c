"""Writes a checkpoint."""

from __future__ import annotations

import os
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..._checks import check_int
from ..._distributed import check_equal, gather_objects, gather_or_raise, group_rank, own_rank, run_or_raise
from ..._megatron import ModelView, Shard, adam_steps, gather_parameters, optimizer_kind, view_or_raise, weight_shards
from . import _folder, _format1
from ._files import Seal, plain_bytes, read_manifest, write_file, write_manifest
from ._model import Identity, check_same_model, difference, join, layout_of, own_identity, place_of
from ._tensors import read_index, write_shards
from ._training import checked_slots, moments_of, rank_state, slot_shards


class _Share(NamedTuple):
    """What one rank is about to write."""

    identity: Identity
    shards: list[Shard]
    files: dict[str, bytes]
    moments: set[str]


class _Written(NamedTuple):
    seals: dict[str, Seal]
    moments: set[str]
    adam_steps: int


def save_checkpoint(
    folder: str | os.PathLike[str],
    step: int,
    model: Any,
    optimizer: Any = None,
    *,
    scheduler: Any = None,
    state: Any = None,
    keep: int | None = 1,
) -> None:
    """Writes `folder/step-<step>`, then deletes all but the newest `keep` checkpoints; `None` keeps all.

    Every rank of the model must call it, with a folder that all of them see. `state` is this data-parallel replica's
    own plain data. A kill or an error at any moment leaves the last whole checkpoint, and errors reach all ranks.
    """
    view = view_or_raise(model)
    rank, ranks = place_of(view)

    def on_first_rank(action: Callable[[], None]) -> None:
        run_or_raise(action if rank == 0 else lambda: None, view.all_ranks)

    def check() -> tuple[int, dict[str, Any]]:
        Path(folder)
        check_int("step", step, 0)
        check_int("keep", keep, optional=True)
        given = {"optimizer": optimizer, "scheduler": scheduler}
        return own_rank(), {"step": step} | {f"`{name} is None`": x is None for name, x in given.items()}

    # 1. Find all that can be refused before anything is written.
    check_equal(dict(gather_or_raise(check, view.all_ranks)))
    root, step = Path(folder).expanduser(), int(step)
    share = run_or_raise(lambda: _collect(view, optimizer, scheduler, state), view.all_ranks)
    identity = join(gather_objects(share.identity, [view.pp]))
    gather_parameters(view.chunks)
    partial = _folder.partial_path(root, step)

    def begin() -> None:
        _check_folder(root, step, identity)
        _folder.begin(root, step)

    def write() -> _Written:
        if not partial.is_dir():
            raise ValueError(f"{partial} is not there; all ranks must pass one folder, which all nodes share")
        seals = write_shards(partial, rank, share.shards)
        seals |= {name: write_file(partial / name, [content]) for name, content in share.files.items()}
        return _Written(seals, share.moments, 0 if optimizer is None else adam_steps(optimizer))

    def commit() -> None:
        stored = read_index(partial, ranks)
        for key in [*identity.shapes, *stored]:
            if key not in stored or not stored[key].is_whole:
                raise ValueError(f"the ranks' shards of {key} do not add up to one tensor; see its sharded_state_dict")
        manifest = {"step": step, "layout": layout_of(view), "ranks": ranks, "model": identity._asdict()}
        manifest["optimizer"] = None if optimizer is None else _describe_optimizer(optimizer, written)
        manifest["scheduler"] = None if scheduler is None else type(scheduler).__name__
        manifest["files"] = {name: seal for part in written for name, seal in part.seals.items()}
        write_manifest(partial, manifest)
        _folder.commit(root, step)

    def prune() -> None:
        try:
            _folder.prune(root, keep, lambda path: _is_ours(path, identity))
        except OSError as error:  # the new checkpoint is whole, so the run can go on
            warnings.warn(f"an older checkpoint could not be deleted: {error}", stacklevel=1)

    # 2. Each rank writes its files under a hidden name, which the first rank changes once all are on the disk.
    on_first_rank(begin)
    try:
        written = gather_or_raise(write, view.all_ranks)
        on_first_rank(commit)
    except Exception:
        if rank == 0:
            shutil.rmtree(partial, ignore_errors=True)
        raise
    # 3. Only now do older ones go.
    on_first_rank(prune)


def _collect(view: ModelView, optimizer: Any, scheduler: Any, state: Any) -> _Share:
    slots = checked_slots(view, optimizer)
    weights = weight_shards(view)
    shards = [shard for parts in weights.values() for shard in parts]
    identity = own_identity(view, shards)
    shards += [shard for slot in slots for shard in slot_shards(slot, moments_of(slot), weights)]
    rank, _ = place_of(view)
    files = {f"rank-{rank}.pt": plain_bytes("the scheduler's state", rank_state(view, optimizer, scheduler))}
    if not any(map(group_rank, view.replica)):
        files[f"state-{group_rank(view.dp)}.pt"] = plain_bytes("state", state)
    return _Share(identity, shards, files, {name for slot in slots for name in moments_of(slot)})


def _describe_optimizer(optimizer: Any, written: list[_Written]) -> dict[str, Any]:
    return {
        "kind": optimizer_kind(optimizer),
        "moments": sorted({name for part in written for name in part.moments}),
        "steps": max(part.adam_steps for part in written),
    }


def _check_folder(folder: Path, step: int, identity: Identity) -> None:
    if _folder.is_one_checkpoint(folder):
        raise ValueError(f"{folder} is one checkpoint; save to the run's folder, {folder.parent}")
    if not (found := _folder.list_checkpoints(folder)):
        return
    newest = found[-1]
    if newest.step > step:
        raise ValueError(
            f"{newest.path} is later than step {step}, so it is the one that would be loaded; "
            "move it away, or save to another folder"
        )
    if not _format1.is_format1(newest.path):
        check_same_model(newest.path, Identity(**read_manifest(newest.path)["model"]), identity)


def _is_ours(checkpoint: Path, identity: Identity) -> bool:
    if _format1.is_format1(checkpoint):
        return checkpoint.resolve() in _format1.loaded
    try:
        return difference(Identity(**read_manifest(checkpoint)["model"]), identity) is None
    except (ValueError, OSError):
        return False
