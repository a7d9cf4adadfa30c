"""Writes a checkpoint."""

from __future__ import annotations

import contextlib
import itertools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._checks import check_int
from .._distributed import collectively, gather_objects, group_rank
from .._entry import entry_point
from .._files import Seal, StagedFolder
from .._megatron import ModelView, view_or_raise
from .._megatron.state import Shard, adam_steps, weight_shards
from .._megatron.step import gather_parameters, optimizer_kind
from . import _format1
from ._folder import is_one_checkpoint, list_checkpoints, plain_name, publish
from ._identity import (
    Identity,
    check_same_model,
    difference,
    join,
    layout_of,
    own_identity,
    place_of,
)
from ._manifest import plain_bytes, read_manifest, write_manifest
from ._pruning import prune, remove_leftovers
from ._tensors import Blocks, read_index, write_shards
from ._training import checked_parts, rank_state, read_state


class _Share(NamedTuple):
    """What one rank is about to write."""

    identity: Identity
    shards: Iterator[Shard]
    files: dict[str, bytes]
    moments: set[str]


class _Written(NamedTuple):
    seals: dict[str, Seal]
    moments: set[str]
    adam_steps: int


@entry_point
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
    """Writes `folder/step-<step>`, then deletes all but the newest `keep` checkpoints; `None` keeps
    all.

    Every rank of the model must call it, with a folder that all of them see. `state` is this
    data-parallel replica's own plain data. A kill or an error at any moment leaves the last whole
    checkpoint, and errors reach all ranks. An older one also stays if it holds an optimizer, a
    scheduler or a state that the later ones lack.
    """
    view = view_or_raise(model)
    rank, _ = place_of(view)

    # 1. Find all that can be refused before anything is written.
    with collectively(view.all_ranks) as ranks:
        root = Path(folder).expanduser()
        check_int("step", step, 0)
        check_int("keep", keep, optional=True)
        ranks.compare(
            {
                "step": step,
                "`optimizer is None`": optimizer is None,
                "`scheduler is None`": scheduler is None,
            }
        )
    with collectively(view.all_ranks):
        share = _collect(view, optimizer, scheduler, state)
    step = int(step)
    identity = join(gather_objects(share.identity, [view.pp]))
    gather_parameters(view.chunks)

    # 2. Each rank writes its files under a hidden name, which the first rank changes once all are
    #    on the disk.
    staged = StagedFolder.within(root, plain_name(step))
    with contextlib.ExitStack() as cleanup:
        with collectively(view.all_ranks) as ranks:
            if rank == 0:
                _check_folder(root, step, identity)
                remove_leftovers(root)
                cleanup.enter_context(staged)
            names = ranks.gather(staged.path.name)
        staged = StagedFolder(root / names[0])
        with collectively(view.all_ranks) as ranks:
            written = ranks.gather(_write(staged, rank, share, optimizer))
        with collectively(view.all_ranks):
            if rank == 0:
                _check_whole(read_index(staged.path, len(written)), identity)
                write_manifest(
                    staged, _describe(step, view, identity, optimizer, scheduler, written)
                )
                published = publish(staged, root, step)

    # 3. Only now do older ones go.
    with collectively(view.all_ranks):
        if rank == 0:
            try:
                prune(published, keep, lambda path: _is_ours(path, identity))
            except OSError as error:  # the new checkpoint is whole, so the run can go on
                warnings.warn(f"an older checkpoint could not be deleted: {error}", stacklevel=1)


def _collect(view: ModelView, optimizer: Any, scheduler: Any, state: Any) -> _Share:
    parts = checked_parts(view, optimizer)
    weights = weight_shards(view)
    shards = list(itertools.chain(*weights.values()))
    identity = own_identity(view, shards)
    rank, _ = place_of(view)
    files = {
        f"rank-{rank}.pt": plain_bytes(
            "the scheduler's state", rank_state(view, optimizer, scheduler)
        )
    }
    if not any(map(group_rank, view.replica)):
        files[f"state-{group_rank(view.dp)}.pt"] = plain_bytes("state", state)
    moments = {name for part in parts for name in part.store.moments()}
    return _Share(identity, itertools.chain(shards, read_state(parts, weights)), files, moments)


def _write(staged: StagedFolder, rank: int, share: _Share, optimizer: Any) -> _Written:
    if not staged.path.is_dir():
        raise ValueError(
            f"{staged.path} is not there; all ranks must pass one folder, which all nodes share "
            "and to which no other job is saving later steps"
        )
    seals = write_shards(staged, rank, share.shards)
    seals |= {name: staged.write(name, [content]) for name, content in share.files.items()}
    return _Written(seals, share.moments, 0 if optimizer is None else adam_steps(optimizer))


def _check_whole(stored: dict[str, Blocks], identity: Identity) -> None:
    for key in [*identity.shapes, *stored]:
        if key not in stored or not stored[key].is_whole:
            raise ValueError(
                f"the ranks' shards of {key} do not add up to one tensor; "
                "see its sharded_state_dict"
            )


def _describe(
    step: int,
    view: ModelView,
    identity: Identity,
    optimizer: Any,
    scheduler: Any,
    written: list[_Written],
) -> dict[str, Any]:
    """The manifest."""
    of_optimizer = None
    if optimizer is not None:
        of_optimizer = {
            "kind": optimizer_kind(optimizer),
            "moments": sorted({name for of_rank in written for name in of_rank.moments}),
            "steps": max(of_rank.adam_steps for of_rank in written),
        }
    return {
        "step": step,
        "layout": layout_of(view),
        "ranks": len(written),
        "model": identity._asdict(),
        "optimizer": of_optimizer,
        "scheduler": None if scheduler is None else type(scheduler).__name__,
        "files": {name: seal for of_rank in written for name, seal in of_rank.seals.items()},
    }


def _check_folder(folder: Path, step: int, identity: Identity) -> None:
    if is_one_checkpoint(folder):
        raise ValueError(f"{folder} is one checkpoint; save to the run's folder, {folder.parent}")
    for _ in range(2):
        # The newest may be gone before it is read, if another job is replacing it.
        with contextlib.suppress(ValueError):
            return _check_newest(folder, step, identity)
    return _check_newest(folder, step, identity)


def _check_newest(folder: Path, step: int, identity: Identity) -> None:
    if not (found := list_checkpoints(folder)):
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
