"""Transport of long lists of Python data in bounded messages."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from .._checks import check_int
from .._distributed import Group, RankPair, collectively, or_world
from .._entry import entry_point
from ._serial import read_items, write_items
from ._stream import CONTROL_BYTES, Move, Reader, Writer

DEFAULT_MAX_BYTES = 16 << 20


@entry_point
def broadcast_rollouts(
    rollouts: Sequence[Any] | None,
    src_rank: int = 0,
    group: Group = None,
    *,
    max_bytes: int = DEFAULT_MAX_BYTES,
) -> list[Any]:
    """`dist.broadcast_object_list` for a list of any length, with no payload message over
    `max_bytes`.

    `src_rank` is a global rank, `group` defaults to the world, and receivers pass None. Tensors and
    arrays are sent without a pickled copy. The source gets its own objects back.
    """
    group = or_world(group)
    check_rollouts = functools.partial(_check_list, "rollouts", rollouts)
    max_bytes = _agree_on_transfer("broadcast_rollouts", check_rollouts, src_rank, group, max_bytes)
    return broadcast_items(rollouts, src_rank, group, max_bytes)


@entry_point
def scatter_rollouts(
    parts: Sequence[Sequence[Any]] | None,
    src_rank: int = 0,
    group: Group = None,
    *,
    max_bytes: int = DEFAULT_MAX_BYTES,
) -> list[Any]:
    """`dist.scatter_object_list`: the group's i-th rank receives the list `parts[i]`.

    Else as `broadcast_rollouts`.
    """
    group = or_world(group)
    ranks = dist.get_process_group_ranks(group)

    def check_parts() -> None:
        _check_list("parts", parts)
        assert parts is not None
        if len(parts) != len(ranks):
            raise ValueError(f"parts has {len(parts)} lists for {len(ranks)} ranks")
        for index, part in enumerate(parts):
            _check_list(f"parts[{index}]", part)

    max_bytes = _agree_on_transfer("scatter_rollouts", check_parts, src_rank, group, max_bytes)
    if dist.get_rank() != src_rank:
        return _receive(functools.partial(dist.recv, src=src_rank, group=group), group, max_bytes)
    assert parts is not None
    links = [
        (part, functools.partial(dist.send, dst=rank, group=group))
        for part, rank in zip(parts, ranks)
    ]
    own, _ = links.pop(group.rank())
    _send(links, group, max_bytes)
    return list(own)


def broadcast_items(
    items: Sequence[Any] | None, src_rank: int, group: Group, max_bytes: int = DEFAULT_MAX_BYTES
) -> list[Any]:
    """The broadcast itself, once the ranks have agreed on its arguments."""
    move = functools.partial(dist.broadcast, src=src_rank, group=group)
    if dist.get_rank() != src_rank:
        return _receive(move, group, max_bytes)
    assert items is not None
    if group.size() > 1:
        _send([(items, move)], group, max_bytes)
    return list(items)


def _check_list(name: str, value: object) -> None:
    if value is None:
        raise ValueError(f"the source passed None as {name}")
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a list, not {type(value).__name__}")


def _agree_on_transfer(
    call: str, check_data: Callable[[], None], src_rank: int, group: Group, max_bytes: int
) -> int:
    """Returns the smallest of the ranks' message budgets."""
    members = dist.get_process_group_ranks(group)
    with collectively([group]) as ranks:
        check_int("src_rank", src_rank, 0)
        check_int("max_bytes", max_bytes, CONTROL_BYTES)
        if src_rank not in members:
            raise ValueError(f"src_rank {src_rank} is not among the group's global ranks {members}")
        if dist.get_rank() == src_rank:
            check_data()
        ranks.compare({"call": call, "src_rank": int(src_rank)}, rule=_same_transfer)
        budgets = ranks.gather(int(max_bytes))
    return min(budgets)


def _same_transfer(pair: RankPair) -> str | None:
    if pair.first == pair.value:
        return None
    how = "make different calls" if pair.name == "call" else f"disagree on {pair.name}"
    return f"ranks {pair.first_rank} and {pair.rank} {how}: {pair.first} and {pair.value}"


def _send(links: Sequence[tuple[Sequence[Any], Move]], group: Group, max_bytes: int) -> None:
    with collectively([group]):
        failure = None
        for items, move in links:
            stream = Writer(move, group, max_bytes)
            try:
                if failure is None:
                    write_items(items, stream)
            except Exception as error:
                failure = error
            stream.close()
        if failure is not None:
            raise failure


def _receive(move: Move, group: Group, max_bytes: int) -> list[Any]:
    with collectively([group]):
        stream = Reader(move, group, max_bytes)
        try:
            return read_items(stream)
        except Exception:
            if stream.ended:  # the source failed, and its error is the one that all ranks raise
                return []
            raise
        finally:
            stream.close()
