"""A process group between jobs. torch's registry never learns of it, so each job's own world stays
as it is.
"""

from __future__ import annotations

import contextlib
import ipaddress
import itertools
import os
import socket
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._checks import check_choice, check_int, check_positive, check_type
from .._distributed import in_cpu_mode, own_device
from .._entry import entry_point
from .._memory import as_bytes


class InFlight(NamedTuple):
    """A broadcast that has started. It keeps its data alive."""

    data: Tensor
    work: int  # what `WeightGroup.wait` knows it by


def bytes_in(queue: Iterable[InFlight]) -> int:
    return sum(data.nbytes for data, _ in queue)


class WeightGroup:
    """What `weight_group` returns. After a transfer has failed in it, it is closed."""

    def __init__(self, backend: Any, device: torch.device, timeout: timedelta) -> None:
        self.rank: int = backend.rank()
        self.size: int = backend.size()
        self.device = device
        self.stream: Any = None  # the update that this member is in the middle of
        self._backend, self._timeout = backend, timeout
        # torch's works hold the sockets too. If a caller had one, `close` could not free them.
        self._works: dict[int, Any] = {}
        self._tickets = itertools.count()

    def close(self) -> None:
        """Frees the port, and ends the connections."""
        backend, self._backend, self.stream = self._backend, None, None
        if backend is not None and self.device.type == "cuda":
            backend.abort()
        self._works.clear()

    def __enter__(self) -> WeightGroup:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def check_open(self) -> None:
        if self._backend is None:
            raise RuntimeError(
                "the weight group is closed; every member must call weight_group again"
            )

    def start_broadcast(self, data: Tensor) -> InFlight:
        """From member 0, in place."""
        return InFlight(data, self._start("broadcast", as_bytes(data)))

    def _start(self, collective: str, data: Tensor) -> int:
        self.check_open()
        ticket = next(self._tickets)
        with self._closing_on_failure():
            self._works[ticket] = getattr(self._backend, collective)([data])
        return ticket

    def wait(self, work: int) -> None:
        self.check_open()
        limit = [self._timeout] if self.device.type == "cuda" else []  # gloo has it already
        with self._closing_on_failure():
            self._works.pop(work).wait(*limit)

    def members_with(self, flag: bool) -> list[int]:
        """Every member calls it, and learns which of them passed true."""
        flags = torch.zeros(self.size, dtype=torch.int32, device=self.device)
        flags[self.rank] = flag
        self.wait(self._start("allreduce", flags))
        return [rank for rank, value in enumerate(flags.tolist()) if value]

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.close()
            other = "a receiver" if self.rank == 0 else "the sender or another receiver"
            seconds = self._timeout.total_seconds()
            raise RuntimeError(
                f"weight sync failed: {other} has gone, or did not answer in {seconds:g} s. "
                f"Every member must call weight_group again. ({error})"
            ) from error


@entry_point
def weight_group(
    host: str,
    port: int,
    rank: int,
    size: int,
    *,
    timeout: timedelta | float = 300,
    device: torch.device | str | None = None,
) -> WeightGroup:
    """Joins the trainer's first rank, as member 0, and `size - 1` receivers.

    It needs no default process group.

    Member 0 listens on `host`, and each of the others on its own address on the way there.
    `timeout`, in seconds if a number, bounds the joining and each later wait. `device` is where
    buckets arrive: by default this process's GPU, through NCCL, or else the CPU, through gloo.
    Members are not authenticated.
    """
    check_type("host", host, str)
    check_int("port", port)
    check_int("size", size, 2)
    check_int("rank", rank, 0)
    if port > 65535:
        raise ValueError(f"port must be at most 65535, not {port}")
    if rank >= size:
        raise ValueError(f"rank must be below size={size}, not {rank}")
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    check_positive("timeout", seconds)
    limit = timedelta(seconds=seconds)
    if device is None:
        device = "cuda" if torch.cuda.is_available() and not in_cpu_mode() else "cpu"
    device = torch.device(device)
    check_choice("device", device.type, ("cpu", "cuda"))
    device = own_device(device.type) if device.index is None else device
    if not dist.is_available():
        raise RuntimeError("weight_group needs torch.distributed, which this build of torch lacks")

    port, rank, size = int(port), int(rank), int(size)
    family, address = _resolve(host, port)
    try:
        store = _open_store(family, address, port, rank, limit)
        _check_members(store, rank, size, device)
        if device.type == "cuda":
            backend = _nccl(store, rank, size, limit)
        else:
            backend = _gloo(
                store,
                rank,
                size,
                limit,
                address if rank == 0 else _address_towards(family, address, port),
            )
    except RuntimeError as error:
        raise RuntimeError(
            f"not all {size} members joined at {host}:{port} within {seconds:g} s ({error})"
        ) from None
    group = WeightGroup(backend, device, limit)
    group.members_with(False)  # NCCL connects at the first collective
    return group


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, str]:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except OSError as error:
        raise ValueError(f"host {host!r} has no address: {error}") from error
    family, *_, (address, *_) = min(found)  # so that all members choose alike, IPv4 first
    if ipaddress.ip_address(address).is_unspecified:
        raise ValueError(f"host must be one address of member 0, not {host!r}")
    return family, str(address)


def _address_towards(family: socket.AddressFamily, address: str, port: int) -> str:
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, port))  # only looks up the route
        return probe.getsockname()[0]


def _open_store(
    family: socket.AddressFamily, address: str, port: int, rank: int, timeout: timedelta
) -> Any:
    if rank:
        return dist.TCPStore(address, port, timeout=timeout)
    # Left to itself, the store would listen on every interface.
    descriptor = socket.create_server((address, port), family=family).detach()
    return dist.TCPStore(
        address,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=descriptor,
    )


def _check_members(store: Any, rank: int, size: int, device: torch.device) -> None:
    """Member 0 compares itself with each of the others."""
    own = f"size={size} and device={device.type}"
    if store.add(f"taken/{rank}", 1) > 1:
        raise ValueError(f"the weight group already has a member {rank}")
    theirs = {0: store.get("settings/0")} if rank else {}  # before member 0 can refuse and leave
    store.set(f"settings/{rank}", own)
    others = [0] if rank else range(1, size)
    for member in others:
        settings = (theirs.get(member) or store.get(f"settings/{member}")).decode(errors="replace")
        if settings != own:
            raise ValueError(
                f"member {rank} of the weight group has {own}, but member {member} has {settings}"
            )


def _gloo(store: Any, rank: int, size: int, timeout: timedelta, address: str) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    # Left to itself, gloo would choose an interface by the host's name.
    options._devices = [gloo.create_device(hostname=address)]
    options._timeout = timeout
    options._threads = 1  # buckets that are queued travel in turn
    return gloo(store, rank, size, options)


def _nccl(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    # When a peer fails or is late, a group's watchdog sets a flag for the whole process, in any
    # mode of error handling. The default group's monitor then ends the process, minutes later.
    # A group with blocking waits has no watchdog: its `wait` aborts it and raises. It reads the
    # variable only here, so the job's other groups keep theirs.
    variable = "TORCH_NCCL_BLOCKING_WAIT"
    before = os.environ.get(variable)
    os.environ[variable] = "1"
    try:
        return dist.ProcessGroupNCCL(store, rank, size, options)
    finally:
        del os.environ[variable]
        os.environ.update({} if before is None else {variable: before})
