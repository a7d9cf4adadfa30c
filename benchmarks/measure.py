"""Times contenders in turns, and measures their peak memory and collectives."""

from __future__ import annotations

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

MIB = 2**20
Row = dict[str, Any]


@dataclass
class Contender:
    run: Callable[[], object]
    outputs: int = 0  # bytes of results, such as gradients, that any method has to allocate
    reset: Callable[[], object] = lambda: None  # before each run, untimed


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def _settle() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _collectives() -> int:
    if not dist.is_initialized():
        return 0
    return sum(group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map)


def _run_once(contender: Contender, on_host: bool, trim: bool) -> tuple[float, int, int]:
    """Seconds, peak bytes above the start, and collectives. With `trim`, pools are emptied first so that they count."""
    contender.reset()
    gc.collect()
    if trim:
        ctypes.CDLL(None).malloc_trim(0)
        torch.cuda.empty_cache()
    if on_host:
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    else:
        torch.cuda.reset_peak_memory_stats()
    before = resident("VmRSS") if on_host else torch.cuda.memory_reserved()
    _settle()
    if dist.is_initialized():
        dist.barrier()
    collectives, began = _collectives(), time.perf_counter()
    result = contender.run()
    _settle()
    seconds = time.perf_counter() - began
    peak = (resident("VmHWM") if on_host else torch.cuda.max_memory_reserved()) - before
    del result
    return seconds, peak, _collectives() - collectives


def compare(
    case: str,
    contenders: dict[str, Contender],
    rounds: int,
    *,
    warm: bool = True,
    on_host: bool = False,
) -> list[Row]:
    """One row per contender. `ratio` is the median of its time over the first's in the same round.

    That cancels a machine's drift between rounds. Memory is the first round's.
    """
    on_host = on_host or device().type == "cpu"
    if warm:
        for contender in contenders.values():
            contender.reset()
            contender.run()
    runs: dict[str, list[tuple[float, int, int]]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name, contender in contenders.items():
            runs[name].append(_run_once(contender, on_host, trim=turn == 0))
    rows: list[Row] = []
    first_times = [1e3 * seconds for seconds, _, _ in next(iter(runs.values()))]
    for name, results in runs.items():
        times = [1e3 * seconds for seconds, _, _ in results]
        median = statistics.median(times)
        _, peak, collectives = results[0]
        row = {
            "case": case,
            "contender": name,
            "ms": median,
            "min_ms": min(times),
            "max_ms": max(times),
            "ratio": statistics.median(own / first for own, first in zip(times, first_times)),
            "extra_mib": max(0, peak - contenders[name].outputs) / MIB,
            "collectives": collectives,
            "rounds": rounds,
        }
        rows.append(row)
    return rows
