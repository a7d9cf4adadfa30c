"""Runs a function on fresh ranks with real process groups. They have imported Megatron beforehand."""

import collections
import importlib
import multiprocessing
import multiprocessing.connection
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

_forking = multiprocessing.get_context("forkserver")
_forking.set_forkserver_preload(["tests.preload"])
_spawning = multiprocessing.get_context("spawn")
_SPARES = 4
_spares = collections.deque()  # of processes that import ahead of their use, each with its pipe


def _fork(*arguments):
    process = _forking.Process(target=_main, args=arguments)
    process.start()
    return process


def _spawn(*arguments):
    """On a GPU, importing Megatron starts CUDA, which a fork then cannot use."""
    while len(_spares) <= _SPARES:
        receiver, sender = _spawning.Pipe(duplex=False)
        process = _spawning.Process(target=_await_call, args=(receiver,), daemon=True)
        process.start()
        _spares.append((process, sender))
    process, sender = _spares.popleft()
    sender.send(arguments)
    return process


def _await_call(receiver):
    importlib.import_module("tests.preload")
    _main(*receiver.recv())


def _main(rank, size, folder, backend, timeout):
    torch.set_num_threads(1)
    try:
        if backend == "nccl":
            torch.cuda.set_device(rank)
        function, args, kwargs = pickle.loads(Path(folder, "call").read_bytes())
        store = dist.FileStore(f"{folder}/store", size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout))
        Path(folder, f"result{rank}").write_bytes(pickle.dumps(function(*args, **kwargs)))
        dist.barrier()
    except BaseException:
        Path(folder, f"error{time.monotonic_ns()}").write_text(f"rank {rank}: {traceback.format_exc()}")
        raise SystemExit(1) from None


def run_ranks(size, function, *args, timeout=150, backend="gloo", **kwargs):
    """Returns each rank's result. Fails if a rank does, or after `timeout` seconds."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((function, args, kwargs)))
        start, ranks = _spawn if backend == "nccl" else _fork, []
        try:
            for rank in range(size):
                ranks.append(start(rank, size, folder, backend, timeout))
            deadline = time.monotonic() + timeout
            while (alive := [p.sentinel for p in ranks if p.exitcode is None]) and not any(p.exitcode for p in ranks):
                assert multiprocessing.connection.wait(alive, max(0, deadline - time.monotonic())), "the ranks hung"
            errors = [path.read_text() for path in sorted(Path(folder).glob("error*"))]
            assert not any(p.exitcode for p in ranks), errors[0] if errors else [p.exitcode for p in ranks]
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
                    process.join()
        return [pickle.loads(Path(folder, f"result{rank}").read_bytes()) for rank in range(size)]


def same_error(kind, pattern, call, group=None):
    """Checks that `call` raises one and the same error on every rank of the group, which then still works."""
    import pytest

    with pytest.raises(kind, match=pattern) as caught:
        call()
    messages = [None] * dist.get_world_size(group)
    dist.all_gather_object(messages, str(caught.value), group)
    assert len(set(messages)) == 1, messages
