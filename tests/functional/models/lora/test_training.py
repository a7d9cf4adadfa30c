"""Training, scoring and generating with adapters, against PEFT."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

import rlcore
from rlcore import add_lora, load_adapter, megatron_forward_backward, without_lora
from tests import adapters as a
from tests import tiny as t
from tests.checks import Checks
from tests.functional.models.lora.adapted import ADAPTERS, BATCH, assert_scores, logprobs, own_batch, train
from tests.functional.ports import HOST, shared_port
from tests.functional.settings import RECOMPUTE, SELECTIVE, SP
from tests.functional.training import EXAMPLE
from tests.ranks import run_ranks, same_error

PROMPTS = [list(range(3, 40)), [5, 6, 7]]
# name: adapter, Megatron's settings, the call's options
STEPS = {
    "padded": ("all", {}, {"micro_batch_size": 2}),
    "trees_sp_recompute": ("all", SP | RECOMPUTE, {"max_tokens": 64}),
    "some_sp": ("some", SP | SELECTIVE, {"max_tokens": 32, "share_prefixes": False}),
    "some": ("some", RECOMPUTE, {"max_tokens": 64}),
}

checks = Checks()


def start(layout, run):
    rlcore.init_distributed(**layout)

    def load(adapter="all", **settings):
        model = rlcore.load_pretrained(run.folder, **settings)
        if adapter:
            load_adapter(model, run.paths[adapter])
        return model

    return SimpleNamespace(**vars(run), load=load)


@checks.each(STEPS)
def gradients_and_their_norm_equal_pefts(run, step):
    adapter, settings, options = STEPS[step]
    model = rlcore.wrap_ddp(run.load(adapter, **settings))
    assert_scores(model, run.wanted[adapter])
    norm = t.train_step(model, t.make_optimizer(model, clip_grad=1e9), own_batch(), **options)["grad_norm"]
    wanted = run.wanted[adapter]["gradients"]
    t.assert_matches(a.whole_gradients(model), wanted)
    assert float(norm) == pytest.approx(float(torch.cat([x.flatten() for x in wanted.values()]).norm()), rel=1e-4)
    for name, parameter in model[0].named_parameters():
        assert parameter.requires_grad == hasattr(parameter, "main_grad") == ("_lora." in name), name


@checks.add
def overlapped_steps_equal_pefts(run):
    model = rlcore.wrap_ddp(run.load(), t.ddp_config(distributed=True, overlap=True))
    optimizer = t.make_optimizer(model, clip_grad=1e9, adam_eps=1e-3)
    for _ in range(3):
        t.train_step(model, optimizer, own_batch(), max_tokens=64)
    t.assert_matches(a.saved_tensors(model), run.after_three_steps)
    load_adapter(model, run.paths["all"], optimizer=optimizer)
    assert_scores(model, run.wanted["all"])


@checks.add
def a_load_reaches_the_master_weights_of_bfloat16(run):
    model = run.load(None, dtype=torch.bfloat16)
    add_lora(model, rank=4, alpha=6)
    model = rlcore.wrap_ddp(model, t.ddp_config(distributed=True))
    optimizer = t.make_optimizer(model, lr=0.0)
    same_error(ValueError, "pass the model's optimizer=", lambda: load_adapter(model, run.paths["all"]))
    load_adapter(model, run.paths["all"], optimizer=optimizer)
    assert t.train_step(model, optimizer, own_batch(), max_tokens=64)["grad_norm"] > 0
    t.assert_matches(a.saved_tensors(model), load_file(f"{run.paths['all']}/adapter_model.safetensors"), tolerance=0)


@checks.add
def new_adapters_change_nothing_and_start_alike_on_every_layout(run):
    model = run.load(None)
    names = {name for name, _ in model[0].named_parameters()}
    torch.manual_seed(dist.get_rank())
    random_state = torch.get_rng_state()
    add_lora(model, rank=4, alpha=8)
    assert torch.get_rng_state().equal(random_state)
    assert {name for name, x in model[0].named_parameters() if not x.requires_grad} == names
    assert_scores(model, run.wanted[None])
    t.assert_matches(a.saved_tensors(model), run.initial, tolerance=0)


@checks.add
def export_merges(run):
    for adapter in ADAPTERS:
        model = run.load(adapter)
        t.assert_matches(dict(rlcore.export_weights(model)), run.merged[adapter], tolerance=1e-6)
    with without_lora(model):
        t.assert_matches(dict(rlcore.export_weights(model)), run.merged[None], tolerance=0)


@checks.add
def send_weights_and_save_pretrained_merge(run):
    model, group, received = run.load(), None, {}
    port = shared_port()

    def receive():
        received.update((name, x.clone()) for name, x in rlcore.receive_weights(rlcore.weight_group(HOST, port, 1, 2)))

    with ThreadPoolExecutor() as pool:
        if dist.get_rank() == 0:
            receiver = pool.submit(receive)
            group = rlcore.weight_group(HOST, port, 0, 2)
        rlcore.send_weights(model, group, version=1, bucket_bytes=20_000)
    if dist.get_rank() == 0:
        receiver.result()
        t.assert_matches(received, run.merged["all"], tolerance=1e-6)
    with a.shared_folder() as folder:
        rlcore.save_pretrained(model, folder)
        assert_scores(rlcore.load_pretrained(folder), run.wanted["all"])
    same_error(ValueError, "has a LoRA adapter", lambda: rlcore.load_weights(model, run.merged[None]))


@checks.add
def without_lora_is_the_base_model(run):
    model = rlcore.wrap_ddp(run.load("some"))
    with pytest.raises(KeyError), without_lora(model):
        with without_lora(model):
            same_error(RuntimeError, "cannot train inside without_lora", lambda: train(model))
        assert_scores(model, run.wanted[None])
        raise KeyError
    assert_scores(model, run.wanted["some"])


def assert_sampled_from(model, rollouts, skip=0):
    """The sampler's logprobs are those of the model as it is now, but for the first `skip` tokens."""
    batch = rlcore.rollouts_to_batch(rollouts)
    scores = megatron_forward_backward(model, batch, rlcore.LogprobsPostProcessor(), max_tokens=128)["logprobs"]
    later = batch["token_mask"].bool() & (batch["token_mask"].cumsum(1) > skip)
    torch.testing.assert_close(batch["sampler_logprobs"][later], scores[later], atol=1e-4, rtol=0)


@checks.add
def the_engine_reuses_no_pages_of_other_adapters(run):
    model = run.load(None, **SP)
    add_lora(model, rank=4, alpha=6)
    engine = rlcore.MegatronGeneration(model, max_new_tokens=3, reuse_prefixes=True, cache_bytes=1 << 20)

    def step_to_the_end():
        rollouts = []
        while engine.busy():
            rollouts += engine.step()
        return rollouts

    engine.submit(PROMPTS)
    engine.step()
    load_adapter(model, run.paths["all"])
    assert_sampled_from(model, step_to_the_end(), skip=1)
    engine.submit(PROMPTS)
    engine.step()
    with without_lora(model):
        assert_sampled_from(model, step_to_the_end(), skip=1)
    assert_sampled_from(model, engine.generate(PROMPTS))


@checks.add
def offload_brings_adapters_back(run):
    model = rlcore.wrap_ddp(run.load(), t.ddp_config(distributed=True))
    optimizer = t.make_optimizer(model)
    rlcore.offload_after_refit(model, optimizer)
    same_error(RuntimeError, "offloaded", lambda: load_adapter(model, run.paths["all"]))
    rlcore.prepare_for_training(model, optimizer)
    assert_scores(model, run.wanted["all"])
    assert t.train_step(model, optimizer, own_batch(), max_tokens=64)["grad_norm"] > 0


@checks.add
def refusals_reach_all_ranks(run):
    model, last = run.load(None), dist.get_rank() == dist.get_world_size() - 1
    for kind, pattern, options in [
        (ValueError, "rank must be at least 1", {"rank": 0}),
        (ValueError, "alpha must be finite", {"alpha": float("nan")}),
        (TypeError, "targets must be a list", {"targets": "q_proj"}),
        (ValueError, "'lm_head' names no projection", {"targets": ["q_proj", "lm_head"]}),
        (ValueError, "alpha is 8.0 on rank 0, but 4.0", {"alpha": 4}),
    ]:
        options = {"rank": 4, "alpha": 8} | (options if last else {})
        same_error(kind, pattern, lambda options=options: add_lora(model, **options))
    same_error(ValueError, "checksum of the adapter", lambda: load_adapter(model, run.paths["some" if last else "all"]))
    same_error(ValueError, "has no adapters", lambda: a.saved_tensors(model))
    assert all(parameter.requires_grad for parameter in model[0].parameters())
    for either in (rlcore.wrap_ddp(model), model):
        same_error(ValueError, "before wrap_ddp", lambda either=either: add_lora(either, rank=4, alpha=8))
        same_error(ValueError, "before wrap_ddp", lambda either=either: load_adapter(either, run.paths["all"]))
    model = run.load("some")
    same_error(ValueError, "already has adapters", lambda: add_lora(model, rank=4, alpha=8))
    same_error(ValueError, "but no adapter in the model", lambda: load_adapter(model, run.paths["all"]))


@checks.add
def a_replica_is_inside_without_lora_as_a_whole(run):
    model = run.load()
    engine = rlcore.MegatronGeneration(model, max_new_tokens=1)
    with without_lora(model) if model[0].pg_collection.tp.rank() else torch.no_grad():
        same_error(ValueError, "without_lora is False on rank 0", lambda: logprobs(model))
        same_error(ValueError, "without_lora is False on rank 0", lambda: rlcore.export_weights(model))
        with pytest.raises(ValueError, match="uses of without_lora differ"):
            engine.generate(PROMPTS)


def initial_values(folder):
    rlcore.init_distributed()
    model = rlcore.load_pretrained(folder)
    add_lora(model, rank=4, alpha=8)
    return a.saved_tensors(model)


def three_steps(folder, path):
    model = a.load_with_peft(folder, path)
    trained = {name.replace(".default", ""): x for name, x in model.named_parameters() if x.requires_grad}
    adam = torch.optim.Adam(trained.values(), lr=1e-2, eps=1e-3)
    for _ in range(3):
        t.expected(folder, BATCH, model=model)
        adam.step()
    return {name: x.detach() for name, x in trained.items()}


@pytest.fixture(scope="module")
def references(tiny, tmp_path_factory):
    folder = tiny("qwen2")
    paths = {name: a.save_with_peft(folder, tmp_path_factory.mktemp(name), **x) for name, x in ADAPTERS.items()}
    merged = {name: a.load_with_peft(folder, path).merge_and_unload().state_dict() for name, path in paths.items()}
    return SimpleNamespace(
        folder=folder,
        paths=paths,
        wanted={name: a.expected(folder, path, BATCH) for name, path in paths.items()}
        | {None: t.expected(folder, BATCH)},
        merged=merged | {None: a.base_model(folder).state_dict()},
        after_three_steps=three_steps(folder, paths["all"]),
        initial=run_ranks(1, initial_values, folder)[0],
    )


@pytest.fixture(
    scope="module",
    params=[
        pytest.param({"tp": 2, "pp": 2}, id="tp2-pp2"),
        pytest.param({"tp": 2, "cp": 2}, id="tp2-cp2", marks=pytest.mark.slow),
        pytest.param({"tp": 2}, id="tp2-dp2", marks=pytest.mark.slow),
    ],
)
def outcomes(request, references):
    return checks.run(4, start, request.param, references)


@pytest.mark.parametrize("check", checks)
def test_lora(outcomes, check):
    outcomes.assert_passed(check)


def test_new_adapters_start_as_pefts_do(references):
    """B at zero, and A uniform within 1 / sqrt(inputs), with values of its own."""
    initial = references.initial
    assert not any(x.any() for name, x in initial.items() if "lora_B" in name)
    scaled = torch.cat([x.flatten() * x.shape[1] ** 0.5 for name, x in initial.items() if "lora_A" in name])
    assert scaled.abs().max() <= 1 and scaled.std() == pytest.approx(3**-0.5, rel=0.05)
    assert len(scaled.unique()) > 0.99 * len(scaled)


def on_one_rank(run):
    run = start({}, run)
    model = run.load()
    # One rank's decoding replaces the linear layers' `forward`.
    assert_sampled_from(model, rlcore.MegatronGeneration(model, max_new_tokens=3).generate(PROMPTS))

    def products(model, **options):
        """The shapes of the results of a step's matrix products."""
        shapes = set()

        def record(*_, out_shape, **__):
            shapes.add(tuple(sorted(out_shape[-2:])))
            return 0

        aten = torch.ops.aten
        with FlopCounterMode(display=False, custom_mapping=dict.fromkeys([aten.mm, aten.addmm, aten.addmm_], record)):
            megatron_forward_backward(rlcore.wrap_ddp(model), BATCH, EXAMPLE, max_tokens=128, **options)
        return shapes

    full = run.load(None)
    weights = {tuple(sorted(x.shape)) for name, x in full[0].named_parameters() if x.ndim == 2}
    assert weights <= products(full)
    model[0].output_layer._forward_impl = None  # the fused head does without it
    assert not weights & products(model)


def test_one_rank_decodes_with_adapters_and_multiplies_for_no_frozen_weights_gradient(references):
    run_ranks(1, on_one_rank, references)


def trainer(folder, path, **settings):
    model = rlcore.load_pretrained(folder, **settings)
    load_adapter(model, path)
    model = rlcore.wrap_ddp(model, t.ddp_config(distributed=True))
    return model, rlcore.make_optimizer(model, lr=1e-2, adam_eps=1e-3)


def after_a_step(model, optimizer):
    train(model)
    assert rlcore.optimizer_step(model, optimizer)["updated"]
    return a.saved_tensors(model)


def save_and_resume(folder, paths, root):
    """Returns each adapter after the step that follows its checkpoint."""
    rlcore.init_distributed(tp=2)
    results = {}
    for name, settings in {"all": {}, "some": SP, "bf16": {"dtype": torch.bfloat16, "hidden_dropout": 0.1}}.items():
        first, second = (trainer(folder, paths.get(name, paths["all"]), **settings) for _ in range(2))
        after_a_step(*first)
        rlcore.save_checkpoint(root / name, 1, *first)
        results[name] = after_a_step(*first)
        rlcore.load_checkpoint(root / name, *second)
        t.assert_matches(after_a_step(*second), results[name], tolerance=0)
    model = rlcore.load_pretrained(folder)
    same_error(ValueError, "same adapters", lambda: rlcore.load_checkpoint(root / "all", model))
    add_lora(model, rank=4, alpha=8)
    same_error(ValueError, "alpha of .* is 6 there, but 8 here", lambda: rlcore.load_checkpoint(root / "all", model))
    return results


def resume_on_two_stages(folder, paths, root, wanted):
    rlcore.init_distributed(pp=2)
    for name, path in paths.items():
        model, optimizer = trainer(folder, path)
        rlcore.load_checkpoint(root / name, model, optimizer)
        t.assert_matches(after_a_step(model, optimizer), wanted[name])


@pytest.mark.slow
def test_checkpoints_resume_exactly_and_on_another_layout(references, tmp_path):
    arguments = references.folder, references.paths, tmp_path
    wanted, _ = run_ranks(2, save_and_resume, *arguments)
    run_ranks(2, resume_on_two_stages, *arguments, wanted)


def experts(folder, path, wanted, output):
    rlcore.init_distributed(tp=2, ep=2)
    model = rlcore.load_pretrained(folder)
    for target in ("up_proj", "experts"):
        options = {"rank": 4, "alpha": 6, "targets": [target]}
        same_error(ValueError, f"'{target}' names experts", lambda options=options: add_lora(model, **options))
    add_lora(model, rank=4, alpha=6)
    load_adapter(model, path)
    model = rlcore.wrap_ddp(model)
    train(model)
    t.assert_matches(a.whole_gradients(model), wanted["gradients"])
    rlcore.save_adapter(model, output)


@pytest.mark.slow
def test_a_model_with_experts_adapts_attention_and_dense_layers(tiny, tmp_path):
    folder = tiny("qwen3_moe")
    dense = [f"layers.{layer}.mlp.{name}" for layer in (0, 1) for name in a.ALL[4:]]
    path = a.save_with_peft(folder, tmp_path / "theirs", target_modules=a.ALL[:4] + dense)
    wanted = a.expected(folder, path, BATCH)
    run_ranks(2, experts, folder, path, wanted, tmp_path / "ours")
    t.assert_matches(a.expected(folder, tmp_path / "ours", BATCH)["tokens"], wanted["tokens"], tolerance=0)
