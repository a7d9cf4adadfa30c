"""Prefixes that are carried across microbatches give what transformers gives row by row."""

import contextlib
import gc
import random
import weakref
from types import FunctionType, SimpleNamespace
from unittest import mock

import pytest
import torch

import rlcore
from rlcore import LogprobsPostProcessor, LossPostProcessor, megatron_forward_backward
from rlcore.train._carried import Joiner
from tests import adapters, trees
from tests import routes as r
from tests import tiny as t
from tests.checks import Checks
from tests.functional.settings import OVERLAP, PER_TOKEN, RECOMPUTE, SELECTIVE, SP
from tests.functional.training import EXAMPLE, compare, start, tokens_seen
from tests.ranks import run_ranks, same_error
from tests.watch import GpuRules, Watch

# name: ranks, family, layout, Megatron settings, DDP settings
QUICK = {
    "one": (1, "llama", {}, {}, {}),
    "delta-net": (1, "qwen3_5_text", {}, {}, {}),
    "pp2-vpp2": (2, "qwen2", {"pp": 2, "vpp": 2}, RECOMPUTE, OVERLAP),
}
WIDE = {
    "windows-sinks-ep2": (2, "gpt_oss", {"ep": 2}, {}, OVERLAP),
    "tp2-sp-cp2": (4, "qwen3", {"tp": 2, "cp": 2}, SP | SELECTIVE, {}),
    "recompute": (1, "qwen3", {}, RECOMPUTE, {}),
    "latent": (1, "deepseek_v3", {}, {}, {}),
    "latent-tp2-sp": (2, "deepseek_v3", {"tp": 2}, SP | RECOMPUTE, {}),
    "window-cp2": (2, "mistral", {"cp": 2}, RECOMPUTE, {}),
    "delta-net-recompute": (1, "qwen3_next", {}, RECOMPUTE, {}),
    "delta-net-tp2-sp-cp2": (4, "qwen3_5_text", {"tp": 2, "cp": 2}, SP, {}),
    "delta-net-pp2-vpp2-ep2": (4, "qwen3_5_moe_text", {"pp": 2, "vpp": 2, "ep": 2}, RECOMPUTE, OVERLAP),
    "tp2": (2, "qwen2", {"tp": 2}, {}, {}),
    "dp2": (2, "llama", {}, PER_TOKEN, OVERLAP),
    "cp3": (3, "llama", {"cp": 3}, PER_TOKEN | RECOMPUTE, {}),
    "pp4": (4, "llama", {"pp": 4}, SELECTIVE, {}),
    "pp2-vpp2-dp2": (4, "qwen2", {"pp": 2, "vpp": 2}, {}, OVERLAP),
    "tp2-pp2-cp2": (8, "qwen3", {"tp": 2, "pp": 2, "cp": 2}, SP | RECOMPUTE, {}),
    "moe-ep2-pp2": (4, "qwen3_moe", {"ep": 2, "pp": 2}, RECOMPUTE, {}),
    "moe-tp2-ep2-pp2": (4, "qwen3_moe", {"tp": 2, "ep": 2, "pp": 2}, {}, {}),
    "moe-cp2-ep4": (4, "qwen3_moe", {"cp": 2, "ep": 4}, RECOMPUTE, OVERLAP),
}


def report_of(model, batch, processor=EXAMPLE, **options):
    return megatron_forward_backward(model, batch, processor, report=True, **options)["report"]


def check_carrying(folder, layout, settings, ddp, cases):
    """Returns the number of cases in which this rank's replica carried."""
    model, carrying = start(folder, layout, ddp, **settings), 0
    rlcore.train._costs._MICROBATCH_ON_CPU = 0  # so that even these short prefixes are worth carrying
    for index, (batch, budget, split, wanted) in enumerate(cases):
        split = split if torch.distributed.get_world_size(model[0].module.pg_collection.dp) == 2 else None
        with GpuRules() if index == 1 else contextlib.nullcontext():
            compare(model, batch, wanted, fused=index % 3 < 2, split=split, max_tokens=budget)
        own = t.take(batch, t.own_rows(len(batch["input_ids"]), split))
        carrying += report_of(model, own, max_tokens=budget).carried_tokens > 0
    return carrying


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in WIDE)])
@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_random_trees_at_random_budgets(tiny, name, backend):
    ranks, family, *settings = (QUICK | WIDE)[name]
    if backend == "nccl" and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    draw, cases = random.Random(name), []
    for index in range(3 if name in WIDE or ranks == 1 else 2):
        batch = [trees.bushy_tree, trees.bushy_tree, trees.random_tree][index % 3](draw.randrange(10**6), rows=12)
        longest = trees.longest(batch)
        budget = draw.randint(longest, longest + 8) if index % 2 else draw.randint(12, max(12, longest - 8))
        cut = [9, 12, 3][index % 3]  # two replicas are unequal, and one may have no rows
        cases.append((batch, budget, [range(cut), range(cut, 12)], t.expected(tiny(family), batch)))
    carrying = run_ranks(ranks, check_carrying, tiny(family), *settings, cases, backend=backend)
    assert max(carrying) >= 2


one_rank = Checks()
SAMPLES = trees.groups(1, 8, 41, 5)  # 40 common positions, and 5 in each row
ONE_ROW = 45


def start_alone(dense, moe, adapter):
    rlcore.init_distributed()

    def load(folder=dense, **settings):
        return rlcore.wrap_ddp(rlcore.load_pretrained(folder, **settings))

    return SimpleNamespace(model=load(), load=load, dense=dense, moe=moe, adapter=adapter)


def assert_as_whole_rows(model, batch, processor, budgets, **options):
    """Against padded rows, which neither trim nor share."""

    def result(**cutting):
        t.zero_gradients(model)
        found = megatron_forward_backward(model, batch, processor, **cutting, **options)
        return found | {name: x.main_grad.clone() for name, x in model[0].named_parameters() if x.requires_grad}

    wanted = result()
    for budget in budgets:
        found = result(max_tokens=budget, share_prefixes=True, report=True)
        assert found.pop("report").carried_tokens > 0
        t.assert_matches(found, wanted, tolerance=2e-5)


@one_rank.add
def a_prefix_is_computed_twice_in_training_and_once_in_scoring(run):
    for processor, passes in ((EXAMPLE, 2), (LogprobsPostProcessor(), 1)):
        with tokens_seen(run.model) as seen:
            report = report_of(run.model, SAMPLES, processor, max_tokens=ONE_ROW)
        assert sum(seen) == passes * 40 + 8 * 5 and max(seen) <= ONE_ROW
        assert report.carried_tokens == 40


@one_rank.add
def a_first_pass_builds_no_graph(run):
    modes = []
    with run.model[0].module.register_forward_pre_hook(lambda *_: modes.append(torch.is_grad_enabled())):
        megatron_forward_backward(run.model, SAMPLES, EXAMPLE, max_tokens=60)
    assert modes == [False, True, True]


@one_rank.add
def a_long_row_is_a_chain_of_pieces(run):
    batch = t.make_batch([200, 7, 90])
    compare(run.model, batch, t.expected(run.dense, batch), max_tokens=32)
    assert report_of(run.model, batch, max_tokens=32).largest_microbatch <= 32


@one_rank.add
def a_long_row_is_refused_where_a_chain_would_not_be_exact(run):
    def train(model, batch=SAMPLES, **options):
        return lambda: megatron_forward_backward(model, batch, EXAMPLE, max_tokens=32, **options)

    over = "needs 45 tokens .* over max_tokens=32, and cannot run as a chain of pieces: "
    same_error(ValueError, over + ".*share_prefixes=False", train(run.model, share_prefixes=False))
    same_error(ValueError, over + "hidden_dropout", train(run.load(hidden_dropout=0.1)))
    same_error(ValueError, over + ".*ready-cut", train(run.model, [t.take(SAMPLES, slice(1))]))
    with mock.patch.object(run.model[0].config, "cpu_offloading", True):
        same_error(ValueError, over + "under cpu_offloading", train(run.model))


@one_rank.add
def a_sequence_level_ratio_sees_whole_rows(run):
    batch = trees.bushy_tree(1) | {"advantages": torch.linspace(-1, 1, 12)}
    batch["old_logprobs"] = torch.full(batch["input_ids"].shape, -5.0)
    loss = rlcore.ClippedPolicyLoss(ratio="sequence", clip_low=0.9, clip_high=9.0)
    assert_as_whole_rows(run.model, batch, LossPostProcessor(loss), [16, trees.longest(batch)])


@one_rank.add
def preference_pairs_may_be_longer_than_the_budget_together_or_alone(run):
    batch = trees.bushy_tree(2)
    batch["reference_logprobs"] = torch.full(batch["input_ids"].shape, -4.5)
    assert_as_whole_rows(run.model, batch, LossPostProcessor(rlcore.DPOLoss()), [14, trees.longest(batch)])


@one_rank.add
def critics_and_reward_models_carry(run):
    critic, batch = run.load(head="value"), trees.bushy_tree(3)
    batch |= {"returns": batch["advantages"], "sample_mask": torch.ones(12)}
    for processor in (
        rlcore.ValuesPostProcessor(),
        rlcore.ValueLossPostProcessor(rlcore.ClippedValueLoss(clip=None)),
        rlcore.SequenceScorePostProcessor(),
        rlcore.SequenceLossPostProcessor(rlcore.BradleyTerryLoss()),
    ):
        assert_as_whole_rows(critic, batch, processor, [18])


@one_rank.add
def candidates_and_kept_sets_of_a_carried_position_come_from_a_row_that_scores_it(run):
    batch, budgets = trees.bushy_tree(4), [16, 40]
    batch |= megatron_forward_backward(run.load(layernorm_epsilon=0.1), batch, rlcore.TopkLogitsPostProcessor(3))
    assert_as_whole_rows(run.model, batch, LossPostProcessor(rlcore.DistillationLoss()), budgets)
    ids = batch["input_ids"][..., None]
    batch["kept"] = ((ids + torch.arange(4)) % t.VOCAB).masked_fill(~t.scored(batch)[..., None], -1)
    assert_as_whole_rows(run.model, batch, LossPostProcessor(t.example_loss, entropy=True, support="kept"), budgets)


@one_rank.each(["plain", "recompute"])
def adapters_carry(run, mode):
    """The adapter is on the values alone, so the first layer's keys need no gradient."""
    model = rlcore.load_pretrained(run.dense, **RECOMPUTE if mode == "recompute" else {})
    rlcore.load_adapter(model, run.adapter)
    assert_as_whole_rows(rlcore.wrap_ddp(model), trees.bushy_tree(5), EXAMPLE, [16])


@one_rank.add
def routes_are_replayed_and_recorded_in_carried_pieces(run):
    model, batch = run.load(run.moe, **RECOMPUTE), trees.bushy_tree(6)
    batch["routed_experts"] = r.random_routes(batch)
    wanted = r.expected(run.moe, batch, batch["routed_experts"])
    compare(model, batch, wanted, max_tokens=20)
    roomy, carried = (
        megatron_forward_backward(model, batch, LogprobsPostProcessor(), max_tokens=budget, record_routes=True)
        for budget in (1000, 20)
    )
    assert torch.equal(*(result["routed_experts"].sort().values for result in (roomy, carried)))


@one_rank.add
def gradients_add_up_over_calls(run):
    totals, parts = rlcore.count_totals(SAMPLES), [t.take(SAMPLES, rows) for rows in (slice(4), slice(4, 8))]
    t.zero_gradients(run.model)
    for part in parts:
        megatron_forward_backward(run.model, part, EXAMPLE, max_tokens=20, totals=totals, sync_grads=part is parts[1])
    t.assert_matches(t.whole_gradients(run.model), t.expected(run.dense, SAMPLES)["gradients"])


@one_rank.add
def no_layer_waits_for_the_device(run):
    def waits(model):
        megatron_forward_backward(model, SAMPLES, EXAMPLE, max_tokens=60)
        t.zero_gradients(model)
        with Watch() as watch:
            megatron_forward_backward(model, SAMPLES, EXAMPLE, max_tokens=60)
        return sum(name.startswith(("_local_scalar_dense", "nonzero")) for name in watch.ops)

    assert waits(run.model) == waits(run.load(num_layers=2))


@contextlib.contextmanager
def carried_storages():
    """Yields a function that counts the kept tensors and owed gradients that are still in memory."""
    references = set()

    def watching(method):
        def watched(joiner, *args):
            result = method(joiner, *args)
            for named in [joiner._keeping or {}, *joiner._owed.values()]:
                references.update(weakref.ref(x.untyped_storage()) for x in named.values())
            return result

        return watched

    gc.disable()
    try:
        with mock.patch.multiple(Joiner, join=watching(Joiner.join), claim=watching(Joiner.claim)):
            yield lambda: sum(reference() is not None for reference in references)
    finally:
        gc.enable()


@one_rank.each(["scoring", "plain", "recompute"])
def a_trees_keys_are_freed_before_the_next_tree(run, mode):
    model, alive = run.load(**RECOMPUTE) if mode == "recompute" else run.model, []

    def note(_core, _args, kwargs):
        if kwargs["position_ids"][0, 0] == 0 and not torch.is_grad_enabled():  # a first pass
            alive.append(count())

    with carried_storages() as count, model[0].module.register_forward_pre_hook(note, with_kwargs=True):
        batch = trees.groups(3, 8, 41, 5)
        report = report_of(model, batch, max_tokens=60, forward_only=mode == "scoring")
        assert report.carried_tokens == 40 and alive == [0, 0, 0] and count() == 0


@one_rank.each(["plain", "recompute"])
def carried_keys_are_freed_after_an_error(run, mode):
    model, alive = run.load(**RECOMPUTE if mode == "recompute" else {}), []

    def fail_in_second_pass(*arguments):
        del arguments  # the frames of the caller's own code keep their variables
        alive.append(count())
        if len(alive) == 3:
            raise torch.OutOfMemoryError

    norm = model[0].module.decoder.final_layernorm
    with carried_storages() as count, norm.register_forward_hook(fail_in_second_pass):
        with pytest.raises(torch.OutOfMemoryError) as _held:
            megatron_forward_backward(model, SAMPLES, EXAMPLE, max_tokens=60)
        assert alive[-1] > 0 and count() == 0
    compare(model, SAMPLES, t.expected(run.dense, SAMPLES), max_tokens=60)


@one_rank.add
def a_model_that_works_on_its_logits_carries(run):
    """Its first call runs twice, since rlcore has to find that out."""
    model = run.load()
    core = model[0].module
    with mock.patch.object(core, "_postprocess", doubling(core._postprocess)):
        found = megatron_forward_backward(model, SAMPLES, LogprobsPostProcessor(), max_tokens=20)
        assert rlcore._megatron.record_of(core).alters_logits
        t.assert_matches(found, megatron_forward_backward(model, SAMPLES, LogprobsPostProcessor()))


def doubling(postprocess):
    """Passes for Megatron's own code."""

    def doubled(*args, **options):
        return 2 * postprocess(*args, **options)

    scope = {"__name__": "megatron.core.models.gpt.gpt_model"}
    return FunctionType(doubled.__code__, scope, closure=doubled.__closure__)


@one_rank.add
def a_layer_that_runs_twice_is_refused(run):
    model = run.load()
    layers = model[0].module.decoder.layers
    layers[1] = layers[0]
    same_error(ValueError, "one attention layer twice", lambda: report_of(model, SAMPLES, max_tokens=60))


@pytest.fixture(scope="module")
def outcomes(tiny, tmp_path_factory):
    adapter = adapters.save_with_peft(tiny(), tmp_path_factory.mktemp("adapter"), target_modules=["v_proj"])
    return one_rank.run(1, start_alone, tiny(), tiny("qwen3_moe"), adapter)


@pytest.mark.parametrize("check", one_rank)
def test_on_one_rank(outcomes, check):
    outcomes.assert_passed(check)


pipeline = Checks()


class Fickle:
    """A post-processor whose output depends on whether its microbatch scores anything."""

    share_prefixes = True

    def __init__(self, change):
        self.change = change

    def token_outputs(self, output, microbatch):
        outputs = {"logprobs": output.logprobs(microbatch.targets).logprobs}
        return outputs if microbatch.mask.any() else self.change(outputs["logprobs"])

    def loss(self, outputs, batch, totals):
        return outputs["logprobs"].sum(), {}


@pipeline.add
def an_output_that_a_carried_piece_lacks_is_refused_on_all_ranks(model):
    processor = Fickle(lambda logprobs: {"other": logprobs})
    same_error(ValueError, "'logprobs' must be there", lambda: report_of(model, SAMPLES, processor, max_tokens=60))


@pipeline.add
def so_is_one_that_cannot_take_its_gradient(model):
    processor = Fickle(lambda logprobs: {"logprobs": logprobs.detach(), "other": logprobs})
    same_error(ValueError, "has lost its own", lambda: report_of(model, SAMPLES, processor, max_tokens=60))


@pipeline.add
def a_stage_with_nothing_to_train_passes_the_gradient_on(model):
    frozen = rlcore.load_pretrained(rlcore._megatron.record_of(model[0].module).source.folder)
    for name, parameter in frozen[0].named_parameters():
        parameter.requires_grad_(torch.distributed.get_rank() == 1 and "layers" in name)
    assert_as_whole_rows(rlcore.wrap_ddp(frozen), SAMPLES, EXAMPLE, [20])


@pytest.fixture(scope="module")
def pipeline_outcomes(tiny):
    return pipeline.run(2, start, tiny(), {"pp": 2})


@pytest.mark.parametrize("check", pipeline)
def test_on_a_pipeline(pipeline_outcomes, check):
    pipeline_outcomes.assert_passed(check)
