"""Prefix trees give what transformers gives row by row, and the layers see each position once."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import rlcore
from rlcore import LogprobsPostProcessor, LossPostProcessor, megatron_forward_backward
from tests import tiny as t
from tests import trees
from tests.checks import Checks
from tests.functional.settings import OVERLAP, PER_TOKEN, RECOMPUTE, SP
from tests.functional.training import EXAMPLE, compare, count, start
from tests.ranks import run_ranks, same_error
from tests.watch import GpuRules, Watch

SELECTIVE = {"recompute_granularity": "selective"}
# name: ranks, family, layout, Megatron settings, DDP settings
QUICK = {
    "one": (1, "llama", {}, {}, {}),
    "tp2-sp-cp2": (4, "qwen3", {"tp": 2, "cp": 2}, SP | SELECTIVE, {}),
    "pp2-vpp2-dp2": (4, "qwen2", {"pp": 2, "vpp": 2}, RECOMPUTE, OVERLAP),
    "moe-ep2": (2, "qwen3_moe", {"ep": 2}, {}, {}),
}
WIDE = {
    "tp2": (2, "qwen2", {"tp": 2}, {}, {}),
    "cp3": (3, "llama", {"cp": 3}, PER_TOKEN | RECOMPUTE, {}),
    "pp4": (4, "llama", {"pp": 4}, SELECTIVE, {}),
    "tp2-pp2-cp2": (8, "qwen3", {"tp": 2, "pp": 2, "cp": 2}, SP | RECOMPUTE, {}),
    "moe-tp2-ep2-pp2": (4, "qwen3_moe", {"tp": 2, "ep": 2, "pp": 2}, {}, {}),
    "moe-cp2-ep4": (4, "qwen3_moe", {"cp": 2, "ep": 4}, RECOMPUTE, OVERLAP),
}


def check_trees(folder, layout, settings, ddp, cases):
    model = start(folder, layout, ddp, **settings)
    for index, (batch, wanted) in enumerate(cases):
        with contextlib.nullcontext() if index else GpuRules():
            options = {"max_tokens": [200, 24, 48][index % 3], "share_prefixes": [None, True][index // 2 % 2]}
            compare(model, batch, wanted, fused=index % 2 == 0, **options)


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in WIDE)])
@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_random_trees(tiny, name, backend):
    ranks, family, *settings = (QUICK | WIDE)[name]
    if backend == "nccl" and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    first_seed = 100 * list(QUICK | WIDE).index(name)
    batches = [trees.random_tree(first_seed + seed) for seed in range(8 if ranks == 1 else 3)]
    cases = [(batch, t.expected(tiny(family), batch)) for batch in batches]
    run_ranks(ranks, check_trees, tiny(family), *settings, cases, backend=backend)


def gradients(model):
    return {name: parameter.main_grad.clone() for name, parameter in model[0].named_parameters()}


def assert_same_with_and_without(model, batch, processor, max_tokens=1000, **options):
    """Against padded rows, which neither trim nor share."""
    results = []
    for cutting in ({"max_tokens": max_tokens, "share_prefixes": True}, {}):
        t.zero_gradients(model)
        results.append(megatron_forward_backward(model, batch, processor, **cutting, **options) | gradients(model))
    t.assert_matches(*results, tolerance=2e-5)


one_rank = Checks()
GROUPS = trees.groups(2, 4, 12, 5)
SHARED, TRIMMED, WHOLE = 2 * (11 + 4 * 5), 8 * 16, 8 * 17


def start_alone(dense, moe):
    rlcore.init_distributed()

    def load(folder=dense, **settings):
        return rlcore.wrap_ddp(rlcore.load_pretrained(folder, **settings))

    return SimpleNamespace(model=load(), load=load, moe=moe)


@one_rank.add
def the_layers_see_each_position_once(run):
    for seed in range(10):
        batch = trees.random_tree(seed)
        for processor in (EXAMPLE, LogprobsPostProcessor(), rlcore.TopkLogitsPostProcessor(2)):
            assert count(run.model, batch, processor) == [trees.count_distinct(batch)]


@one_rank.add
def without_sharing_only_unscored_tails_are_dropped(run):
    batch = trees.random_tree(3)
    assert count(run.model, batch, share_prefixes=False) == [sum(map(len, trees.positions_of(batch)))]


@one_rank.add
def a_batch_with_nothing_to_score_is_one_filler(run):
    assert count(run.model, GROUPS | {"sample_mask": torch.zeros(8)}, max_tokens=4) == [2]


@one_rank.add
def ready_cut_microbatches_share_within_each(run):
    parts = [t.take(GROUPS, slice(0, 6)), t.take(GROUPS, slice(6, 8))]
    assert count(run.model, parts, max_tokens=52) == [31 + 21, 21]


@one_rank.add
def no_layer_waits_for_the_device(run):
    def waits(model, **options):
        count(model, GROUPS)  # a model's first call has no earlier gradients to look at
        t.zero_gradients(model)
        with Watch() as watch:
            megatron_forward_backward(model, GROUPS, EXAMPLE, max_tokens=200, **options)
        return sum(name.startswith(("_local_scalar_dense", "nonzero")) for name in watch.ops)

    shallow = run.load(num_layers=2)
    for options in ({}, {"share_prefixes": False}):
        assert waits(run.model, **options) == waits(shallow, **options)


@one_rank.add
def values_are_shared(run):
    critic = run.load(head="value")
    batch = trees.random_tree(1)
    assert count(critic, batch, rlcore.ValuesPostProcessor()) == [trees.count_distinct(batch)]
    assert_same_with_and_without(critic, batch, rlcore.ValuesPostProcessor())
    loss = rlcore.ValueLossPostProcessor(rlcore.ClippedValueLoss(clip=None))
    assert_same_with_and_without(critic, batch | {"returns": batch["advantages"]}, loss, max_tokens=30)


@one_rank.add
def preference_pairs_stay_together(run):
    batch = trees.random_tree(2, rows=12)
    batch["reference_logprobs"] = torch.full(batch["input_ids"].shape, -4.5)
    assert_same_with_and_without(run.model, batch, LossPostProcessor(rlcore.DPOLoss()), max_tokens=46)


@one_rank.add
def candidates_are_shared_unless_they_differ_where_scored(run):
    batch, loss = trees.random_tree(4), LossPostProcessor(rlcore.DistillationLoss())
    batch |= megatron_forward_backward(run.load(layernorm_epsilon=0.1), batch, rlcore.TopkLogitsPostProcessor(3))
    assert count(run.model, batch, loss) == [trees.count_distinct(batch)]
    assert_same_with_and_without(run.model, batch, loss)
    batch["topk_indices"] = (batch["topk_indices"] + torch.arange(10)[:, None, None] % 2) % t.VOCAB
    assert count(run.model, batch, loss) > [trees.count_distinct(batch)]
    assert_same_with_and_without(run.model, batch, loss)


def build(spec=None, model_class=None, positions="learned_absolute", **settings):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import TransformerConfig

    sizes = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "init_method_std": 0.2}
    config = TransformerConfig(**sizes, use_cpu_initialization=True, hidden_dropout=0, attention_dropout=0, **settings)
    vars(config).update(YARN if positions == "yarn" else {})
    spec = spec or rlcore.layer_spec(config)
    return rlcore.wrap_ddp((model_class or GPTModel)(config, spec, t.VOCAB, 64, position_embedding_type=positions))


YARN = {
    "yarn_rotary_scaling_factor": 4.0,
    "yarn_original_max_position_embeddings": 8,
    "yarn_beta_fast": 32.0,
    "yarn_beta_slow": 1.0,
    "yarn_mscale": 1.0,
    "yarn_mscale_all_dim": 0.0,
    "yarn_correction_range_round_to_int": True,
}


@one_rank.each(["learned_absolute", "yarn", "none"])
def other_positions_are_shared(run, positions):
    assert_same_with_and_without(build(positions=positions), trees.random_tree(5), EXAMPLE)


@one_rank.add
def positions_with_different_model_fields_are_not_the_same(run):
    model, batch = build(), GROUPS | {"position_ids": torch.arange(17) + torch.arange(8)[:, None] % 2}
    assert count(model, batch, model_fields=["position_ids"]) == [4 * (11 + 2 * 5)]
    assert_same_with_and_without(model, batch, EXAMPLE, model_fields=["position_ids"])


@one_rank.add
def true_takes_over_megatrons_attention_for_the_call(run):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    model = build(get_gpt_layer_local_spec(), positions="rope", **RECOMPUTE)
    assert count(model, GROUPS, LogprobsPostProcessor(), share_prefixes=True) == [SHARED]
    assert_same_with_and_without(model, trees.random_tree(6), EXAMPLE, max_tokens=30)
    assert not any("forward" in vars(module) for module in model[0].modules())


@one_rank.each(["learnable", "off-by-one"])
def megatrons_own_windows_and_sinks_are_taken_over_and_decoded(run, sinks):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    settings = {"softmax_type": sinks, "window_size": (3, 0), "window_attn_skip_freq": 2}
    model = build(get_gpt_layer_local_spec(), positions="rope", **settings)
    assert_same_with_and_without(model, trees.random_tree(6), EXAMPLE, max_tokens=30)
    rollouts = rlcore.MegatronGeneration(model, max_new_tokens=6, stop_token_ids=[]).generate([list(range(7))])
    batch = rlcore.rollouts_to_batch(rollouts)
    scores = megatron_forward_backward(model, batch, LogprobsPostProcessor())
    t.assert_matches(scores, {"logprobs": batch["sampler_logprobs"]})


def assert_not_shared(model, tokens, reason, processor=EXAMPLE, batch=GROUPS, **options):
    assert count(model, batch, processor, **options) == [tokens]
    same_error(ValueError, reason, lambda: count(model, batch, processor, share_prefixes=True, **options))


@one_rank.each(["hidden_dropout", "attention_dropout"])
def dropout_is_shared_only_where_it_is_off(run, name):
    model = run.load(**{name: 0.1})
    assert_not_shared(model, TRIMMED, name)
    assert count(model, GROUPS, LogprobsPostProcessor()) == [SHARED]
    assert count([model[0].eval()], GROUPS) == [SHARED]


COUNTING = {
    "moe_aux_loss_coeff": {"moe_aux_loss_coeff": 0.01, "moe_router_load_balancing_type": "aux_loss"},
    "moe_z_loss_coeff": {"moe_z_loss_coeff": 0.01},
    "moe_router_enable_expert_bias": {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"},
}


@one_rank.each(COUNTING)
def what_counts_tokens_sees_them_all(run, name):
    model = run.load(run.moe, **COUNTING[name])
    assert_not_shared(model, WHOLE, name)
    assert count(model, GROUPS, LogprobsPostProcessor()) == [SHARED]


@one_rank.add
def an_expert_capacity_sees_all_tokens_in_scoring_too(run):
    assert_not_shared(run.load(run.moe, moe_expert_capacity_factor=1.0), WHOLE, "capacity", LogprobsPostProcessor())


class Largest:
    def token_outputs(self, output, microbatch):
        return {"largest": output.logits.amax(2)}


class Replaced(LogprobsPostProcessor):
    def token_outputs(self, output, microbatch):
        assert microbatch.packed_seq_params.cu_seqlens_q.tolist() == list(range(0, WHOLE + 1, 17))
        return super().token_outputs(output, microbatch)


@one_rank.add
def a_post_processor_of_the_users_has_to_declare_it(run):
    assert_not_shared(run.model, WHOLE, "Largest does not declare", Largest())
    assert_not_shared(run.model, WHOLE, "Replaced does not declare", Replaced())
    declaring = Largest()
    declaring.share_prefixes = True
    assert count(run.model, GROUPS, declaring) == [SHARED]
    assert_same_with_and_without(run.model, GROUPS, declaring)


@one_rank.add
def a_model_with_its_own_forward_keeps_megatrons_packs(run):
    from megatron.core.models.gpt import GPTModel

    formats = []

    class WithTask(GPTModel):
        def forward(self, *, task=None, **arguments):
            formats.append(arguments["packed_seq_params"].qkv_format)
            return super().forward(**arguments)

    model = build(model_class=WithTask)
    assert count(model, GROUPS) == [WHOLE] and formats == ["thd"]
    assert count(model, GROUPS, share_prefixes=True) == [SHARED]
    assert_not_shared(model, WHOLE, "'task'", batch=GROUPS | {"task": torch.arange(8)}, model_fields=["task"])


@one_rank.add
def so_does_an_attention_with_its_own_forward(run):
    model, edges = build(), []
    attention = model[0].module.decoder.layers[1].self_attention

    class ReadsEdges(type(attention)):
        def forward(self, *args, packed_seq_params, **options):
            edges.append((packed_seq_params.qkv_format, packed_seq_params.cu_seqlens_q.tolist()))
            return super().forward(*args, packed_seq_params=packed_seq_params, **options)

    attention.__class__ = ReadsEdges
    assert count(model, GROUPS) == [WHOLE] and edges == [("thd", list(range(0, WHOLE + 1, 17)))]


@one_rank.add
def without_sharing_a_hook_can_read_the_packs_edges(run):
    edges = []

    def hook(_, args, kwargs):
        edges.append(kwargs["packed_seq_params"].cu_seqlens_q.tolist())

    with run.model[0].module.register_forward_pre_hook(hook, with_kwargs=True):
        count(run.model, GROUPS, share_prefixes=False)
    assert edges == [list(range(0, TRIMMED + 1, 16))]


@one_rank.add
def true_needs_max_tokens(run):
    same_error(ValueError, "needs max_tokens", lambda: count(run.model, GROUPS, max_tokens=None, share_prefixes=True))
    same_error(TypeError, "None, True or False", lambda: count(run.model, GROUPS, share_prefixes="auto"))


@pytest.fixture(scope="module")
def outcomes(tiny):
    return one_rank.run(1, start_alone, tiny(), tiny("qwen3_moe"))


@pytest.mark.parametrize("check", one_rank)
def test_on_one_rank(outcomes, check):
    outcomes.assert_passed(check)


# Two stages of two CP ranks.
pipeline = Checks()


@pipeline.add
def ranks_and_microbatches_are_level(model):
    assert count(model, trees.groups(1, 12, 5, 10), max_tokens=60) == [(4 + 4 * 10) // 2] * 3


@pipeline.add
def a_pipeline_levels_trees_that_would_fit(model):
    assert count(model, trees.groups(3, 8, 11, 10), max_tokens=180) == [140 // 2] * 2


@pipeline.add
def dropout_on_one_stage_stops_all_from_sharing(model):
    model[0].module.adapter_dropout = torch.nn.Dropout(0.1 * (dist.get_rank() >= 2))
    assert_not_shared(model, TRIMMED // 2, "rank 2: .*Dropout")
    del model[0].module.adapter_dropout


@pipeline.add
def ranks_that_disagree_on_sharing_are_refused(model):
    share = None if dist.get_rank() else False
    same_error(ValueError, "share_prefixes is False on rank 0", lambda: count(model, GROUPS, share_prefixes=share))


@pytest.fixture(scope="module")
def pipeline_outcomes(tiny):
    return pipeline.run(4, start, tiny(), {"pp": 2, "cp": 2})


@pytest.mark.parametrize("check", pipeline)
def test_on_a_pipeline(pipeline_outcomes, check):
    pipeline_outcomes.assert_passed(check)
