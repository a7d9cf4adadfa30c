"""`load_weights`, and weights on their way between ranks that have only a weight group in common."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import rlcore
from rlcore.models import _listing, _manifest, _naming, _sync
from tests import tiny as t
from tests.checks import Checks
from tests.functional.ports import HOST, free_port, shared_port
from tests.functional.weights import EMBEDDING, NORM, assert_holds, in_memory, scaled, score, stored_in
from tests.launch import ROOT
from tests.ranks import run_ranks, same_error
from tests.watch import GpuRules, Watch

# Loading and exporting, on four ranks. The model is a tied MoE.

loads = Checks()


def set_up_loads(folder, layout, overrides):
    rlcore.init_distributed(**layout)
    model = rlcore.load_pretrained(folder, **overrides)
    return SimpleNamespace(model=model, folder=folder, stored=stored_in(folder), rank=dist.get_rank())


@loads.add
def stacked_names_are_those_of_transformers(run):
    with GpuRules():
        exported = dict(rlcore.export_weights(run.model, stack_experts=True))
    t.assert_matches(exported, in_memory(run.folder), 0)
    assert all(x.untyped_storage().nbytes() == x.nbytes for x in exported.values())


@loads.add
def export_has_fewer_collectives_than_tensors(run):
    weights = rlcore.export_weights(run.model)
    with Watch() as watch:
        count = len(list(weights))
    assert len(watch.collectives) <= 8 < count / 7


@loads.each(["dict", "reversed", "stacked", "with_head", "head_only"])
def any_form_loads(run, form):
    new = scaled(run.stored, 2)
    head = {"lm_head.weight": new[EMBEDDING]}
    given = {
        "dict": new,
        "reversed": reversed(new.items()),
        "stacked": iter(scaled(in_memory(run.folder), 2).items()),
        "with_head": head | new,
        "head_only": head | {name: x.double() for name, x in new.items() if name != EMBEDDING},
    }
    with GpuRules():
        rlcore.load_weights(run.model, given[form])
    assert_holds(run.model, new)
    rlcore.load_weights(run.model, run.stored)


@loads.add
def a_loaded_model_computes_what_transformers_does(run):
    """This also sees the last stage's copy of the embedding, which is not exported."""
    rlcore.load_weights(run.model, scaled(run.stored, 0))
    rlcore.load_weights(run.model, in_memory(run.folder))
    wanted = t.expected(run.folder, t.make_batch([8, 6]))["tokens"]["logprobs"]
    torch.testing.assert_close(score(run.model)["logprobs"].double(), wanted, atol=1e-4, rtol=0)


FAULTS = {
    "missing": (lambda pairs: [pair for pair in pairs if pair[0] != NORM], f"lack 1 of the model's tensors: {NORM}"),
    "unknown": (lambda pairs: [*pairs, ("extra", torch.ones(1))], "no tensor 'extra'"),
    "repeated": (lambda pairs: [*pairs, pairs[0]], "comes twice"),
    "stacked_too": (
        lambda pairs: [*pairs, ("model.layers.3.mlp.experts.down_proj", torch.ones(4, 32, 16))],
        "experts.0.down_proj.weight' comes twice",
    ),
    "misshapen": (lambda pairs: [*pairs[:3], (NORM, torch.ones(1))], r"is \[1\], but the model's is \[32\]"),
    "quantized": (lambda pairs: [*pairs[:3], (NORM, torch.ones(32).char())], "quantized"),
}


@loads.each(FAULTS)
def a_fault_in_one_ranks_list_changes_nothing(run, fault):
    spoil, message = FAULTS[fault]
    pairs = list(scaled(run.stored, 2).items())
    pairs = spoil(pairs) if run.rank == 3 else pairs
    same_error(ValueError, f"rank 3: .*{message}", lambda: rlcore.load_weights(run.model, pairs))
    assert_holds(run.model, run.stored)


@loads.add
def a_half_loaded_model_refuses_until_it_is_whole(run):
    engine = rlcore.MegatronGeneration(run.model, max_new_tokens=1)
    # One rank fails at once, while the others are inside the export's collectives.
    pairs = ((name if run.rank else "extra", x) for name, x in rlcore.export_weights(run.model))
    same_error(ValueError, "rank 0: the model has no tensor 'extra'", lambda: rlcore.load_weights(run.model, pairs))
    same_error(ValueError, "lack", lambda: rlcore.load_weights(run.model, {}))
    for call in (
        lambda: score(run.model),
        lambda: engine.generate([[1, 2]]),
        lambda: rlcore.export_weights(run.model),
        lambda: rlcore.save_pretrained(run.model, Path(run.folder, "never")),
        lambda: rlcore.save_checkpoint(Path(run.folder, "never"), 1, run.model),
        lambda: run.model[0](None, None, None),
    ):
        same_error(RuntimeError, "half loaded", call)
    rlcore.load_weights(run.model, run.stored)
    assert len(engine.generate([[1, 2]])[0].token_ids) == 1


@loads.add
def a_checkpoint_mends_a_half_loaded_model(run):
    folder = Path(run.folder).with_name(f"checkpoint-{shared_port()}")
    rlcore.save_checkpoint(folder, 1, run.model)
    same_error(ValueError, "lack", lambda: rlcore.load_weights(run.model, iter([(NORM, torch.zeros(32))])))
    rlcore.load_checkpoint(folder, run.model)
    assert_holds(run.model, run.stored)


@loads.add
def an_adapter_is_merged_on_export_and_refuses_a_load(run):
    def with_adapter(view):
        for piece in _naming.local_pieces(view):
            yield piece._replace(adapter=lambda shape=piece.shape: torch.ones(shape))

    with mock.patch.object(_listing, "local_pieces", with_adapter):
        assert_holds(run.model, {name: x + 1 for name, x in run.stored.items()})
        same_error(ValueError, "has a LoRA adapter", lambda: rlcore.load_weights(run.model, run.stored))


@loads.add
def a_tied_head_that_differs_is_refused(run):
    weights = run.stored | {"lm_head.weight": run.stored[EMBEDDING] + 1}
    same_error(ValueError, "the two tensors differ", lambda: rlcore.load_weights(run.model, weights))
    rlcore.load_weights(run.model, run.stored)


@loads.each([1, 20_000, None])
def a_sharded_trainer_sends_to_two_receivers(run, bucket_bytes):
    """Ranks 1 and 2 of the trainer also receive, each in a thread."""
    port, stacked = shared_port(), bucket_bytes == 20_000
    group = rlcore.weight_group(HOST, port, run.rank, 3, timeout=60) if run.rank < 3 else None
    with ThreadPoolExecutor() as pool:
        received = pool.submit(lambda: dict(rlcore.receive_weights(group))) if run.rank in (1, 2) else None
        options = {"version": 1, "bucket_bytes": bucket_bytes, "stack_experts": stacked}
        rlcore.send_weights(run.model, None if run.rank else group, **options)
    if received:
        t.assert_matches(received.result(), in_memory(run.folder) if stacked else run.stored, 0)


@loads.add
def the_senders_failure_reaches_every_trainer_rank(run):
    port = shared_port()
    group = rlcore.weight_group(HOST, port, run.rank, 2, timeout=60) if run.rank < 2 else None
    if run.rank == 1:
        group.close()

    def send(version=1):
        rlcore.send_weights(run.model, None if run.rank else group, version=version, bucket_bytes=3000)

    same_error(ValueError, "version is 0 on rank 0, but 1", lambda: send(run.rank))
    same_error(ValueError, "but 0 passed a group", lambda: rlcore.send_weights(run.model, None, version=1))
    same_error(RuntimeError, "rank 0: weight sync failed: a receiver has gone", send)
    same_error(RuntimeError, "rank 0: the weight group is closed", send)
    assert_holds(run.model, run.stored)


LAYOUTS = [
    pytest.param(({"tp": 2, "ep": 2, "pp": 2}, {}), id="tp2-ep2-pp2"),
    pytest.param(({"pp": 2, "vpp": 2, "ep": 2}, {}), id="pp2-vpp2-ep2", marks=pytest.mark.slow),
    pytest.param(({"tp": 2, "cp": 2}, {}), id="tp2-cp2", marks=pytest.mark.slow),
]


@pytest.fixture(scope="module", params=LAYOUTS)
def loaded(request, tiny):
    return loads.run(4, set_up_loads, tiny("qwen3_moe", tie_word_embeddings=True), *request.param)


@pytest.mark.parametrize("check", loads)
def test_loading(loaded, check):
    loaded.assert_passed(check)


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

    real, began = _sync.assemble, time.monotonic()
    with join(run) as group:
        if run.rank == 0:
            with mock.patch.object(_sync, "assemble", assemble), pytest.raises(RuntimeError, match="out of memory"):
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
            group.wait(group.start_broadcast(torch.tensor([_manifest._MAGIC, 1, 1 << 50])))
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


def _one_job(folder, port, layout, sends):
    rlcore.init_distributed(**layout)
    model, rank = rlcore.load_pretrained(folder), dist.get_rank()
    if sends:
        rlcore.load_weights(model, scaled(stored_in(folder), 2))
        group = None if rank else rlcore.weight_group(HOST, port, 0, 3, timeout=120)
        rlcore.send_weights(model, group, version=1, bucket_bytes=5000)
        dist.barrier()
        with mock.patch.object(_sync, "assemble", _dying_after(5, _sync.assemble)):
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
