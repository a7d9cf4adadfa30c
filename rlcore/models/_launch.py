"""Process groups, from whichever launcher started this process."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from .._checks import check_int, check_positive
from .._distributed import Settings, collectively, in_cpu_mode, or_world
from .._megatron import ignore_warnings_about_megatron, import_megatron, run_megatron_on_cpu
from ._data_parallel import DataParallel

_TIMEOUT = timedelta(minutes=10)

# The variables for rank, world size and local rank. Slurm comes last: the others may run inside its
# allocation.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
)


def init_distributed(
    *,
    tp: int = 1,
    pp: int = 1,
    cp: int = 1,
    ep: int = 1,
    vpp: int | None = None,
    timeout: timedelta | float = _TIMEOUT,
    seed: int = 0,
) -> DataParallel:
    """`dist.init_process_group` and Megatron's `initialize_model_parallel`.

    The ranks left over are data-parallel, and the result gives this rank's place among them.

    Uses NCCL where there is CUDA. Otherwise it uses gloo and, for the rest of the process, adapts
    Megatron to the CPU. Ranks come from torchrun, Open MPI, MPICH or Slurm; with no launcher there
    is one. An existing default group is kept. `timeout`, in seconds if a number, bounds every
    collective, and `seed` seeds dropout.
    """
    if not dist.is_available():
        raise RuntimeError(
            "init_distributed needs torch.distributed, which this build of torch lacks"
        )
    rank, world, local_rank = _launcher_ranks()
    world = dist.get_world_size() if dist.is_initialized() else world

    import_megatron()
    ignore_warnings_about_megatron()
    from megatron.core import parallel_state, tensor_parallel

    def check() -> Settings:
        _as_timedelta(timeout)
        if not hasattr(seed, "__int__"):
            raise TypeError(f"seed must be an integer, not {type(seed).__name__}")
        layout = _check_layout(world, tp=tp, pp=pp, cp=cp, ep=ep, vpp=vpp)
        if parallel_state.model_parallel_is_initialized():
            raise RuntimeError(
                "Megatron's process groups are already set up; call init_distributed once"
            )
        return layout

    on_gloo = dist.is_initialized() and dist.get_backend() == "gloo"
    on_cuda = torch.cuda.is_available() and not (on_gloo or in_cpu_mode())
    # The ranks join before they check their arguments, since one that refused earlier would leave
    # the others waiting.
    if not dist.is_initialized():
        if world == 1 or not _has_master():
            check()
        if on_cuda:
            if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.cuda.device_count():
                raise RuntimeError(
                    "NCCL needs a GPU for each rank; to run on the CPU, set CUDA_VISIBLE_DEVICES=''"
                )
            torch.cuda.set_device(local_rank % torch.cuda.device_count())
        limit = _TIMEOUT
        with contextlib.suppress(TypeError, ValueError):
            limit = _as_timedelta(timeout)
        _join(rank, world, "nccl" if on_cuda else "gloo", limit)
    with collectively([or_world(None)]) as ranks:
        ranks.compare(check())

    if not on_cuda:
        run_megatron_on_cpu()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        virtual_pipeline_model_parallel_size=None if vpp == 1 else vpp,
        context_parallel_size=cp,
        expert_model_parallel_size=ep,
        # Sharding an expert takes an uneven all-gather, which gloo refuses.
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=_as_timedelta(timeout).total_seconds() / 60,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(
        seed + 100 * parallel_state.get_pipeline_model_parallel_rank()
    )
    group = parallel_state.get_data_parallel_group()
    within_replica = (
        parallel_state.get_tensor_model_parallel_group(),
        parallel_state.get_context_parallel_group(),
        parallel_state.get_pipeline_model_parallel_group(),
    )
    return DataParallel(group.rank(), group.size(), group, within_replica)


def _as_timedelta(timeout: timedelta | float) -> timedelta:
    if isinstance(timeout, timedelta):
        return timeout
    check_positive("timeout", timeout)
    return timedelta(seconds=timeout)


def _check_layout(world: int, *, tp: int, pp: int, cp: int, ep: int, vpp: int | None) -> Settings:
    sizes = {"tp": tp, "pp": pp, "cp": cp, "ep": ep, "vpp": 1 if vpp is None else vpp}
    for name, size in sizes.items():
        check_int(name, size)
    if sizes["vpp"] > 1 and pp == 1:
        raise ValueError(f"vpp={vpp} needs pp of at least 2")
    for names, size in (("tp x pp x cp", tp * pp * cp), ("ep x pp", ep * pp)):
        if world % size:
            raise ValueError(f"{names} = {size} does not divide the world size of {world}")
    return sizes


def _has_master() -> bool:
    return {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()


def _launcher_ranks() -> tuple[int, int, int]:
    for rank, world, local_rank in _LAUNCHERS:
        if rank in os.environ and world in os.environ:
            return (
                int(os.environ[rank]),
                int(os.environ[world]),
                int(os.environ.get(local_rank, os.environ[rank])),
            )
    return 0, 1, 0


def _join(rank: int, world: int, backend: str, timeout: timedelta) -> None:
    if world > 1 and not _has_master():
        raise RuntimeError(
            "set MASTER_ADDR to the host of rank 0, and MASTER_PORT to a free port on it"
        )
    one_machine = world == 1 or os.environ["MASTER_ADDR"] in ("127.0.0.1", "localhost")
    if backend == "gloo" and one_machine and os.path.exists("/sys/class/net/lo"):
        # A one-machine job need not listen on the network.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = dist.HashStore() if world == 1 else None
    dist.init_process_group(backend, rank=rank, world_size=world, timeout=timeout, store=store)
    atexit.register(_leave)


def _leave() -> None:
    """After an uncaught error, NCCL's shutdown would wait for the other ranks, and the launcher
    would see no death.
    """
    crashed = hasattr(sys, "last_value")
    if dist.is_initialized() and not crashed:
        dist.destroy_process_group()
