"""Broadcasting rollouts to a second rank. Memory is the larger rank's peak, beyond the rollouts themselves."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import rlcore

from .measure import Contender, Row, compare, resident


def tensor_rollouts() -> list[Any]:
    def rollout(index: int) -> dict[str, Any]:
        return {"ids": torch.full((65536,), index), "logprobs": torch.full((131072,), -0.5)}

    return list(map(rollout, range(1024)))


def small_rollouts() -> list[Any]:
    def rollout(index: int) -> dict[str, Any]:
        tokens = list(range(index % 900, index % 900 + 32))
        return {"id": index, "tokens": tokens, "reward": index / 7, "text": f"answer {index}"}

    return list(map(rollout, range(100_000)))


def case(title: str, make: Callable[[], list[Any]]) -> list[Row]:
    sending = dist.get_rank() == 0
    rollouts = make() if sending else None
    (count,) = rlcore.broadcast_rollouts([len(rollouts)] if sending else None)

    def baseline() -> list[Any]:
        whole = [rollouts]  # one pickle of the whole list, which is its fastest use
        dist.broadcast_object_list(whole, 0)
        return whole[0]

    runs = {"rlcore": lambda: rlcore.broadcast_rollouts(rollouts), "broadcast_object_list": baseline}
    ctypes.CDLL(None).malloc_trim(0)
    before = resident("VmRSS")
    received = runs["rlcore"]()
    assert len(received) == count
    ctypes.CDLL(None).malloc_trim(0)
    size = 0 if sending else resident("VmRSS") - before
    del received
    contenders = {name: Contender(run, size) for name, run in runs.items()}
    rows = compare(title, contenders, 5, warm=False, on_host=True)
    both: list[Any] = [None, None]
    dist.all_gather_object(both, rows)
    for row, *by_rank in zip(rows, *both):
        row["extra_mib"] = max(each["extra_mib"] for each in by_rank)
    return rows


def run() -> list[Row]:
    return case("100,000 small rollouts", small_rollouts) + case("1 GiB of tensors", tensor_rollouts)
