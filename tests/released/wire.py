"""A weight group of two in which one member is another release's, written with torch.distributed alone."""

import json
import math
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

import rlcore
from tests.released.samples import MODELS

HOST, TIMEOUT = "127.0.0.1", timedelta(seconds=20)
# The model's dtype and the options of `send_weights`. The first takes several buckets.
UPDATES = [
    (torch.float32, {"version": 3, "bucket_bytes": 1024}),
    (torch.bfloat16, {"version": 4, "bucket_bytes": 1 << 20, "stack_experts": True}),
]


class BareMember:
    """`seen` gets what the other member has put into the store, and the result of each collective."""

    def __init__(self, port, rank):
        if rank == 0:
            listening = socket.create_server((HOST, port)).detach()
            options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listening}
            store = dist.TCPStore(HOST, port, timeout=TIMEOUT, **options)
        else:
            store = dist.TCPStore(HOST, port, timeout=TIMEOUT)
        assert store.add(f"taken/{rank}", 1) == 1
        store.set(f"settings/{rank}", "size=2 and device=cpu")
        self.seen = [["store", key, store.get(key).decode()] for key in (f"settings/{1 - rank}", f"taken/{1 - rank}")]
        gloo = dist.ProcessGroupGloo._Options()
        gloo._devices, gloo._timeout = [dist.ProcessGroupGloo.create_device(hostname=HOST)], TIMEOUT
        self.rank, self.backend = rank, dist.ProcessGroupGloo(store, rank, 2, gloo)
        self.exchange_flags()

    def exchange_flags(self, stopped=False):
        flags = torch.zeros(2, dtype=torch.int32)
        flags[self.rank] = stopped
        self.backend.allreduce([flags]).wait()
        self.seen.append(["allreduce", flags.tolist()])

    def broadcast(self, data):
        """Sends the bytes, or receives as many."""
        data = bytearray(data)
        self.backend.broadcast([torch.frombuffer(data, dtype=torch.uint8)]).wait()
        self.seen.append(["broadcast", data.hex()])
        return data

    def receive_update(self, stopped=False):
        """Returns the messages, in hex."""
        first = len(self.seen)
        length = int.from_bytes(self.broadcast(bytes(24))[16:], "little")
        _version, _bucket_bytes, shapes, buckets = json.loads(self.broadcast(bytes(length)))
        for dtype, _names, indices in buckets:
            itemsize = getattr(torch, dtype.removeprefix("torch.")).itemsize
            self.broadcast(bytes(itemsize * sum(math.prod(shapes[index]) for index in indices)))
        self.exchange_flags(stopped)
        return [message for _, message in self.seen[first:-1]]

    def send_update(self, messages):
        for message in messages:
            self.broadcast(bytes.fromhex(message))
        self.exchange_flags()


def meet(rank, act, act_bare):
    """Runs `act(group)` as member `rank`, and `act_bare(member)` as the other. Returns both results."""
    with socket.create_server((HOST, 0)) as server:
        port = server.getsockname()[1]
    with ThreadPoolExecutor(1) as pool:
        bare = pool.submit(lambda: act_bare(BareMember(port, 1 - rank)))
        with rlcore.weight_group(HOST, port, rank, 2, timeout=TIMEOUT, device="cpu") as group:
            return act(group), bare.result()


def load_model(dtype):
    return rlcore.load_pretrained(MODELS / "qwen3_moe", dtype=dtype)


def record_updates():
    """What a bare receiver sees of `send_weights`."""

    def send(group):
        for dtype, options in UPDATES:
            rlcore.send_weights(load_model(dtype), group, **options)

    def receive(member):
        joining = list(member.seen)
        updates = {f"version {options['version']}": member.receive_update() for _, options in UPDATES}
        return {"joining": joining, **updates, "last": member.seen[-1]}

    return meet(0, send, receive)[1]
