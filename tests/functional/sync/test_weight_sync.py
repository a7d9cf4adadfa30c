"""Weights on their way between ranks that have only a weight group in common."""

import contextlib
import gc
import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import rlcore
from rlcore.sync import _group, _manifest, _send
from tests import tiny as t
from tests.checks import Checks
from tests.functional.ports import HOST, free_port, shared_port
from tests.functional.weights import NORM, assert_holds, scaled, score, stored_in
from tests.launch import ROOT
from tests.ranks import run_ranks, same_error
from tests.watch import Watch

# Three replicas, each with a model of its own. Rank 0 is the trainer.

syncs = Checks()


def set_up_syncs(folder, moe):
    from megatron.core.process_groups_config import ProcessGroupCollection

    rlcore.init_distributed()
    alone = ProcessGroupCollection.use_mpu_process_groups()
    alone.dp = alone.tp
    model = rlcore.load_pretrained(folder)
    model[0].pg_collection = alone
    return SimpleNamespace(model=model, folder=folder, moe=moe, stored=stored_in(folder), rank=dist.get_rank())


def join(run, timeout=60):
    return rlcore.weight_group(HOST, shared_port(), run.rank, 3, timeout=timeout)


def listening():
    return {own.laddr for own in psutil.Process().net_connections() if own.status == psutil.CONN_LISTEN}


@syncs.add
def the_group_listens_only_on_its_address_and_frees_it(run):
    before, port = listening(), shared_port()
    with mock.patch.dict(os.environ):
        del os.environ["GLOO_SOCKET_IFNAME"]
        for _ in range(2):
            with rlcore.weight_group(HOST, port, run.rank, 3):
                new = listening() - before
                assert {address.ip for address in new} == {HOST}
                assert ((HOST, port) in new) == (run.rank == 0)
                dist.barrier()
            assert listening() <= before
            dist.barrier()


@syncs.add
def mixed_dtypes_arrive_and_can_be_kept(run):
    model = rlcore.load_pretrained(run.folder, dtype=torch.bfloat16)
    model[0].module.pg_collection = run.model[0].pg_collection
    norm = model[0].module.decoder.final_layernorm.weight
    norm.data = run.stored[NORM]
    with join(run) as group:
        if run.rank == 0:
            for version in (7, 8):
                rlcore.send_weights(model, group, version=version, bucket_bytes=39_999)
            return
        with mock.patch("pickle.loads", side_effect=AssertionError):
            first = rlcore.receive_weights(group)
            kept = dict(first)
            second = rlcore.receive_weights(group)
            for _, tensor in second:
                tensor.zero_()
    assert (first.version, second.version) == (7, 8)
    wanted = {name: x if name == NORM else x.bfloat16() for name, x in run.stored.items()}
    torch.testing.assert_close(kept, wanted, atol=0, rtol=0)
    with pytest.raises(RuntimeError, match="only once"):
        iter(first)


class Peak(Watch):
    def __init__(self, expected):
        super().__init__()
        self.expected, self.most = expected, 0

    def __torch_dispatch__(self, *args, **kwargs):
        result = super().__torch_dispatch__(*args, **kwargs)
        deadline = time.monotonic() + 1
        while self.most <= self.expected < self.live_bytes() and time.monotonic() < deadline:
            time.sleep(0.01)  # gloo's thread lets go of a buffer just after the wait for it ends
        self.most = max(self.most, self.live_bytes())
        return result


@syncs.add
def both_sides_hold_two_buckets(run):
    model, bucket, weights = rlcore.load_pretrained(run.moe), 40_000, stored_in(run.moe)
    model[0].pg_collection = run.model[0].pg_collection
    assert sum(x.nbytes for x in weights.values()) > 8 * bucket
    query = weights["model.layers.0.self_attn.q_proj.weight"].nbytes  # copied out of the fused matrix
    with join(run) as group, Peak(2 * bucket + (0 if run.rank else 2 * query)) as peak:
        if run.rank == 0:
            rlcore.send_weights(model, group, version=1, bucket_bytes=bucket)
        else:
            assert {name for name, _tensor in rlcore.receive_weights(group)} == weights.keys()
    assert bucket < peak.most <= peak.expected, peak.most


@syncs.each(["break", "close", "abandon", "refuse"])
def a_receiver_that_stops_holds_nobody_up(run, how):
    with join(run) as group:
        if run.rank == 0:
            with pytest.raises(RuntimeError, match="member 1 of the weight group refused version 1"):
                rlcore.send_weights(run.model, group, version=1, bucket_bytes=5000)
            rlcore.send_weights(run.model, group, version=2)
            return
        stream = rlcore.receive_weights(group)
        if run.rank == 2:
            t.assert_matches(dict(stream), run.stored, 0)
        elif how == "break":
            for _ in zip(range(5), stream):
                pass
        elif how == "close":
            stream.close()
        elif how == "refuse":
            stream.shapes.pop(NORM)
            with pytest.raises(ValueError, match=f"lack 1 .*{NORM}"):
                rlcore.load_weights(run.model, stream)
        rlcore.load_weights(run.model, scaled(run.stored, 0))
        rlcore.load_weights(run.model, rlcore.receive_weights(group))
        assert_holds(run.model, run.stored)


@syncs.add
def a_silent_receiver_costs_only_the_timeout(run):
    with join(run, timeout=2) as group:
        if run.rank != 1:
            with pytest.raises(RuntimeError, match="did not answer in 2 s"):
                dict(rlcore.receive_weights(group)) if run.rank else rlcore.send_weights(run.model, group, version=1)
        dist.barrier()


@syncs.add
def a_sender_that_fails_midway_leaves_receivers_half_loaded(run):
    def assemble(view, planned, **options):
        if NORM in planned.bucket.names:
            raise RuntimeError("out of memory")
        return real(view, planned, **options)

    real, began = _send.assemble, time.monotonic()
    with join(run) as group:
        if run.rank == 0:
            with mock.patch.object(_send, "assemble", assemble), pytest.raises(RuntimeError, match="out of memory"):
                rlcore.send_weights(run.model, group, version=1, bucket_bytes=1)
            return
        with pytest.raises(RuntimeError, match="the sender or another receiver has gone"):
            rlcore.load_weights(run.model, rlcore.receive_weights(group))
    assert time.monotonic() - began < 60
    with pytest.raises(RuntimeError, match="half loaded"):
        score(run.model)
    rlcore.load_weights(run.model, run.stored)


MANIFESTS = {
    "not_json": b"\x80\x04.",
    "negative": [1, 8, [[-1]], [["torch.float32", ["a"], [0]]]],
    "huge": [1, 8, [[1 << 40, 1 << 40]], [["torch.float32", ["a"], [0]]]],
    "overfull": [1, 8, [[2]], [["torch.float32", ["a", "b"], [0, 0]]]],
    "dtype": [1, 8, [[2]], [["torch.load", ["a"], [0]]]],
    "twice": [1, 16, [[2]], [["torch.float32", ["a", "a"], [0, 0]]]],
    "header": None,
}


@syncs.each(MANIFESTS)
def a_damaged_manifest_is_refused(run, kind):
    content = MANIFESTS[kind]
    with join(run) as group:
        if run.rank:
            with pytest.raises(ValueError, match="is damaged" if content else "not the header"):
                rlcore.receive_weights(group)
        elif content is None:
            group.wait(group.start_broadcast(torch.tensor([_manifest._MAGIC, 1, 1 << 50])).work)
        else:
            _manifest.send_manifest(group, content if isinstance(content, bytes) else json.dumps(content).encode())
        dist.barrier()


@syncs.add
def members_that_disagree_are_refused(run):
    port, before = shared_port(), listening()
    if run.rank < 2:
        with pytest.raises(ValueError, match=r"has size=\d and device=cpu, but member"):
            rlcore.weight_group(HOST, port, run.rank, 2 + run.rank)
    assert listening() <= before


@syncs.each(["whole", "distributed", "overlapped"])
def master_weights_do_not_undo_a_load(run, kind):
    model = rlcore.load_pretrained(run.folder, dtype=torch.bfloat16)
    model = rlcore.wrap_ddp(model, t.ddp_config(kind != "whole", kind == "overlapped"))
    optimizer = t.make_optimizer(model, lr=0.0)
    new = {name: (2 * x).bfloat16() for name, x in run.stored.items()}
    t.train_step(model, optimizer, t.make_batch([8]))
    same_error(ValueError, "master weights; pass", lambda: rlcore.load_weights(model, new))
    rlcore.load_weights(model, new, optimizer=optimizer)
    t.train_step(model, optimizer, t.make_batch([8]))
    assert_holds(model, new)


@syncs.add
def an_engine_drops_the_pages_of_old_weights(run):
    prompt, new = list(range(40)), scaled(run.stored, 1.5)
    engine = rlcore.MegatronGeneration(run.model, max_new_tokens=3, greedy=True, reuse_prefixes=True)
    engine.submit([prompt])
    engine.step()
    engine.step()
    rlcore.load_weights(run.model, new)
    (rollout,) = engine.step()
    fresh = rlcore.MegatronGeneration(run.model, max_new_tokens=1, greedy=True)
    (wanted,) = fresh.generate([prompt + list(rollout.token_ids[:2])])
    assert float(rollout.logprobs[2]) == pytest.approx(float(wanted.logprobs[0]), abs=1e-5)
    rlcore.load_weights(run.model, run.stored)


RECEIVER = """
import sys, torch, rlcore
stream = rlcore.receive_weights(rlcore.weight_group("127.0.0.1", int(sys.argv[1]), 1, 2, timeout=100))
torch.save(dict(stream), sys.argv[2])
assert stream.version == 3 and not torch.distributed.is_initialized()
assert not {"megatron", "transformers"} & sys.modules.keys()
"""


@syncs.add
def a_receiver_needs_neither_megatron_nor_a_default_group(run):
    if run.rank == 0:
        port, path = free_port(), Path(run.folder).with_name("received.pt")
        with subprocess.Popen([sys.executable, "-c", RECEIVER, str(port), path], cwd=ROOT) as receiver:
            rlcore.send_weights(run.model, rlcore.weight_group(HOST, port, 0, 2, timeout=100), version=3)
        assert receiver.returncode == 0
        t.assert_matches(torch.load(path), run.stored, 0)


DYING_RECEIVER = """
import os, sys, rlcore
for _ in rlcore.receive_weights(rlcore.weight_group("127.0.0.1", int(sys.argv[1]), 1, 2, timeout=100)):
    os.kill(os.getpid(), 9)
"""


@syncs.add
def the_trainer_rejoins_on_its_port_while_it_handles_the_error(run):
    port = shared_port()
    if run.rank == 1:
        dist.recv(torch.zeros(1), 0)
        with rlcore.weight_group(HOST, port, 1, 2, timeout=100) as group:
            t.assert_matches(dict(rlcore.receive_weights(group)), run.stored, 0)
    if run.rank:
        return
    before = listening()
    gc.disable()
    with subprocess.Popen([sys.executable, "-c", DYING_RECEIVER, str(port)], cwd=ROOT):
        group = rlcore.weight_group(HOST, port, 0, 2, timeout=100)
        with pytest.raises(RuntimeError, match="a receiver has gone") as _held:
            rlcore.send_weights(run.model, group, version=1, bucket_bytes=5000)
    assert listening() <= before
    dist.send(torch.zeros(1), 1)
    with rlcore.weight_group(HOST, port, 0, 2, timeout=100) as group:
        rlcore.send_weights(run.model, group, version=2)
    gc.enable()


@pytest.fixture(scope="module")
def synced(tiny):
    return syncs.run(3, set_up_syncs, tiny("llama"), tiny("qwen3_moe", num_experts=24))


@pytest.mark.parametrize("check", syncs)
def test_sync(synced, check):
    synced.assert_passed(check)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rank": 2}, "rank must be below"),
        ({"size": 1}, "size must be at least 2"),
        ({"port": 70000}, "port must be at most"),
        ({"timeout": 0}, "timeout must be"),
        ({"device": "meta"}, "device must be"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        rlcore.weight_group(**{"host": HOST, "port": free_port(), "rank": 0, "size": 2} | arguments)


def test_a_member_that_never_joins_costs_the_timeout_and_frees_the_port():
    port = free_port()
    with pytest.raises(RuntimeError, match="not all 2 members joined") as _held:
        rlcore.weight_group(HOST, port, 0, 2, timeout=0.3, device="cpu")
    socket.create_server((HOST, port)).close()


@pytest.mark.parametrize("before", [{}, {"TORCH_NCCL_BLOCKING_WAIT": "0"}])
@pytest.mark.parametrize("fails", [False, True])
def test_only_the_weight_groups_nccl_is_built_without_a_watchdog(before, fails):
    """torch reads the variable in the constructor, which a mock stands for."""

    def build(*_):
        seen.update(os.environ)
        if fails:
            raise RuntimeError("no GPU")

    seen = {}
    with (
        mock.patch.dict(os.environ, before, clear=True),
        mock.patch.object(dist, "ProcessGroupNCCL", mock.Mock(side_effect=build), create=True),
    ):
        with pytest.raises(RuntimeError, match="no GPU") if fails else contextlib.nullcontext():
            _group._nccl(None, 0, 2, timedelta(seconds=1))
        assert dict(os.environ) == before
    assert seen == {"TORCH_NCCL_BLOCKING_WAIT": "1"}


def _one_job(folder, port, layout, sends):
    rlcore.init_distributed(**layout)
    model, rank = rlcore.load_pretrained(folder), dist.get_rank()
    if sends:
        rlcore.load_weights(model, scaled(stored_in(folder), 2))
        group = None if rank else rlcore.weight_group(HOST, port, 0, 3, timeout=120)
        rlcore.send_weights(model, group, version=1, bucket_bytes=5000)
        dist.barrier()
        with mock.patch.object(_send, "assemble", _dying_after(5, _send.assemble)):
            rlcore.send_weights(model, group, version=2, bucket_bytes=5000)
        return
    group = rlcore.weight_group(HOST, port, 1 + rank, 3, timeout=120)
    rlcore.load_weights(model, rlcore.receive_weights(group))
    assert_holds(model, scaled(stored_in(folder), 2))
    same_error(RuntimeError, "has gone", lambda: rlcore.load_weights(model, rlcore.receive_weights(group)))
    same_error(RuntimeError, "half loaded", lambda: score(model))


def _dying_after(count, function):
    calls = iter(range(count))
    return lambda *args, **kwargs: os._exit(9) if next(calls, None) is None else function(*args, **kwargs)


@pytest.mark.slow
def test_a_job_on_another_layout_takes_an_update_and_outlives_the_sender(tiny):
    folder, port = tiny("qwen3_moe"), free_port()
    with ThreadPoolExecutor() as pool:
        trainer = pool.submit(run_ranks, 2, _one_job, folder, port, {"tp": 2}, True)
        run_ranks(2, _one_job, folder, port, {"pp": 2}, False)
    with pytest.raises(AssertionError, match="9"):
        trainer.result()
