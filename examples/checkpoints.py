"""Checkpoints that survive a kill: a folder gets its final name only once every rank has written its part."""

import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

FORMAT = 1


def sharded_state(model: list[Any], optimizer: Any, *, loading: bool) -> dict[str, Any]:
    from megatron.core import parallel_state
    from megatron.core.utils import unwrap_model

    metadata = {"distrib_optim_sharding_type": "dp_reshardable"}
    metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
    state = {}
    for index, chunk in enumerate(unwrap_model(model)):
        state[f"model{index}"] = chunk.sharded_state_dict(metadata=metadata)
    return state | {"optimizer": optimizer.sharded_state_dict(state, is_loading=loading, metadata=metadata)}


def whole_checkpoints(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-" + "[0-9]" * 6))


def save(
    folder: Path,
    step: int,
    model: list[Any],
    optimizer: Any,
    settings: dict[str, Any],
    loop: dict[str, Any],
) -> None:
    """`loop` is this rank's other state. `settings` are those that a resumed run must share."""
    from megatron.core import dist_checkpointing

    partial = folder / "partial"
    if dist.get_rank() == 0:
        shutil.rmtree(partial, ignore_errors=True)
        (partial / "megatron").mkdir(parents=True)
    dist.barrier()
    with warnings.catch_warnings(action="ignore"):
        state = sharded_state(model, optimizer, loading=False)
        dist_checkpointing.save(state, str(partial / "megatron"))
    own = {"format": FORMAT, "settings": settings, "loop": loop}
    torch.save(own, partial / f"rank-{dist.get_rank()}.pt")
    dist.barrier()
    if dist.get_rank() == 0:
        partial.rename(folder / f"step-{step:06}")
        for old in whole_checkpoints(folder)[:-1]:
            shutil.rmtree(old)


def read_settings(checkpoint: Path) -> dict[str, Any]:
    first = torch.load(checkpoint / "rank-0.pt")
    if first["format"] != FORMAT:
        raise SystemExit(f"{checkpoint} has format {first['format']}, and this script reads format {FORMAT}")
    return first["settings"]


def resume(folder: Path, model: list[Any], optimizer: Any, settings: dict[str, Any]) -> dict[str, Any] | None:
    """Loads the last whole checkpoint, if there is one, and returns this rank's `loop`."""
    from megatron.core import dist_checkpointing
    from megatron.core.utils import unwrap_model

    if not (found := whole_checkpoints(folder)):
        return None
    last = found[-1]
    saved = read_settings(last)
    if changed := [f"{name}={value}" for name, value in saved.items() if settings[name] != value]:
        raise SystemExit(f"{last} was written with {', '.join(changed)}; use those again, or another --output")
    optimizer.step()  # on zero gradients: torch's Adam has no state to load into until its first step
    with warnings.catch_warnings(action="ignore"):
        template = sharded_state(model, optimizer, loading=True)
        state = dist_checkpointing.load(template, str(last / "megatron"))
    for index, chunk in enumerate(unwrap_model(model)):
        chunk.load_state_dict(state[f"model{index}"])
    with torch.no_grad():
        optimizer.load_state_dict(state["optimizer"])
    for link in optimizer.chained_optimizers:  # Megatron does not restore the step counters of torch's Adam
        for moments in link.optimizer.state.values():
            if "step" in moments:
                moments["step"] = torch.tensor(float(last.name.removeprefix("step-")))
    return torch.load(last / f"rank-{dist.get_rank()}.pt")["loop"]
