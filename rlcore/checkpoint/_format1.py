"""Reads what examples/grpo.py wrote in rlcore 0.1.0: Megatron's `dist_checkpointing` files, and a
file per rank.
"""

from __future__ import annotations

import functools
import io
import itertools
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

from torch import Tensor

from .._distributed import collectively, gather_objects
from .._megatron import ModelView
from .._megatron.state import (
    MASTER,
    OptimizerPart,
    Shard,
    branch_random_states,
    overwriting_weights,
    set_adam_steps,
    weight_shards,
)
from .._megatron.step import optimizer_kind
from ._identity import Identity, check_same_model, join, layout_of, own_identity, place_of, unpadded
from ._manifest import MANIFEST, damaged, read_plain
from ._tensors import Blocks

_MOMENTS = ["exp_avg", "exp_avg_sq"]
# Megatron's versions spell the dtype in a bucket's key differently.
_BUCKET_DTYPE = re.compile(r"\.dtype_.*(?=\.bucket_idx_)")

# This format does not say whose it is, so `keep` deletes only those that this process has loaded.
loaded: set[Path] = set()


def is_format1(path: Path) -> bool:
    return (path / "megatron").is_dir() and not (path / MANIFEST).exists()


def read_states(path: Path) -> tuple[int, list[Any]]:
    """The step, and each replica's `settings` and `loop`."""
    first = read_plain(path / "rank-0.pt")
    if first["format"] != 1:
        raise ValueError(f"{path} has format {first['format']!r}, which this rlcore does not know")
    tp, cp, pp, ranks = (first["settings"].get(name, 1) for name in ("tp", "cp", "pp", "ranks"))
    files = [read_plain(path / f"rank-{rank}.pt") for rank in range(0, ranks // pp, tp * cp)]
    step = (
        first["loop"]["step"] if "step" in first["loop"] else int(path.name.removeprefix("step-"))
    )
    return step, [{"settings": file["settings"], "loop": file["loop"]} for file in files]


def load(
    path: Path,
    step: int,
    view: ModelView,
    optimizer: Any,
    parts: list[OptimizerPart],
    scheduler: Any,
) -> None:
    rank, ranks = place_of(view)
    with collectively(view.all_ranks):
        weights = weight_shards(view, megatrons_keys=True)
    shards = list(itertools.chain(*weights.values()))
    identity = join(gather_objects(own_identity(view, shards), [view.pp]))
    own_padded = [shard.key for shard in shards if shard.padded]
    padded = {key for keys in gather_objects(own_padded, [view.pp]) for key in keys}

    with collectively(view.all_ranks):
        if scheduler is not None:
            raise ValueError(f"{path} was saved with no scheduler; load it without one")
        stored = _read_index(path / "megatron")
        shapes = {key: x.shape for key, x in stored.items() if "optimizer.distributed." not in key}
        shapes |= {key: unpadded(shapes[key], view) for key in padded & shapes.keys()}
        check_same_model(
            path, Identity({}, {key: list(shape) for key, shape in shapes.items()}), identity
        )
        if optimizer is not None:
            _check_optimizer(path, view, optimizer, parts, stored)
        for read in [read for tensor in stored.values() for read in tensor.readers][rank::ranks]:
            read()

    with overwriting_weights(view), collectively(view.all_ranks):
        for shard in shards:
            stored[shard.key].fill(shard)
        for part in parts:
            if not _restore_state(part, stored):
                raise ValueError(
                    f"the optimizer in {path} has its weights in another order; "
                    "load it without optimizer"
                )
        if optimizer is not None:
            set_adam_steps(optimizer, step)
        branch_random_states(step, view.device)

    loaded.add(path.resolve())


def _restore_state(part: OptimizerPart, stored: dict[str, Blocks]) -> bool:
    """Returns whether the master weights are those of this part."""
    weight = part.store.weight.clone()  # a float32 one is its own master
    part.store.reset(_MOMENTS)
    for name in (*_MOMENTS, MASTER):
        with part.store.writing(name) as values:
            shard = _bucket_shard(part, name, values)
            stored[shard.key].fill(shard)
            if name == MASTER and not values.to(weight).equal(weight):
                return False
    return True


def _bucket_shard(part: OptimizerPart, name: str, values: Tensor) -> Shard:
    key = f"{part.bucket}.{'param' if name == MASTER else name}"
    return Shard(key, values, (part.bucket_start,), (part.bucket_size,))


def _check_optimizer(
    path: Path, view: ModelView, optimizer: Any, parts: list[OptimizerPart], stored: dict[str, Any]
) -> None:
    """Its state is stored by place in DDP's buckets."""
    settings, layout = read_plain(path / "rank-0.pt")["settings"], layout_of(view)
    sizes = {name: settings[name] for name in ("tp", "pp", "vpp", "ep") if name in settings}
    shards = (
        _bucket_shard(part, name, part.store.weight)
        for part in parts
        for name in (*_MOMENTS, MASTER)
    )
    if not (
        optimizer_kind(optimizer) == "adam"
        and all(layout[name] == size for name, size in sizes.items())
        and all(
            shard.key in stored and stored[shard.key].shape == shard.whole_shape for shard in shards
        )
    ):
        then = ", ".join(f"{name}={size}" for name, size in sizes.items())
        raise ValueError(
            f"{path} is from rlcore 0.1.0, "
            "so its optimizer loads only into a distributed Adam like the one that "
            f"saved it ({then}); load it there and save it again"
        )


class _Inert:
    """Stands in for every class and function that a pickle names.

    It keeps attributes, and does nothing.
    """

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return tuple if (module, name) == ("torch", "Size") else type("Record", (_Inert,), {})


def _read_index(folder: Path) -> dict[str, Blocks]:
    """torch's own reader would run whatever `.metadata` names.

    The pickled objects beside the tensors are not read.
    """
    tensors = {}
    try:
        metadata = _InertUnpickler(io.BytesIO((folder / ".metadata").read_bytes())).load()
        places = {
            (index.fqn, getattr(index, "offset", None)): place
            for index, place in metadata.storage_data.items()
        }
        for key, entry in metadata.state_dict_metadata.items():
            if not hasattr(entry, "chunks"):
                continue
            tensor = tensors[_BUCKET_DTYPE.sub("", key)] = Blocks(entry.size)
            for chunk in entry.chunks:
                place = places[key, chunk.offsets]
                file = folder / Path(place.relative_path).name
                read = functools.partial(_read_block, file, place.offset, place.length)
                tensor.add(list(chunk.offsets), list(chunk.sizes), read)
    except Exception as error:  # a damaged pickle raises many kinds
        raise damaged(folder / ".metadata", f"it does not load ({type(error).__name__})") from error
    return tensors


def _read_block(path: Path, position: int, size: int) -> Tensor:
    try:
        with path.open("rb") as file:
            file.seek(position)
            content = file.read(size)
        changed = zipfile.ZipFile(io.BytesIO(content)).testzip()
    except (FileNotFoundError, zipfile.BadZipFile) as error:
        raise damaged(path, "it is missing or cut short") from error
    if changed:
        raise damaged(path, "a checksum has changed")
    return read_plain(path, content).detach().contiguous()
