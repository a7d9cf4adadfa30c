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
    chunks = enumerate(unwrap_model(model))
    state = {f"model{index}": chunk.sharded_state_dict(metadata=metadata) for index, chunk in chunks}
    return state | {"optimizer": optimizer.sharded_state_dict(state, is_loading=loading, metadata=metadata)}


def whole_checkpoints(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-" + "[0-9]" * 6))


def save(
    folder: Path, step: int, model: list[Any], optimizer: Any, settings: dict[str, Any], loop: dict[str, Any]
) -> None:
    """`loop` is this rank's other state. `settings` are those that a resumed run must share."""
    from megatron.core import dist_checkpointing

    partial = folder / "partial"
    if dist.get_rank() == 0:
        shutil.rmtree(partial, ignore_errors=True)
        (partial / "megatron").mkdir(parents=True)
    dist.barrier()
    with warnings.catch_warnings(action="ignore"):
        dist_checkpointing.save(sharded_state(model, optimizer, loading=False), str(partial / "megatron"))
    torch.save({"format": FORMAT, "settings": settings, "loop": loop}, partial / f"rank-{dist.get_rank()}.pt")
    dist.barrier()
    if dist.get_rank() == 0:
        partial.rename(folder / f"step-{step:06}")
        for old in whole_checkpoints(folder)[:-1]:
            shutil.rmtree(old)


def resume(folder: Path, model: list[Any], optimizer: Any, settings: dict[str, Any]) -> dict[str, Any] | None:
    """Loads the last whole checkpoint, if there is one, and returns this rank's `loop`."""
    from megatron.core import dist_checkpointing
    from megatron.core.utils import unwrap_model

    if not (found := whole_checkpoints(folder)):
        return None
    first = torch.load(found[-1] / "rank-0.pt")
    if first["format"] != FORMAT:
        raise SystemExit(f"{found[-1]} has format {first['format']}, and this script reads format {FORMAT}")
    if changed := [f"{name}={value}" for name, value in first["settings"].items() if settings[name] != value]:
        raise SystemExit(f"{found[-1]} was written with {', '.join(changed)}; use those again, or another --output")
    optimizer.step()  # on zero gradients: torch's Adam has no state to load into until its first step
    with warnings.catch_warnings(action="ignore"):
        state = dist_checkpointing.load(sharded_state(model, optimizer, loading=True), str(found[-1] / "megatron"))
    for index, chunk in enumerate(unwrap_model(model)):
        chunk.load_state_dict(state[f"model{index}"])
    with torch.no_grad():
        optimizer.load_state_dict(state["optimizer"])
    for link in optimizer.chained_optimizers:  # Megatron does not restore the step counters of torch's Adam
        for moments in link.optimizer.state.values():
            if "step" in moments:
                moments["step"] = torch.tensor(float(found[-1].name.removeprefix("step-")))
    return torch.load(found[-1] / f"rank-{dist.get_rank()}.pt")["loop"]
