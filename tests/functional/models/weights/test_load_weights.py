"""`load_weights` and what feeds it, on four ranks. The model is a tied MoE."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rlcore
from rlcore.models.weights import _listing, _naming
from tests import tiny as t
from tests.checks import Checks
from tests.functional.ports import HOST, shared_port
from tests.functional.weights import EMBEDDING, NORM, assert_holds, in_memory, scaled, score, stored_in
from tests.ranks import same_error
from tests.watch import GpuRules, Watch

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
        if bucket_bytes == 1:  # a receiver that waits for all of a layer's experts holds no other layer's
            layers = [name.split(".")[2] for name in received.result() if ".experts." in name]
            assert [layer for layer, _ in itertools.groupby(layers)] == ["2", "3"], layers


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
