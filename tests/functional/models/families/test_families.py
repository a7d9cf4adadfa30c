"""One suite over all families, and each option of theirs, against transformers in float64."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rlcore
from rlcore._megatron import ModelView
from rlcore._megatron.step import moe_layer_numbers
from rlcore.models.families import FAMILIES
from rlcore.models.hf import ModelFolder
from tests import folders as f
from tests import routes as r
from tests import tiny as t
from tests import trees
from tests.checks import Checks
from tests.functional.settings import OVERLAP, RECOMPUTE, SP
from tests.functional.training import compare, compare_gradient_norm, count
from tests.functional.weights import stored_in

BATCH = trees.random_tree(3, rows=7)
PROMPTS = [[5], [9, 2, 100, 41, 7, 7, 3], list(range(19))]
LOSS = rlcore.LossPostProcessor(t.example_loss, entropy=True)


def test_the_suite_has_every_family():
    text_only = {name for name, family in FAMILIES.items() if not family.text_config}  # test_multimodal has the rest
    assert {settings.get("model_type", name) for name, settings in t.MODELS.items()} == text_only


class Run:
    """What the checks share on one rank."""

    def __init__(self, folders, scratch, layout, settings, ddp):
        rlcore.init_distributed(**layout)
        self.folders, self.scratch, self._settings, self._ddp = folders, scratch, settings, ddp
        self.model = functools.cache(self.fresh)
        self.wanted = functools.cache(lambda name: t.expected(folders[name], BATCH))

    def load(self, name, **options):
        dense = {} if t.has_experts(name) else {"expert_model_parallel_size": 1}
        return rlcore.load_pretrained(self.folders[name], **self._settings | dense | options)

    def fresh(self, name):
        return rlcore.wrap_ddp(self.load(name), t.ddp_config(**self._ddp))

    def reference(self, name):
        return t.transformers_model(self.folders[name])


def own(batch):
    return t.take(batch, t.own_rows(len(batch["input_ids"])))


def scores_and_gradients(run, name):
    compare(run.model(name), BATCH, run.wanted(name), max_tokens=64, share_prefixes=True)
    for cutting in ({"max_tokens": 64, "share_prefixes": False}, {"micro_batch_size": 4}):
        t.zero_gradients(run.model(name))
        metrics = rlcore.megatron_forward_backward(run.model(name), own(BATCH), LOSS, **cutting)
        t.assert_matches(metrics, run.wanted(name)["metrics"])
        t.assert_matches(t.whole_gradients(run.model(name)), run.wanted(name)["gradients"])


def greedy_and_sampled_generation(run, name):
    for options in ({"greedy": True}, {"sampling": rlcore.Sampling(temperature=0.8)}):
        engine = rlcore.MegatronGeneration(run.model(name), max_new_tokens=5, stop_token_ids=[], **options)
        for rollout in engine.generate(PROMPTS, n=1 if "greedy" in options else 2):
            ids, start = torch.tensor(rollout.prompt_ids + rollout.token_ids), len(rollout.prompt_ids)
            with torch.no_grad():
                logits = run.reference(name)(ids[None]).logits[0, start - 1 : -1].double()
            if "greedy" in options:
                assert rollout.token_ids == logits.argmax(1).tolist()
            else:
                f.assert_close(rollout.logprobs, (logits / 0.8).log_softmax(1).gather(1, ids[start:, None])[:, 0])


def router_replay(run, name):
    model = run.model(name)
    config = model[0].config
    layers = len(moe_layer_numbers(ModelView(model)))
    routes = r.random_routes(BATCH, layers, config.num_moe_experts, config.moe_router_topk)
    wanted, batch = r.expected(run.folders[name], BATCH, routes), own(BATCH | {"routed_experts": routes})
    scores = rlcore.megatron_forward_backward(model, batch, rlcore.LogprobsPostProcessor(), record_routes=True)
    real = batch["input_ids"] >= 0
    used = wanted["routes"][t.own_rows(len(routes))]
    assert torch.equal(scores["routed_experts"].long().sort().values[real], used[real])
    t.zero_gradients(model)
    rlcore.megatron_forward_backward(model, batch, LOSS, max_tokens=64)
    t.assert_matches(t.whole_gradients(model), wanted["gradients"])


def weights_go_out_and_in_bit_for_bit(run, name):
    model, stored = run.load(name), stored_in(run.folders[name])
    t.assert_matches(dict(rlcore.export_weights(model)), stored, 0)
    in_memory = run.reference(name).state_dict()
    if run.reference(name).config.tie_word_embeddings:
        del in_memory["lm_head.weight"]
    t.assert_matches(dict(rlcore.export_weights(model, stack_experts=True)), in_memory, 0)

    rlcore.load_weights(model, {name: -tensor for name, tensor in in_memory.items()})
    t.assert_matches(dict(rlcore.export_weights(model)), {name: -tensor for name, tensor in stored.items()}, 0)
    rlcore.load_weights(model, stored)
    rlcore.save_pretrained(model, run.scratch / name)
    t.assert_matches(stored_in(run.scratch / name), stored, 0)
    if dist.get_rank() == 0:
        (saved, misfits), (original, _) = map(f.scores_in_transformers, (run.scratch / name, run.folders[name]))
        assert torch.equal(saved, original) and not misfits


def a_rank_reads_only_its_own_slices(run, name):
    parts, read = [], ModelFolder.read

    def watched(*args):
        parts.append(read(*args))
        return parts[-1]

    with mock.patch.object(ModelFolder, "read", watched):
        model = run.load(name)
    held = sum(x.numel() for chunk in model for x in chunk.state_dict().values() if x is not None)
    assert 0 <= held - sum(part.numel() for part in parts) <= 2 * 3 * 32  # the vocabulary's padding


def a_step_counts_each_weight_once_and_survives_a_checkpoint(run, name):
    model, other = run.fresh(name), run.fresh(name)
    compare_gradient_norm(model, BATCH, run.wanted(name))
    rlcore.save_checkpoint(run.scratch / f"{name}-checkpoint", 1, model)
    rlcore.load_checkpoint(run.scratch / f"{name}-checkpoint", other)
    trained, stored = dict(rlcore.export_weights(model)), stored_in(run.folders[name])
    t.assert_matches(dict(rlcore.export_weights(other)), trained, 0)
    unchanged = [name for name in stored if trained[name].equal(stored[name]) and ".experts." not in name]
    assert sorted(unchanged) == sorted(name for name in stored if name.endswith("e_score_correction_bias"))


def prefixes_are_shared_by_default(run, name):
    assert count(run.model(name), BATCH, LOSS) == [trees.count_distinct(BATCH)]


def checks_of(names, *more):
    checks = Checks()
    for check in (
        scores_and_gradients,
        greedy_and_sampled_generation,
        weights_go_out_and_in_bit_for_bit,
        a_rank_reads_only_its_own_slices,
        a_step_counts_each_weight_once_and_survives_a_checkpoint,
        *more,
    ):
        checks.each(names)(check)
    checks.each(list(filter(t.has_experts, names)))(router_replay)
    return checks


ALL = list(t.MODELS)
UNUSUAL = ["glm4_moe", "deepseek_v3", "gpt_oss", "qwen3_5_moe_text"]
BY_LAYER_TYPE = ["gemma3_text", "olmo3"]
# name: ranks, layout, Megatron settings, DDP settings, checks
QUICK = {
    "one": (
        1,
        {},
        {},
        {},
        checks_of(["gemma3_text", "mistral", "qwen3-yarn", "gpt_oss"], prefixes_are_shared_by_default),
    ),
    "tp2-ep2": (2, {"tp": 2, "ep": 2}, SP, {}, checks_of(["glm4_moe", "deepseek_v3", "qwen3_5_moe_text", "olmo3"])),
}
WIDE = {
    "one-rank": (1, {}, {}, {}, checks_of(ALL, prefixes_are_shared_by_default)),
    "tp2": (2, {"tp": 2}, {}, {}, checks_of(ALL)),
    "tp2-sp-ep2": (2, {"tp": 2, "ep": 2}, SP, {}, checks_of(["gpt_oss", "qwen3-one-key-head", "qwen3_next"])),
    "pp2": (2, {"pp": 2}, {}, {}, checks_of(ALL)),
    "cp2": (2, {"cp": 2}, {}, {}, checks_of(ALL)),
    "ep2": (2, {"ep": 2}, {}, {"distributed": True}, checks_of(list(filter(t.has_experts, ALL)))),
    "tp4": (4, {"tp": 4}, SP, {}, checks_of(["llama-biases", "qwen3-one-key-head", "gpt_oss", "olmo3", "phi3"])),
    "pp2-vpp2-ep2": (4, {"pp": 2, "vpp": 2, "ep": 2}, RECOMPUTE, OVERLAP, checks_of(UNUSUAL + BY_LAYER_TYPE)),
    "tp2-cp2": (
        4,
        {"tp": 2, "cp": 2},
        SP | {"recompute_granularity": "selective"},
        {},
        checks_of(UNUSUAL + BY_LAYER_TYPE),
    ),
}


@pytest.fixture(scope="module")
def outcomes(tiny, tmp_path_factory):
    @functools.cache
    def of_layout(name):
        ranks, *layout, checks = (QUICK | WIDE)[name]
        folders = {model: tiny(model) for model in t.MODELS if any(check.endswith(f"-{model}") for check in checks)}
        return checks.run(ranks, Run, folders, tmp_path_factory.mktemp(name), *layout, timeout=280)

    return of_layout


@pytest.mark.parametrize(
    ("layout", "check"),
    [
        pytest.param(name, check, marks=[pytest.mark.slow] * (name in WIDE))
        for name, (*_, checks) in (QUICK | WIDE).items()
        for check in checks
    ],
)
def test_family(outcomes, layout, check):
    outcomes(layout).assert_passed(check)
